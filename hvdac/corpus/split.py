"""Decides which recordings are held out for validation."""

import hashlib
import itertools
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hvdac.corpus.columns import speaker_of
from hvdac.corpus.entries import Entry
from hvdac.util.errors import UserError

_NEAR, _CLOSE = 1.5, 1.1  # factors by which the share of held-out speakers may, and should, be off
_MOST_OVERLAPPING = 0.1  # the share of turns that may, in a split by speaker
_MOST_HASHES, _MOST_SALTS = 2_000_000, 200


class Split(NamedTuple):
    """Holds out the recordings whose key hashes below `threshold`, so new ones move no old one.

    The key is the value in `column`, if there is one, and else as `by` says. Release 0.2.0 went by
    the file, and so parted the cuts of one recording.
    """

    threshold: float
    column: str | None = None
    by: Literal["speaker", "recording", "file"] = "file"
    salt: int = 0  # varies which speakers are held out

    def holds_out(self, entry: Entry) -> bool:
        return self.point(entry) < self.threshold

    def point(self, entry: Entry) -> float:
        """Hashes the entry's key to a number from 0 to 1."""
        recording = entry.name if self.by == "file" and not self.column else _origin(entry)
        if self.column:
            cells = {"recording": recording} | json.loads(entry.metadata) | {"text": entry.text}
            if cells.get(self.column) is None:
                raise UserError(
                    f"{entry.source}: {entry.id} has no {self.column}, which --split-by needs. "
                    "Fill it in, or leave such recordings out with "
                    f"""--where "{self.column} != ''"."""
                )
            return _hashed(str(cells[self.column]))
        speaker = speaker_of(json.loads(entry.metadata)) if self.by == "speaker" else None
        return _hashed(recording if speaker is None else f"{self.salt} {speaker}")

    def recorded(self, fraction: float) -> dict[str, Any]:
        """Returns what a store's request needs beside --valid-fraction and --split-by."""
        moved = {"threshold": self.threshold} if self.threshold != fraction else {}
        return moved | ({"split": {"by": self.by, "salt": self.salt}} if self.by != "file" else {})


def recorded_split(request: Mapping[str, Any], column: str | None) -> Split:
    """Returns the split that a store was made with."""
    threshold = request.get("threshold", request["valid_fraction"])
    return Split(threshold, column, **request.get("split", {}))


def choose_split(
    fraction: float, column: str | None, entries: Sequence[Entry], are_all: bool
) -> Split:
    """Returns a split of these recordings, which `are_all` of the corpus or a sample of it."""
    if not column and (salt := _salt_of_speakers(fraction, entries)) is not None:
        return Split(fraction, None, "speaker", salt)
    split = Split(fraction, column, "file" if column else "recording")
    lowest, highest = 1.0, 0.0
    for point in map(split.point, entries if are_all else ()):
        lowest, highest = min(lowest, point), max(highest, point)
        if lowest < fraction <= highest:
            return split
    if not (entries and are_all):
        return split
    holds_all = highest < fraction
    if not column:
        count = len(set(map(_origin, entries)))
        raise UserError(
            f"A validation fraction of {fraction} holds out {count if holds_all else 0} of the "
            f"{count} source recordings. {'Lower' if holds_all else 'Raise'} it, or extract a "
            "validation store of its own."
        )
    if lowest == highest:
        raise UserError(f"All recordings have the same {column}. Give --split-by another column.")
    return split._replace(threshold=highest if holds_all else math.nextafter(lowest, 1))


def _salt_of_speakers(fraction: float, entries: Sequence[Entry]) -> int | None:
    """Returns the salt whose held-out speakers come nearest the fraction, if any come near it.

    Each group has to keep most of its recordings for training.
    """
    spoken, sizes, anonymous = Counter[tuple[str, str]](), Counter[str](), []
    for entry in entries:
        sizes[entry.group] += 1
        if (speaker := speaker_of(json.loads(entry.metadata))) is None:
            anonymous.append(entry)
        else:
            spoken[entry.group, speaker] += 1
    if not spoken or (
        _talk_over_each_other(entries) and len({*map(_origin, entries)}) * fraction > 2
    ):
        return None
    fixed = Counter(one.group for one in anonymous if _hashed(_origin(one)) < fraction)
    best, best_error = None, _NEAR
    for salt in range(min(_MOST_SALTS, 1 + _MOST_HASHES // len(spoken))):
        held = Counter[str]()
        for (group, speaker), count in spoken.items():
            held[group] += count * (_hashed(f"{salt} {speaker}") < fraction)
        if not held.total():
            continue
        held += fixed
        ratio = held.total() / len(entries) / fraction
        most = max(0.5, (1 + fraction) / 2)
        if max(ratio, 1 / ratio) < best_error and all(held[x] <= most * sizes[x] for x in held):
            best, best_error = salt, max(ratio, 1 / ratio)
            if best_error < _CLOSE:
                break
    return best


def _talk_over_each_other(entries: Sequence[Entry]) -> bool:
    """Tells whether many turns overlap, so that a held-out speaker would cost the neighbours."""
    count = 0
    for one, other in itertools.pairwise(entries):  # a file's segments are in the order of time
        shared = (one.offset or 0) + (one.duration or 0) - (other.offset or 0)
        if one.path == other.path and shared > 0.1 and one.channel == other.channel:
            count += speaker_of(json.loads(one.metadata)) != speaker_of(json.loads(other.metadata))
    return count > _MOST_OVERLAPPING * len(entries)


def _origin(entry: Entry) -> str:
    """Names the source recording. VCTK has each take from two microphones."""
    return re.sub(r"_mic\d(?=\.\w+$)", "", entry.origin or entry.name)


def _hashed(key: str) -> float:
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", key))).digest()
    return int.from_bytes(digest[:8], "big") / 2**64

"""Reads a Kaldi data folder: `wav.scp`, with the `segments`, `text` and `utt2spk` beside it."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hvdac.corpus.columns import Row, seconds
from hvdac.corpus.layouts.manifest import Manifest, unquoted
from hvdac.corpus.sources.files import File, Slice, Unreadable, explaining, on_disk
from hvdac.util.errors import UserError

_CHANNELS = {"A": 0, "B": 1}  # as NIST's corpora name them
_IN_ARK = re.compile(r"(.+\.ark):(\d{1,15})")


def read(scp: Manifest) -> Iterator[Row]:
    texts, speakers = (_lookup(scp.beside(name)) for name in ("text", "utt2spk"))
    columns = {name: one for name, one in (("text", texts), ("speaker", speakers)) if one}
    segments = scp.beside("segments")
    for row in _segments(segments, scp) if segments else _files(scp):
        yield row._replace(cells={name: one.pop(row.id, "") for name, one in columns.items()})
    if texts:
        reason = (
            f"its `text` has {len(texts):,} ids that are not listed, such as {min(texts, key=str)}"
        )
        scp.account.note(str(scp), reason, "unused labels")


def _files(scp: Manifest) -> Iterator[Row]:
    holders: dict[str, str] = {}  # where each ark is on a disk

    def in_ark(start: int, ark: File) -> File:
        holder = holders[ark.path] = holders.get(ark.path) or on_disk(ark, scp.source.scratch)
        # Its size is not known until it is read. This guess only shares out the work.
        return File(f"{ark.path}:{start}", 1 << 17, ark.modified, _ArkAudio(holder, start))

    for number, key, path in _table(scp):
        if path.endswith("|") or path.startswith("|"):
            raise UserError(
                f"{scp}, line {number}: this entry is a shell pipe, and hvdac never runs commands "
                "from a file. List the audio file itself: it is decoded and resampled anyway."
            )
        if not path:
            raise UserError(f"{scp}, line {number}: write a recording's id, then its path.")
        if found := _IN_ARK.fullmatch(path):
            yield Row(found[1], number, id=key, part=functools.partial(in_ark, int(found[2])))
        else:
            yield Row(unquoted(path), number, id=key)


class _ArkAudio(NamedTuple):
    """A WAV file in an ark, as Kaldi writes it, or any audio file, as ESPnet's kaldiio does."""

    holder: str
    start: int

    def chunks(self) -> Iterator[bytes]:
        with explaining(self.holder), open(self.holder, "rb") as file:
            head = os.pread(file.fileno(), 16, self.start)
        if head.startswith(b"RIFF"):
            skip, size = 0, 8 + int.from_bytes(head[4:8], "little")
        elif head.startswith(b"AUDIO") and len(head) > 5:  # then the size of the size, and the size
            skip, size = 6 + head[5], int.from_bytes(head[6 : 6 + head[5]], "little")
        else:
            raise Unreadable("Kaldi's ark has no audio file there; list audio files in wav.scp")
        return Slice(self.holder, self.start + skip, size).chunks()


def _segments(segments: Manifest, scp: Manifest) -> Iterator[Row]:
    files, cut = {row.id: row for row in _files(scp)}, set()
    for number, key, rest in _table(segments):
        where, cells = f"{segments}, line {number}", rest.split()
        if len(cells) not in (3, 4) or not re.fullmatch(r"\d{0,3}|[AB]", "".join(cells[3:])):
            raise UserError(
                f"{where}: write a segment's id, its recording's id, its start, its end and "
                "optionally the number of its channel."
            )
        if cells[0] not in files:
            raise UserError(f"{where}: {scp} has no recording {cells[0]!r}. Add it there.")
        start = seconds(cells[1], f"{where}: the start") or 0.0
        to_the_end = re.fullmatch(r"-1(\.0*)?", cells[2])
        end = None if to_the_end else seconds(cells[2], f"{where}: the end")
        if end is not None and end <= start:
            raise UserError(f"{where}: the segment ends before it starts. Mend its times.")
        duration = None if end is None else end - start
        channel = int(_CHANNELS.get(cells[3], cells[3])) if cells[3:] else None
        cut.add(cells[0])
        yield files[cells[0]]._replace(id=key, offset=start, duration=duration, channel=channel)
    scp.account.counts["no_segments"] += len(files) - len(cut)


def _lookup(path: Manifest | None) -> dict[str | None, str]:
    return {key: rest for _, key, rest in _table(path)} if path else {}


def _table(path: Manifest) -> Iterator[tuple[int, str, str]]:
    """Yields each line's number, the id with which it begins, and the rest of it."""
    seen: dict[str, int] = {}
    for number, line in path.lines():
        key, *rest = line.strip().split(maxsplit=1) or ["#"]
        if key.startswith("#"):
            continue
        if seen.setdefault(key, number) != number:
            raise UserError(
                f"{path}, line {number}: the id {key!r} is on line {seen[key]} too. Keep one."
            )
        yield number, key, "".join(rest)

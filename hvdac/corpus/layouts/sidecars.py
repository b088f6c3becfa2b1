"""Reads the files that label one recording each, as ID.json and ID.txt do ID.wav."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from hvdac.corpus.columns import column_name
from hvdac.corpus.entries import suffix_of
from hvdac.corpus.layouts import lhotse
from hvdac.corpus.sources.archives import sample_key
from hvdac.corpus.sources.files import File, Unreadable
from hvdac.util.errors import UserError
from hvdac.util.files import read_text

SUFFIXES = ".json", ".txt", ".text", ".lab", ".cls"
_MOST_BYTES = 1 << 24
_TIMED_LINES = re.compile(r"(\s*[\d.]+[ \t]+[\d.]+[ \t]+\S.*\n){2}")  # as HTK and Audacity write
_TIMITS_SPAN = re.compile(r"\A0 \d{4,} (?=\D)")

Sidecar = tuple[File, str]  # with the column that its text goes to


def paired(audio: Sequence[File], others: Sequence[File]) -> dict[str, list[Sidecar]]:
    """Returns the sidecars of each audio file, by its path. Later ones override earlier ones."""
    sidecars = [file for file in others if suffix_of(file.path) in SUFFIXES]
    by_stem, by_key = defaultdict(list), defaultdict(list)
    for file in audio if sidecars else ():
        by_stem[_stem(file.path)].append(file)
        by_stem[file.path].append(file)  # for ID.wav.txt
        by_key[sample_key(file.path)].append(file)
    pairs: defaultdict[str, list[Sidecar]] = defaultdict(list)
    with_audio, apart = {posixpath.dirname(file.path) for file in audio}, []
    for file in sorted(sidecars, key=lambda file: len(_stem(file.path))):
        stem, key, column = _stem(file.path), sample_key(file.path), "text"
        owners = by_key.get(key) if stem == key else by_stem.get(stem)
        if not owners and (owners := by_stem.get(key)):  # as ID.normalized.txt labels ID.wav
            column = column_name(stem[len(key) + 1 :])
        for owner in owners or ():
            pairs[owner.path].append((file, column))
        if not owners and posixpath.dirname(file.path) not in with_audio:
            apart.append(file)
    labelled = {posixpath.dirname(path) for path in pairs}
    bare = [file for file in audio if posixpath.dirname(file.path) not in labelled]
    for owner, file in _in_parallel_folders(bare, apart) if apart else ():
        pairs[owner.path].append((file, "text"))
    return pairs


def _in_parallel_folders(audio: list[File], sidecars: list[File]) -> Iterator[tuple[File, File]]:
    """Pairs files whose paths differ in one folder, as txt/p1/ID.txt and wav/p1/ID.wav do."""
    near, claims = defaultdict(set), defaultdict(list)
    for number, file in enumerate(audio):
        for key in _with_a_folder_less(re.sub(r"_mic\d$", "", _stem(file.path))):  # as in VCTK
            near[key].add(number)
    for file in sidecars:
        numbers = {n for key in _with_a_folder_less(_stem(file.path)) for n in near.get(key, ())}
        if len({posixpath.dirname(audio[number].path) for number in numbers}) == 1:
            for number in numbers:
                claims[number].append(file)
    for number, files in claims.items():
        if len({_stem(file.path) for file in files}) == 1:
            yield from ((audio[number], file) for file in files)


def _with_a_folder_less(path: str) -> list[str]:
    steps = path.split("/")
    return [path, *("/".join(steps[:n] + steps[n + 1 :]) for n in range(1, len(steps) - 1)[-3:])]


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def read(file: File, column: str) -> dict[str, Any]:
    """Returns a sidecar's columns."""
    if not 0 <= file.size <= _MOST_BYTES:
        raise Unreadable("it is missing, or too large for the labels of one recording")
    text, suffix = read_text(file.path, b"".join(file.chunks())), suffix_of(file.path)
    if suffix != ".json":
        if _TIMED_LINES.match(f"{text}\n"):
            raise Unreadable("its lines have times; to cut by them, write a table of segments")
        return {"cls" if suffix == ".cls" else column: _TIMITS_SPAN.sub("", text)}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.path} is not JSON ({error}). Mend or remove it.") from error
    if not isinstance(value, dict):
        raise Unreadable("it is not one JSON object")
    if lhotse.is_recording(value):  # a Shar's labels are in its cuts
        return {}
    return {column_name(name): cell for name, cell in value.items()}

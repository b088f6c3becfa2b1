"""Reads a Kaldi data folder: `wav.scp`, with the `segments`, `text` and `utt2spk` beside it."""

import re
from collections.abc import Iterator
from pathlib import Path

from hvdac.corpus.columns import Listed, seconds
from hvdac.util.errors import UserError
from hvdac.util.files import read_lines

_CHANNELS = {"A": 0, "B": 1}  # as NIST's corpora name them


def read(scp: Path) -> Iterator[Listed]:
    texts, speakers = (_lookup(scp.with_name(name)) for name in ("text", "utt2spk"))
    segments = scp.with_name("segments")
    for row in _segments(segments, scp) if segments.is_file() else _files(scp):
        metadata = {"speaker": speakers[row.id]} if speakers.get(row.id) else {}
        yield row._replace(text=texts.get(row.id, ""), metadata=metadata)


def unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def _files(scp: Path) -> Iterator[Listed]:
    for number, key, path in _table(scp):
        if path.endswith("|") or path.startswith("|"):
            raise UserError(
                f"{scp}, line {number}: this entry is a shell pipe, and hvdac never runs commands "
                "from a file. List the audio file itself: it is decoded and resampled anyway."
            )
        if not path:
            raise UserError(f"{scp}, line {number}: write a recording's id, then its path.")
        yield Listed(unquoted(path), number, id=key)


def _segments(segments: Path, scp: Path) -> Iterator[Listed]:
    files = {row.id: row for row in _files(scp)}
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
        yield files[cells[0]]._replace(id=key, offset=start, duration=duration, channel=channel)


def _lookup(path: Path) -> dict[str | None, str]:
    return {key: rest for _, key, rest in _table(path)} if path.is_file() else {}


def _table(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yields each line's number, the id with which it begins, and the rest of it."""
    seen: dict[str, int] = {}
    for number, line in enumerate(read_lines(path), 1):
        key, *rest = line.strip().split(maxsplit=1) or ["#"]
        if key.startswith("#"):
            continue
        if seen.setdefault(key, number) != number:
            raise UserError(
                f"{path}, line {number}: the id {key!r} is on line {seen[key]} too. Keep one."
            )
        yield number, key, "".join(rest)

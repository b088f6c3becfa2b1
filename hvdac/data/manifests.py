"""Reads other people's lists of recordings: JSON Lines, tables, plain lists and Kaldi folders."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.util.errors import UserError
from hvdac.util.files import read_text

_PATH_KEYS = ("audio_filepath", "path")
_TEXT_KEYS = ("text", "sentence", "transcript")
_KEYS = (*_PATH_KEYS, *_TEXT_KEYS, "offset", "duration")
_TITLE_LINES = 20  # how far down a table's header may stand


class Listed(NamedTuple):
    """One line of a manifest. With an offset it is a segment; without, a whole file."""

    path: str
    line: int
    text: str = ""
    offset: float | None = None
    duration: float | None = None
    id: str | None = None


def read_manifest(manifest: Path) -> Iterator[Listed]:
    if ".scp" in manifest.name.lower():
        return _kaldi(manifest)
    text = read_text(manifest)
    lines = _numbered(text)
    if re.match(r'\s*\[\s*[{"]', text):
        raise UserError(f"{manifest} is one JSON list. Write JSON Lines: one object a line.")
    if any(re.match(r'\{\s*["\']', line) for _, line in lines[:_TITLE_LINES]):
        return _json_lines(manifest, lines)
    for number, line in lines[:_TITLE_LINES]:
        for delimiter in "\t;,|":
            names = [_key(cell) for cell in _cells(line, delimiter)]
            if any(name in _PATH_KEYS for name in names):
                return _table(manifest, text, number, names, delimiter)
    return (Listed(_unquoted(line), number) for number, line in lines if line[0] != "#")


def _numbered(text: str) -> list[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that transcripts may hold.
    stripped = enumerate((line.strip() for line in text.split("\n")), 1)
    return [(number, line) for number, line in stripped if line]


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if quoted else text


def _json_lines(manifest: Path, lines: list[tuple[int, str]]) -> Iterator[Listed]:
    for number, line in lines:
        if line.startswith(("#", "//")):
            continue
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f"{manifest}, line {number}: {line[:60]!r} is not a JSON object. Write one whole "
                "object a line, or remove the line."
            )
        yield _listed({_key(key): value for key, value in row.items()}, manifest, number)


def _table(
    manifest: Path, text: str, header: int, names: list[str], delimiter: str
) -> Iterator[Listed]:
    if twice := [key for key in _KEYS if names.count(key) > 1]:
        raise UserError(f"{manifest}, line {header}: two columns are called {twice[0]}. Drop one.")
    body = text.split("\n")[header:]
    rows: Iterator[tuple[int, list[str]]]
    if delimiter != "\t":
        rows = _quoted_rows(manifest, body, header, delimiter)
    elif "client_id" in names and '"' not in text.split("\n", header)[header - 1]:
        rows = enumerate((line.split("\t") for line in body), header + 1)  # Common Voice: unquoted
    else:
        rows = enumerate((_cells(line, "\t") for line in body), header + 1)
    for number, cells in rows:
        if not "".join(cells).strip() or [_key(cell) for cell in cells] == names:
            continue
        if cells[0].startswith("#") and len(cells) < len(names):
            continue
        if "".join(cells[len(names) :]).strip():
            raise UserError(
                f"{manifest}, line {number}: {len(cells)} cells under {len(names)} headings. "
                f"Put double quotes around a cell that holds {delimiter!r}."
            )
        yield _listed(dict(zip(names, cells, strict=False)), manifest, number, delimiter == ";")


def _cells(line: str, delimiter: str) -> list[str]:
    """One line's cells, where a quote that opens no well-formed cell is plain text."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return line.split(delimiter)


def _quoted_rows(
    manifest: Path, body: list[str], header: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO("\n".join(line.rstrip(" \t") for line in body))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = header + 1
    try:
        for cells in reader:
            yield number, cells
            number = header + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{manifest}, line {number}: unbalanced quotes ({error}). Write "" for a quote '
            "inside a quoted cell."
        ) from error


def _listed(row: Mapping[str, Any], manifest: Path, line: int, comma: bool = False) -> Listed:
    where = f"{manifest}, line {line}"
    path = next((row[key] for key in _PATH_KEYS if row.get(key)), None)
    if not isinstance(path, str) or not path.strip():
        raise UserError(f"{where}: no audio_filepath or path. Add it, or remove the line.")
    text = next((row[key] for key in _TEXT_KEYS if row.get(key) is not None), "")
    offset = _seconds(row.get("offset"), f"{where}: offset", comma)
    duration = _seconds(row.get("duration"), f"{where}: duration", comma)
    return Listed(path.strip(), line, str(text).strip(), offset, duration)


def _seconds(value: object, where: str, decimal_comma: bool = False) -> float | None:
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    # 1,234 may be a thousand, unless semicolons between the cells show a decimal comma.
    if decimal_comma or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise UserError(f"{where} is {value!r}. Write it in seconds, as in 1.25.")
    return seconds


def _kaldi(scp: Path) -> Iterator[Listed]:
    files = _keyed(scp)
    for number, path in files.values():
        if path.endswith("|") or path.startswith("|"):
            raise UserError(
                f"{scp}, line {number}: this entry is a shell pipe, and hvdac never runs commands "
                "from a file. List the audio file itself: it is decoded and resampled anyway."
            )
        if not path:
            raise UserError(f"{scp}, line {number}: write a recording's id, then its path.")
    transcripts, segments = scp.with_name("text"), scp.with_name("segments")
    texts = _keyed(transcripts) if transcripts.is_file() else {}
    if not segments.is_file():
        for key, (number, path) in files.items():
            yield Listed(_unquoted(path), number, texts.get(key, (0, ""))[1], id=key)
        return
    for key, (number, rest) in _keyed(segments).items():
        where, cells = f"{segments}, line {number}", rest.split()
        if len(cells) != 3:
            raise UserError(f"{where}: write a segment's id, its recording's id, start and end.")
        if cells[0] not in files:
            raise UserError(f"{where}: {scp} has no recording {cells[0]!r}. Add it there.")
        start = _seconds(cells[1], f"{where}: the start") or 0.0
        to_the_end = re.fullmatch(r"-1(\.0*)?", cells[2])
        end = None if to_the_end else _seconds(cells[2], f"{where}: the end")
        if end is not None and end <= start:
            raise UserError(f"{where}: the segment ends before it starts. Mend its times.")
        line, path = files[cells[0]]
        duration = None if end is None else end - start
        yield Listed(_unquoted(path), line, texts.get(key, (0, ""))[1], start, duration, key)


def _keyed(path: Path) -> dict[str, tuple[int, str]]:
    """A Kaldi table: each id's line number and the rest of its line."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in _numbered(read_text(path)):
        key, *rest = line.split(maxsplit=1)
        if key.startswith("#"):
            continue
        if key in table:
            raise UserError(
                f"{path}, line {number}: the id {key!r} is on line {table[key][0]} too. Keep one."
            )
        table[key] = number, "".join(rest)
    return table

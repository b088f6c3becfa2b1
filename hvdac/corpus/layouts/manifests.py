"""Streams lists of recordings: JSON Lines, tables, plain lists, and LJSpeech's and fairseq's."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hvdac.corpus.columns import Columns, Listed, column_name
from hvdac.corpus.entries import AUDIO, suffix_of
from hvdac.corpus.layouts import kaldi, lhotse
from hvdac.util.errors import TransientError, UserError
from hvdac.util.files import read_lines

_TITLE_LINES = 20  # how far down a table's header may stand

Lines = Iterator[tuple[int, str]]  # each line's number, and its text without the newline


def read_manifest(
    manifest: Path, columns: Columns | None = None, data: bytes | None = None
) -> Iterator[Listed]:
    """Tells a manifest's kind by its first lines, and yields its rows as they are read.

    With `data`, those bytes are the manifest, which lies in an archive.
    """
    columns = columns or Columns()
    if ".scp" in manifest.name.lower():
        return kaldi.read(manifest)
    lines = numbered_lines(manifest, data)
    if manifest.name.lower().endswith(".trans.txt"):
        return _librispeech(lines)
    lines, ahead = itertools.tee(lines)
    top = list(itertools.islice(_filled(ahead), _TITLE_LINES))
    if re.match(r'\[\s*[{"]', "".join(line for _, line in top[:2])):
        raise UserError(f"{manifest} is one JSON list. Write JSON Lines: one object a line.")
    if any(re.match(r'\{\s*["\']', line) for _, line in top):
        return _json_lines(manifest, lines, columns)
    for (number, line), delimiter in itertools.product(top, "\t;,|"):
        names = [column_name(cell) for cell in _cells(line, delimiter)]
        if _is_header(names, columns):
            return _table(manifest, itertools.islice(lines, number - 1, None), delimiter, columns)
    rows = [line for _, line in top if not line.startswith("#")]
    if sum("|" in line for line in rows) > len(rows) / 2:
        return _ljspeech(manifest, lines, columns)
    if _begins_as_fairseq(rows):
        return _fairseq(manifest, lines, with_words=data is None)
    return (Listed(kaldi.unquoted(line), n) for n, line in _filled(lines) if line[0] != "#")


def numbered_lines(path: Path, data: bytes | None = None) -> Lines:
    return enumerate((line.removesuffix("\n") for line in read_lines(path, data)), 1)


def _filled(lines: Lines) -> Lines:
    """Strips each line, and leaves out the blank ones."""
    return ((number, text) for number, line in lines if (text := line.strip()))


def _is_header(names: list[str], columns: Columns) -> bool:
    """Tells whether a line names a path column. "audio" alone may be a title or a transcript."""
    found = [name for name in columns.names["path"] if name in names]
    if not found or found[0] not in ("audio", "wav", "file"):
        return bool(found)
    is_a_row = any(suffix_of(name) in AUDIO or name.startswith("#") for name in names)
    return not is_a_row and sum(map(bool, names)) > 1


def json_objects(path: Path, lines: Lines) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in _filled(lines):
        if line.startswith(("#", "//")):
            continue
        try:
            row = json.loads(line)
        except RecursionError as error:
            raise UserError(
                f"{path}, line {number}: it is nested past Python's limit of recursion. Flatten "
                "the object, or remove the line."
            ) from error
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} is not a JSON object. Write one whole "
                "object a line, or remove the line."
            )
        yield number, row


def _json_lines(manifest: Path, lines: Lines, columns: Columns) -> Iterator[Listed]:
    for number, row in json_objects(manifest, lines):
        where = f"{manifest}, line {number}"
        if lhotse.is_cut(row):
            yield lhotse.listed(row, where, number, columns)
        else:
            yield columns.listed({column_name(k): v for k, v in row.items()}, where, number)


def _table(manifest: Path, lines: Lines, delimiter: str, columns: Columns) -> Iterator[Listed]:
    """Reads a table, whose `lines` begin with its header."""
    header_number, header = next(lines)
    names = [column_name(cell) for cell in _cells(header.rstrip(" "), delimiter)]
    with_roles = {"duration", *itertools.chain(*columns.names.values())}
    if twice := [name for name in names if name in with_roles and names.count(name) > 1]:
        raise UserError(
            f"{manifest}, line {header_number}: two columns are called {twice[0]}. Drop one."
        )
    rows: Iterable[tuple[int, list[str]]]
    if delimiter != "\t":
        rows = _quoted_rows(manifest, lines, header_number, delimiter)
    elif "client_id" in names and '"' not in header:  # Common Voice, which never quotes
        rows = ((number, line.split("\t")) for number, line in lines)
    else:
        rows = _tabbed_rows(lines, len(names))
    for number, cells in rows:
        where = f"{manifest}, line {number}"
        if not "".join(cells).strip():
            continue
        if column_name(cells[0]) == names[0] and list(map(column_name, cells)) == names:
            continue  # the header again, in files that were joined
        if cells[0].startswith("#") and len(cells) < len(names):
            continue
        if "".join(cells[len(names) :]).strip():
            raise UserError(
                f"{where}: {len(cells)} cells under {len(names)} headings. Put double quotes "
                f"around a cell that holds {delimiter!r}."
            )
        row = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
        yield columns.listed(row, where, number, comma=delimiter == ";")


def _cells(line: str, delimiter: str) -> list[str]:
    """Splits one line. A quote that opens no well-formed cell is plain text."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return line.split(delimiter)


def _tabbed_rows(lines: Lines, width: int) -> Iterator[tuple[int, list[str]]]:
    """Splits lines at tabs. Some programs quote a cell with line breaks, and others never quote.

    So a line goes on only if it leaves a quote open, and the next is too short to be a row.
    """
    number, text = next(lines, (0, ""))
    for next_number, line in lines:
        is_open = text.count('"') % 2 and '\t"' in text and len(text) < csv.field_size_limit()
        if is_open and line.count("\t") < width - 1:
            text += "\n" + line
        else:
            yield number, _cells(text, "\t")
            number, text = next_number, line
    yield number, _cells(text, "\t")


def _quoted_rows(
    manifest: Path, lines: Lines, header_number: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Splits lines in which a quoted cell may hold line breaks."""
    texts = (line.rstrip(" \t") + "\n" for _, line in lines)
    reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = header_number + 1
    try:
        for cells in reader:
            yield number, cells
            number = header_number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{manifest}, line {number}: unbalanced quotes ({error}). Write "" for a quote '
            "inside a quoted cell."
        ) from error


def _ljspeech(manifest: Path, lines: Lines, columns: Columns) -> Iterator[Listed]:
    """Reads ID|TEXT or ID|RAW TEXT|TEXT, which has no header and never quotes."""
    for number, line in _filled(lines):
        if line.startswith(("#", "sep=")) or not line.strip("|"):
            continue
        # Only if even the id is quoted has a spreadsheet been at work.
        cells = _cells(line, "|") if line[0] == '"' else line.split("|")
        key, *texts = (cell.strip() for cell in cells[:3])
        if not texts or any(cells[3:]):
            raise UserError(
                f"{manifest}, line {number}: write ID|TEXT or ID|RAW TEXT|TEXT, as LJSpeech does, "
                "or give the table a header with a `path` column."
            )
        row = {"text": texts[-1] or texts[0]} | ({"raw_text": texts[0]} if any(texts[1:]) else {})
        text, metadata = columns.labels(row)
        path = key if suffix_of(key) in AUDIO else f"{key}.wav"
        yield Listed(path, number, text, metadata=metadata)


def _librispeech(lines: Lines) -> Iterator[Listed]:
    """Reads SPEAKER-CHAPTER-NUMBER TEXT."""
    for number, line in _filled(lines):
        key, *text = line.split(maxsplit=1)
        if not key.startswith("#"):
            metadata = dict(zip(("speaker", "chapter"), key.split("-")[:-1], strict=False))
            yield Listed(f"{key}.flac", number, "".join(text), metadata=metadata)


def is_fairseq(path: Path) -> bool:
    """Tells whether a file begins as fairseq's lists do."""
    try:
        top = itertools.islice(_filled(numbered_lines(path)), 2)
        return _begins_as_fairseq([line for _, line in top])
    except TransientError:
        raise
    except UserError:
        return False


def _begins_as_fairseq(rows: list[str]) -> bool:
    if len(rows) < 2 or "\t" in rows[0] or suffix_of(rows[0]) in AUDIO:
        return False
    cells = _cells(rows[1], "\t")
    return len(cells) == 2 and suffix_of(cells[0].strip()) in AUDIO


def _fairseq(manifest: Path, lines: Lines, with_words: bool) -> Iterator[Listed]:
    """Reads a root folder, and then PATH<tab>SAMPLES. Transcripts are in NAME.wrd, line by line."""
    rows = ((number, line) for number, line in _filled(lines) if line[0] != "#")
    root, words = kaldi.unquoted(next(rows)[1]), manifest.with_suffix(".wrd")
    texts = read_lines(words) if with_words and words.is_file() else None
    mismatch = UserError(
        f"{words} and {manifest} differ in length. Give each file one line of text."
    )
    for number, line in rows:
        path, *count = _cells(line, "\t")
        if len(count) > 1:
            raise UserError(
                f"{manifest}, line {number}: write a path, a tab and a number of samples, as "
                "fairseq does, or give the table a header with a `path` column."
            )
        text = next(texts, None) if texts else ""
        if text is None:
            raise mismatch
        yield Listed(os.path.join(root, path.strip()), number, text.strip())
    if texts and any(line.strip() for line in texts):
        raise mismatch

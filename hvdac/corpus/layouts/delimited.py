"""Reads CSV and TSV tables that have a header, as people and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from hvdac.corpus.columns import Columns, Row, column_name
from hvdac.corpus.entries import AUDIO, suffix_of
from hvdac.corpus.layouts.manifest import Lines, Manifest
from hvdac.util.errors import UserError


def header_of(manifest: Manifest) -> tuple[int, str] | None:
    """Returns the line of the table's header and its delimiter, or None if it has no header."""
    for (number, line), delimiter in itertools.product(manifest.top, "\t;,|"):
        if _is_header([column_name(cell) for cell in cells_of(line, delimiter)], manifest.columns):
            return number, delimiter
    return None


def _is_header(names: list[str], columns: Columns) -> bool:
    """Tells whether a line names a path column. "audio" alone may be a title or a transcript."""
    found = [name for name in columns.names["path"] if name in names]
    if not found or found[0] not in ("audio", "wav", "file"):
        return bool(found)
    is_a_row = any(suffix_of(name) in AUDIO or name.startswith("#") for name in names)
    return not is_a_row and sum(map(bool, names)) > 1


def read(manifest: Manifest) -> Iterator[Row]:
    header_number, delimiter = header_of(manifest) or (1, ",")
    lines, columns = itertools.islice(manifest.lines(), header_number - 1, None), manifest.columns
    _, header = next(lines)
    names = [column_name(cell) for cell in cells_of(header.rstrip(" "), delimiter)]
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
        yield columns.row(row, where, number, comma=delimiter == ";")


def cells_of(line: str, delimiter: str) -> list[str]:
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
            yield number, cells_of(text, "\t")
            number, text = next_number, line
    yield number, cells_of(text, "\t")


def _quoted_rows(
    manifest: Manifest, lines: Lines, header_number: int, delimiter: str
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

"""Reads the rows of a Parquet file with embedded audio, as Hugging Face's datasets writes them."""

import datetime
import decimal
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvdac.corpus.archives import Part, Unreadable, explaining, head_of
from hvdac.corpus.columns import Columns, column_name
from hvdac.util.errors import UserError

_ROWS = 16  # that are converted at once
_BUFFER_BYTES = 1 << 20
_MAX_PARTS_OF_A_ROW_GROUP = 4  # each part has to read its row group from the start

Row = tuple[str, dict[str, Any], Callable[[], bytes]]  # a name, the labels, and the audio


class NoAudio(Unreadable):
    """The file is a table of something else."""


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install 'hvdac[parquet]'.") from error
    head_of(path)
    # Through a Python file, whose errors tell a passing fault from damage.
    with explaining(path, pyarrow.ArrowException), open(path, "rb", buffering=0) as file:
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        yield pyarrow.parquet.ParquetFile(file, page_checksum_verification=True, **options)


def cut_into_parts(path: str, part_bytes: int) -> list[int]:
    """Returns the rows at which parts of about `part_bytes` begin, after the first."""
    cuts, first, held = [], 0, 0
    with _opened(path) as table:
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if held >= part_bytes:
                cuts.append(first)
                held = 0
            count = min(group.total_byte_size // part_bytes, _MAX_PARTS_OF_A_ROW_GROUP)
            cuts += [first + math.ceil(group.num_rows * n / count) for n in range(1, count)]
            first, held = first + group.num_rows, held + group.total_byte_size
    return sorted(set(cuts))


def rows(path: str, columns: Columns, part: Part | None) -> Iterator[Row]:
    """Yields the rows. A damaged row group gives one row whose audio raises `Unreadable`."""
    with _opened(path) as table:
        import pyarrow

        audio = _audio_column(table.schema_arrow, columns)
        labels = [field.name for field in table.schema_arrow if _is_kept(field.type)]
        classes = _class_names(table.schema_arrow)
        start, stop = part or (0, table.metadata.num_rows)
        sizes = (table.metadata.row_group(n).num_rows for n in range(table.num_row_groups))
        for group, (first, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
            number, end = max(first, start), min(end, stop)
            if number >= end:
                continue
            try:
                with explaining(path, pyarrow.ArrowException):
                    for row in _of_group(
                        table, group, [audio, *labels], number - first, end - first
                    ):
                        yield _split(row, audio, classes, number)
                        number += 1
            except Unreadable as error:
                reason = f"they cannot be read ({error})"
                yield f"rows {number} to {end - 1}", {}, functools.partial(_refuse, reason)


def _of_group(
    table: Any, group: int, names: list[str], start: int, stop: int
) -> Iterator[dict[str, Any]]:
    position = 0
    for batch in table.iter_batches(_ROWS, [group], names, use_threads=False):
        yield from batch[max(start - position, 0) : stop - position].to_pylist()
        position += len(batch)
        if position >= stop:
            return


def _split(row: dict[str, Any], audio: str, classes: dict[str, list[str]], number: int) -> Row:
    cell = row.pop(audio)
    data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    for column, names in classes.items():
        if row.get(column) in range(len(names)):
            row[column] = names[row[column]]
    labels = {
        column_name(name): str(cell) if isinstance(cell, datetime.date | decimal.Decimal) else cell
        for name, cell in row.items()
    }
    read: Callable[[], bytes] = functools.partial(bytes, data)
    if data is None:
        read = functools.partial(_refuse, "the row has no embedded audio")
    # Paths are often missing or repeated, so the row's number is a part of its name.
    return f"{number}/{str(name).rpartition('/')[2]}" if name else str(number), labels, read


def _refuse(reason: str) -> bytes:
    raise Unreadable(reason)


def _audio_column(schema: Any, columns: Columns) -> str:
    found = {column_name(field.name): field.name for field in schema if _holds_bytes(field.type)}
    if not found:
        raise NoAudio(f"none of its columns ({', '.join(schema.names)}) holds audio files")
    usual = [name for name in columns.names["path"] if name in found]
    if not usual and (len(found) > 1 or "path" in columns.chosen):
        raise UserError(
            f"The Parquet columns that may hold the audio are: {', '.join(found)}. Choose one with "
            "--column path=NAME."
        )
    name = (usual or list(found))[0]
    columns.used["path"][name] = None
    return str(found[name])


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return any(field.name == "bytes" and _holds_bytes(field.type) for field in kind)
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def _is_kept(kind: Any) -> bool:
    """Tells whether a column is kept: a label, or a date or a decimal, which become text."""
    from pyarrow import types

    return bool(_is_label(kind) or types.is_date(kind) or types.is_decimal(kind))


def _is_label(kind: Any) -> bool:
    """Tells text, numbers and lists of text from arrays, such as embeddings."""
    from pyarrow import types

    if types.is_dictionary(kind):
        return _is_label(kind.value_type)
    if types.is_struct(kind):
        return all(_is_label(field.type) for field in kind)
    if types.is_list(kind) or types.is_large_list(kind):
        return "string" in str(kind.value_type) and _is_label(kind.value_type)
    tests = types.is_string, types.is_large_string, types.is_string_view, types.is_integer
    return any(test(kind) for test in (*tests, types.is_floating, types.is_boolean))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names behind each column that datasets has stored as class numbers."""
    facts = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = facts.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }

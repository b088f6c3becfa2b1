"""Reads Parquet and Arrow files, as Hugging Face's datasets writes them.

A row's audio is embedded as a file's bytes or as samples, or else the row names a file.
"""

import datetime
import decimal
import io
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import soundfile

from hvdac.corpus.columns import Ambiguous, Columns, Row, clip_duration, column_name, seconds
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.corpus.sources.files import File, Nowhere, Place, Unreadable, explaining, on_disk
from hvdac.corpus.times import SHORTEST, SLACK, measured
from hvdac.util.errors import UserError
from hvdac.util.files import LFS_POINTER, is_lfs_pointer

_ROWS = 16  # of audio, that are converted at once
_PROBED = 8  # rows, whose times are checked against their audio
_BUFFER_BYTES = 1 << 20
_PARTS = 4  # into which a row group may be cut, since each part is read from the group's start


class NoAudio(UserError):
    """The file is a table of something else."""


class _Table:
    """Gives both formats one interface. An Arrow file's batches count as its row groups."""

    def __init__(self, path: str, file: Any) -> None:
        import pyarrow.parquet

        if is_lfs_pointer(head := file.read(64)):
            raise Unreadable(LFS_POINTER)
        if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            opener = pyarrow.ipc.open_file if head.startswith(b"A") else pyarrow.ipc.open_stream
            whole = opener(pyarrow.memory_map(path)).read_all()  # which copies nothing
            whole.validate()
            self.schema, self._batches = whole.schema, whole.to_batches()
            self.groups = [(batch.num_rows, batch.nbytes) for batch in self._batches]
            return
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        self._file = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True, **options)
        self.schema, self._batches = self._file.schema_arrow, []
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self.groups = [(group.num_rows, group.total_byte_size) for group in groups]

    def rows(self, group: int, names: list[str], start: int = 0) -> Iterator[dict[str, Any]]:
        """Yields a row group's rows from `start` on. The name audio.path may give all of audio."""
        if self._batches:
            whole = self._batches[group].select([name.removesuffix(".path") for name in names])
            batches = (whole[at : at + _ROWS] for at in range(0, len(whole), _ROWS))
        else:
            batches = self._file.iter_batches(_ROWS, [group], names, use_threads=False)
        for batch in batches:
            yield from batch[min(start, len(batch)) :].to_pylist()
            start = max(start - len(batch), 0)

    def is_filled(self, group: int, column: str) -> bool:
        """Tells whether the statistics say that no row of the group lacks a value in a column."""
        facts = None if self._batches else self._file.metadata.row_group(group)
        chunks = [facts.column(n) for n in range(facts.num_columns)] if facts else []
        found = [chunk.statistics for chunk in chunks if chunk.path_in_schema == column]
        return bool(found and found[0] and found[0].has_null_count and not found[0].null_count)


@contextmanager
def _opened(path: str) -> Iterator[_Table]:
    try:
        import pyarrow
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow: pip install 'hvdac[parquet]'.") from error
    # Through a Python file, whose errors tell a passing fault from damage.
    with explaining(path, pyarrow.ArrowException), open(path, "rb", buffering=0) as file:
        yield _Table(path, file)


def read(manifest: Manifest) -> Iterator[Row]:
    """Yields the rows, without their audio.

    Beside embedded audio, a start and an end mostly refer to the recording that the clip was cut
    from. They cut if the user has named them, or if they lie within each of the first rows' audio,
    and are a mere part of some.
    """
    rows = _rows(manifest)
    head = list(itertools.islice(rows, _PROBED))
    cuts = manifest.columns.chosen.get("start") or any(
        _are_parts(head, manifest, n) for n in (1, 1000)
    )
    for row in itertools.chain(head, rows):
        yield _cut(row, manifest.columns, str(manifest)) if cuts and row.part else row


def _cut(row: Row, columns: Columns, where: str) -> Row:
    """Returns a row with the times in its cells, if it has them, in their own unit."""
    cells = dict(row.cells)
    start, end = (seconds(columns.take(cells, role), where) for role in ("start", "end"))
    if start is None or end is None or end <= start:
        return row
    return row._replace(cells=cells, offset=start, duration=end - start)


def _are_parts(rows: list[Row], manifest: Manifest, per_second: int) -> bool:
    spare = []  # the seconds of each row's audio that are outside its times
    for row in rows:
        try:
            cut = _cut(row, Columns(manifest.columns.chosen), "")
        except UserError:  # they are no times
            return False
        duration = (cut.duration or 0) / per_second
        if not row.part or cut.offset is None or duration < SHORTEST:
            return False
        length = (measured(row.part(manifest.file)) or (0, 0))[0]
        if cut.offset / per_second + duration > length + SLACK:
            return False
        spare.append(length - duration)
    return max(spare, default=0) > SLACK


def _rows(manifest: Manifest) -> Iterator[Row]:
    """Yields the table's rows. A damaged row group gives one unreadable row."""
    holder = on_disk(manifest.file, manifest.source.scratch)
    with _opened(holder) as table:
        import pyarrow

        audio, first = _audio_column(table.schema, manifest), 0
        for group, (count, _) in enumerate(table.groups):
            try:
                with explaining(holder, pyarrow.ArrowException):
                    rows = list(_of_group(manifest, holder, table, audio, group, first))
            except Unreadable as error:
                name, reason = (
                    f"rows {first} to {first + count - 1}",
                    f"they cannot be read ({error})",
                )
                rows = [_embedded(manifest, name, 0, Nowhere(reason))]
            yield from rows
            first += count


def _of_group(
    manifest: Manifest, holder: str, table: _Table, audio: str | None, group: int, first: int
) -> Iterator[Row]:
    names = [field.name for field in table.schema if field.name != audio and _is_kept(field.type)]
    is_filled = table.is_filled(group, f"{audio}.bytes") or table.is_filled(group, str(audio))
    if audio and not is_filled:
        names.append(audio)
    elif audio and "path: " in str(table.schema.field(audio).type):
        names.append(f"{audio}.path")
    (count, size), classes = table.groups[group], _class_names(table.schema)
    part = -(-count // _PARTS)
    for number, row in enumerate(table.rows(group, names) if names else [{}] * count):
        cell = row.pop(audio, None) if audio else None
        cell = cell if isinstance(cell, dict) else {"bytes": cell}
        cells = {column_name(name): _as_label(one, classes.get(name)) for name, one in row.items()}
        line, path = first + number + 1, cell.get("path")
        if not (is_filled or cell.get("bytes") or cell.get("array")) and (path or not audio):
            cells = cells | {column_name(audio): path} if audio else cells
            yield manifest.columns.row(cells, f"{manifest}, row {line}", line)
            continue
        # Paths are often missing or repeated, so the row's number is a part of its name.
        name = f"{line - 1}/{str(path).rpartition('/')[2]}" if path else str(line - 1)
        # A shard may end only after a row that has a size.
        share = size // -(-count // part) if (number + 1) % part == 0 or number + 1 == count else 0
        place = _Cell(holder, manifest.file.modified, str(audio), group, number)
        duration = clip_duration(cells)
        yield _embedded(manifest, name, share, place)._replace(cells=cells, duration=duration)


def _embedded(manifest: Manifest, name: str, size: int, place: Place) -> Row:
    file = File(f"{manifest}/{name}", size, manifest.file.modified, place)
    return Row(manifest.file.name, 0, part=lambda _: file)


def _as_label(cell: Any, classes: list[str] | None) -> Any:
    if classes and cell in range(len(classes)):
        return classes[cell]
    return str(cell) if isinstance(cell, datetime.date | decimal.Decimal) else cell


class _Cell(NamedTuple):
    """The audio of one row. Rows that are read in order cost one pass."""

    holder: str
    modified: int
    column: str
    group: int
    row: int

    def chunks(self) -> Iterator[bytes]:
        last, cells = _latest.pop() if _latest else (self, iter(()))
        if last._replace(row=self.row) != self or last.row >= self.row:
            last, cells = self._replace(row=self.row - 1), self._onwards()
        cell = next(itertools.islice(cells, self.row - last.row - 1, None), None)
        _latest.append((self, cells))
        yield _as_file(cell)

    def _onwards(self) -> Iterator[Any]:
        with _opened(self.holder) as table:
            yield from (row[self.column] for row in table.rows(self.group, [self.column], self.row))


_latest: list[tuple[_Cell, Iterator[Any]]] = []  # the cell that was last read, and those after it


def _as_file(cell: Any) -> bytes:
    """Returns the bytes of the audio file that a cell holds, or a WAV file of its samples."""
    if isinstance(cell, dict) and cell.get("array") and cell.get("sampling_rate"):
        file = io.BytesIO()
        with explaining("", TypeError, OverflowError, soundfile.SoundFileError):
            samples = np.array(cell["array"], np.float32).T  # from [channels, samples]
            soundfile.write(file, samples, cell["sampling_rate"], "FLOAT", format="WAV")
        return file.getvalue()
    if not isinstance(data := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
        raise Unreadable("the row has neither audio nor a path")
    return data


def _audio_column(schema: Any, manifest: Manifest) -> str | None:
    """Returns the column that embeds the audio, or None if a plain column names its files."""
    found = {column_name(field.name): field.name for field in schema if _holds_audio(field.type)}
    columns = manifest.columns
    usual = [name for name in columns.names["path"] if name in found]
    if not found and set(columns.names["path"]).isdisjoint(map(column_name, schema.names)):
        raise NoAudio(
            f"{manifest}: none of its columns ({', '.join(schema.names)}) holds or names audio "
            "files. If one does, give --column path=NAME."
        )
    if not usual and found and (len(found) > 1 or "path" in columns.chosen):
        raise Ambiguous(
            f"{manifest}: the columns that may hold the audio are: {', '.join(found)}. Choose one "
            "with --column path=NAME."
        )
    for name in usual or found:
        columns.used["path"][name] = None
        return str(found[name])
    return None


def _holds_audio(kind: Any) -> bool:
    from pyarrow import types

    fields = {field.name for field in kind} if types.is_struct(kind) else set()
    is_binary = types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
    return bool(is_binary or "bytes" in fields or {"array", "sampling_rate"} <= fields)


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

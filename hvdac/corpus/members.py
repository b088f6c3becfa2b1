"""Finds the recordings in an archive, and pairs each with its transcript and other columns."""

import array
import contextlib
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.corpus import archives, parquet
from hvdac.corpus.archives import File, Garbled, Part, Unreadable, sample_key
from hvdac.corpus.columns import Columns, column_name
from hvdac.corpus.entries import AUDIO, CLUTTER, Entry, is_archive, suffix_of
from hvdac.corpus.layouts import lhotse
from hvdac.corpus.layouts.manifests import json_objects, numbered_lines, read_manifest
from hvdac.util.errors import UserError
from hvdac.util.files import read_text

_SIDECARS = ".json", ".txt", ".text", ".cls"
_NOT_AUDIO = CLUTTER | {".nometa", ".npz", ".pickle", ".pyd", *_SIDECARS}
_MAX_SAMPLE_FILES = 16  # that are held at once; names such as 2024.01.02.wav all share one key
_MAX_SIDECAR_BYTES = 1 << 24
_PROBLEM = "\0"  # a key that no column has, for why a sample's labels cannot be read
_ENDLESS = 1 << 62

Row = dict[str, Any]


class Member(NamedTuple):
    entry: Entry
    read: Callable[[], bytes]


def is_table(name: str) -> bool:
    """Tells whether a file of this name labels the audio around it."""
    return name.lower() in ("metadata.csv", "metadata.jsonl") or name.lower().endswith(".trans.txt")


def parts_of(archive: Entry, part_bytes: int) -> list[Part]:
    """Cuts an archive into parts that can be read apart. It returns none if that cannot be done."""
    if lhotse.shar_cuts(archive.path):  # only a whole read shows that no cut lacks its audio
        return []
    with contextlib.suppress(Unreadable):  # reading it whole will report that
        if suffix_of(archive.path) == ".parquet":
            cuts = parquet.cut_into_parts(archive.path, part_bytes)
        else:
            cuts = archives.cut_into_parts(archive.path, part_bytes, is_table)
        if cuts:
            return list(itertools.pairwise([0, *cuts, _ENDLESS]))
    return []


class Members:
    """The recordings in an archive, or in a part of one.

    Labels normally lie next to their audio, as in WebDataset. Those that lie elsewhere wait in
    memory until their audio comes. If it has already passed, `late_labels` has them at the end,
    and `late_columns` says which columns they have.
    """

    def __init__(self, archive: Entry, columns: Columns, part: Part | None = None) -> None:
        self._archive, self._columns, self._part = archive, columns, part
        self._pending_labels: dict[str, Row] = {}  # by the `_label_key` of their audio
        self._listed: list[str] = []  # the keys that a table or a Shar's cuts gave
        self._passed = array.array("q")  # the hash of that key for each recording so far
        self.absent: list[str] = []  # what is listed and is not there, once the end is reached
        self._prefix = "" if archive.path == archive.source else f"{archive.name}/"
        self.last_name: str | None = None
        self.warnings: list[str] = []

    def __iter__(self) -> Generator[Member, None, None]:
        """Raises `Unreadable` when the rest of the archive cannot be read."""
        path = self._archive.path
        if suffix_of(path) == ".parquet":
            for name, row, read in parquet.rows(path, self._columns, self._part):
                yield self._member(name, row, read)
            return
        cuts = lhotse.shar_cuts(path)
        if cuts:
            self._pending_labels = _shar_labels(Path(cuts))
            self._listed = list(self._pending_labels)
        with archives.opened(path, self._part) as files:
            for sample in _samples(files):
                yield from self._of_sample(sample, with_sidecars=not cuts)
        passed = set(self._passed) if self._listed else set()
        self.absent = [stem for stem in self._listed if hash(stem) not in passed]

    def has_late_labels(self) -> bool:
        return bool(self._pending_labels)

    def late_columns(self) -> set[str]:
        """Returns the columns that came after their recording."""
        passed = set(self._passed)
        rows = (row for stem, row in self._pending_labels.items() if hash(stem) in passed)
        names = {name for row in rows for name in row if row[name] != ""} - {"duration"}
        return names | ({"text"} if names.intersection(self._columns.names["text"]) else set())

    def late_labels(self, member_path: str) -> tuple[str, Row]:
        """Returns the text and columns that came after the recording that has this path."""
        name = member_path.removeprefix(f"{self._archive.path}/")
        row = self._waiting(name)
        if _PROBLEM in row:
            self.warnings.append(f"{name} has no labels, since {row.pop(_PROBLEM)}")
        row.pop("duration", None)
        return self._columns.labels(row)

    def _waiting(self, name: str) -> Row:
        """Takes out the labels that are pending for this member, if any."""
        return self._pending_labels.pop(_label_key(posixpath.splitext(name)[0]), {})

    def _of_sample(self, sample: list[File], with_sidecars: bool) -> Iterator[Member]:
        """Yields the recordings among files that share a key, and keeps any others' labels."""
        audio, sidecars = [], []
        for file in sample:
            if is_table(posixpath.basename(file.name)):
                self._add_table(file)
            elif is_archive(file.name):
                problem = "an archive within an archive is not read; unpack the outer one"
                yield self._member(file.name, {_PROBLEM: problem}, file.read)
            elif suffix_of(file.name) not in _NOT_AUDIO:
                audio.append(file)
            elif with_sidecars and suffix_of(file.name) in _SIDECARS:
                sidecars.append(file)
        stems = [posixpath.splitext(file.name)[0] for file in audio]
        shared: Row = {}
        for file in sidecars:
            stem, key = posixpath.splitext(file.name)[0], sample_key(file.name)
            if audio and stem == key:
                shared |= _sidecar(file, "text")
            elif key in stems and stem not in stems:  # as in ID.normalized.txt beside ID.wav
                shared |= _sidecar(file, column_name(stem[len(key) + 1 :]))
            else:
                self._pending_labels.setdefault(_label_key(stem), {}).update(_sidecar(file, "text"))
        for file in audio:
            row = shared | self._waiting(file.name)
            self._passed.append(hash(_label_key(posixpath.splitext(file.name)[0])))
            member = self._member(file.name, row, file.read)
            entry = member.entry._replace(claimed=suffix_of(file.name) in AUDIO)
            if suffix_of(file.name) == ".nodata":
                entry = entry._replace(claimed=True, problem="this cut was saved with no audio")
            yield Member(entry, file.read)

    def _add_table(self, file: File) -> None:
        """Adds the rows of a table in the archive to the pending labels."""
        folder, starts = posixpath.dirname(file.name), dict[str, set[float | None]]()
        try:
            for row in read_manifest(Path(file.name), self._columns, file.read()):
                stem = posixpath.splitext(posixpath.normpath(posixpath.join(folder, row.path)))[0]
                key = _label_key(stem)
                self._pending_labels[key] = {**row.metadata, self._text_column(): row.text}
                starts.setdefault(stem, set()).add(row.offset)
                if len(starts[stem]) > 1:
                    problem = f"{file.name} cuts it into segments; unpack the archive for that"
                    self._pending_labels[key] = {_PROBLEM: problem}
                if suffix_of(row.path) in AUDIO and len(starts[stem]) == 1:
                    self._listed.append(key)
        except (UserError, Unreadable) as error:
            self.warnings.append(f"{file.name} gives no transcripts: {error}")

    def _text_column(self) -> str:
        return next(iter(self._columns.used["text"]), "text")

    def _member(self, name: str, row: Row, read: Callable[[], bytes]) -> Member:
        self.last_name, problem = name, row.pop(_PROBLEM, None)
        # A start or an end here refers to the recording that the clip was cut from.
        duration = row.pop("duration", None)
        text, metadata = self._columns.labels(row)
        entry = self._archive._replace(
            id=self._prefix + name,
            path=f"{self._archive.path}/{name}",
            name=f"{self._archive.name}/{name}",
            text=text,
            duration=float(duration) if _is_seconds(duration) else None,
            metadata=json.dumps(metadata, ensure_ascii=False),
            problem=problem,
            is_archive=False,
        )
        return Member(entry, read)


def _label_key(stem: str) -> str:
    """Returns the key that pairs audio with its labels: wavs/ID gives ID, as LJSpeech lists it."""
    return re.sub(r"(^|/)wavs/(?=[^/]*$)", r"\1", stem)


def _is_seconds(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e9


def _samples(files: Iterator[File]) -> Iterator[list[File]]:
    """Groups consecutive files by their key. On damage, it yields what it has, and then raises."""
    sample: list[File] = []
    try:
        for file in files:
            is_next = sample and sample_key(file.name) != sample_key(sample[0].name)
            if is_next or len(sample) == _MAX_SAMPLE_FILES:
                yield sample
                sample = []
            sample.append(file)
    except Unreadable as error:
        if not isinstance(error, Garbled):
            yield sample
        raise
    yield sample


def _sidecar(file: File, text_column: str) -> Row:
    """Returns the columns in a member such as ID.json or ID.txt."""
    if file.size > _MAX_SIDECAR_BYTES:
        return {}
    try:
        text = read_text(Path(file.name), file.read())
        if suffix_of(file.name) != ".json":
            return {"cls" if suffix_of(file.name) == ".cls" else text_column: text}
        value = json.loads(text)
    except UserError as error:
        return {_PROBLEM: str(error).removesuffix(".")}
    except (Unreadable, ValueError, RecursionError) as error:
        return {_PROBLEM: f"{file.name} cannot be read ({error})"}
    if not isinstance(value, dict):
        return {}
    return {column_name(name): cell for name, cell in value.items()}


def _shar_labels(cuts: Path) -> dict[str, Row]:
    rows: Iterator[tuple[int, Mapping[str, Any]]] = json_objects(cuts, numbered_lines(cuts))
    try:
        return {str(cut["id"]): lhotse.labels(cut) for _, cut in rows}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{cuts} does not hold Lhotse cuts. Export the Shar again.") from error

"""Turns the rows of a manifest into entries: finds their files, their text and their times."""

import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdac.corpus.channels import channel_reader
from hvdac.corpus.columns import SAMPLED, Columns, Row
from hvdac.corpus.entries import Entry
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.corpus.layouts.table import layout_of
from hvdac.corpus.locating import Located, Locator
from hvdac.corpus.notes import Account
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.sources.files import File, Source, Unreadable
from hvdac.corpus.times import time_reader
from hvdac.util.errors import UserError

MAX_ROWS = 10_000_000
_LOOKED_AT = 1000  # rows of a manifest, from which its paths and times are judged under a limit

LocatedRow = tuple[Row, Located | None]


@dataclass
class Reading:
    """What all the reading of one of a recipe's sources shares."""

    group: str
    source: str
    recipe: Recipe
    roots: Sequence[str]  # where else a manifest's paths may start
    account: Account
    report: Callable[[str], None] = lambda text: None
    columns: Columns = field(default_factory=Columns)  # gathers those that are used

    def entry(self, file: File, root: str = "") -> Entry:
        """Returns the entry of a whole file, named from the source, or else from `root`."""
        if file.path.startswith(f"{self.source}/"):
            name = file.path[len(self.source) + 1 :]
        else:
            name = posixpath.normpath(file.path.removeprefix(posixpath.join(root, "")))
        facts = self.group, self.source, file.size, file.modified
        return Entry(name, file.path, name, *facts, place=file.place)


class Reader:
    """Reads the manifests of one folder or archive."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self.source, self.reading, self.account = source, reading, reading.account
        self.used: set[str] = set()  # the paths of the files that gave labels
        self._locator = Locator(source, reading.roots)
        self._looked_at = reading.recipe.limit and _LOOKED_AT

    def manifest(self, file: File) -> Manifest:
        columns = Columns(self.reading.recipe.columns)
        return Manifest(file, self.source, columns, self.account, self.used)

    def given(self, file: File) -> Iterator[Entry]:
        """Yields the entries of a manifest that the user has named. Any fault in it is an error."""
        manifest = self.manifest(file)
        try:
            rows = self.located(manifest, layout_of(manifest).read(manifest))
            if not (head := list(itertools.islice(rows, self._looked_at))):
                raise UserError(f"{manifest} lists no recordings. Add some, or leave it out.")
            if not any(found for _, found in head):
                raise UserError(
                    f"{manifest}, line {head[0][0].line}: {head[0][0].path!r} does not exist, nor "
                    "does any other file listed. Paths are relative to the manifest, to --root or "
                    "to the working directory, and a table needs a `path` column, or --column "
                    "path=NAME. If the audio is in archives, give the folder of them all."
                )
            yield from self.entries(manifest, head, rows)
        except Unreadable as error:
            yield self.reading.entry(file)._replace(problem=f"it cannot be read: {error}")

    def located(self, manifest: Manifest, rows: Iterable[Row]) -> Iterator[LocatedRow]:
        """Pairs rows with their files. Only if none has its path right do they go by name."""
        folder, rows, held = posixpath.dirname(manifest.file.path), iter(rows), []
        locate: Callable[[str, str], Located | None] = self._locator.by_name
        for row in itertools.islice(rows, self._looked_at or MAX_ROWS):
            held.append(row)
            if self._locator.by_path(row.path, folder):
                locate = self._locator.by_path
                break
        for number, row in enumerate(itertools.chain(held, rows)):
            if number == MAX_ROWS and not self._looked_at:
                raise too_many(manifest)
            yield row, locate(row.path, folder)

    def has_moved(self, manifest: Manifest, row: Row) -> bool:
        """Tells whether a row gives a folder, in which its file is not."""
        folder = posixpath.dirname(manifest.file.path)
        return "/" in row.path.replace("\\", "/") and not self._locator.by_path(row.path, folder)

    def entries(
        self, manifest: Manifest, head: list[LocatedRow], rest: Iterable[LocatedRow] = ()
    ) -> Iterator[Entry]:
        """Yields a manifest's entries, once its columns have been judged from those in `head`."""
        reading, columns, where = self.reading, manifest.columns, str(manifest)
        columns.choose_text([row.cells for row, _ in head[:: -(-len(head) // SAMPLED)]], where)
        # From the end, which frees each row as it goes.
        first = [self._entry(manifest, *head.pop()) for _ in range(len(head))][::-1]
        timed = time_reader(first, columns, reading.recipe.time_unit, where, reading.report)
        on_channel = channel_reader(first, columns, where, reading.report)
        self.used.add(manifest.file.path)
        reading.columns.include(columns)
        yield from map(on_channel, map(timed, first))
        for row, found in rest:
            entry = self._entry(manifest, row, found)
            reading.columns.include(columns)
            yield on_channel(timed(entry))

    def _entry(self, manifest: Manifest, row: Row, found: Located | None) -> Entry:
        if not found:
            folder = posixpath.dirname(manifest.file.path)
            root, file = (
                folder,
                File(posixpath.join(folder, row.path) if row.path else str(manifest)),
            )
        else:
            root, file = found
            if row.part:
                self.used.add(file.path)
                file = row.part(file)
        entry = self.reading.entry(file, root)
        text, metadata = manifest.columns.labels(row.cells)
        return entry._replace(
            id=row.id or (entry.name if row.offset is None else f"{entry.name}@{row.offset:.3f}"),
            text=text,
            offset=row.offset,
            duration=row.duration,
            metadata=_as_json(metadata),
            channel=row.channel,
            ends_at_duration=row.ends_at_duration,
            origin=row.origin,
            problem=None if row.path else f"line {row.line} has no path",
        )

    def merged(self, entry: Entry, text: str, metadata: dict[str, Any], file: File) -> Entry:
        """Adds to an entry the labels that it lacks, from another `file`."""
        if text and entry.text and text != entry.text:
            reason = "a recording that already has a text keeps it, and does not get this one"
            self.account.note(file.path, reason, "unused labels")
        if entry.metadata != "{}":
            metadata = (own := json.loads(entry.metadata)) | metadata | own
        return entry._replace(text=entry.text or text, metadata=_as_json(metadata))


def too_many(path: object) -> UserError:
    return UserError(
        f"With {path}, the corpus passes the limit of {MAX_ROWS:,} listed files and segments. "
        "Extract it as several stores, and give each to --train."
    )


def _as_json(metadata: dict[str, Any]) -> str:
    return json.dumps(metadata, ensure_ascii=False) if metadata else "{}"

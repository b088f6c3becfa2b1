"""Adds new files to a finished store, and never changes what it has.

An append writes new shards and a new index beside the old ones, and then replaces the header in
one step. The header remembers its earlier versions, so the earlier contents can still be opened.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from hvdac.corpus.entries import Entry, file_key, file_stamps
from hvdac.corpus.recipe import Recipe, printable
from hvdac.extraction.build import BATCH, StoreBuild
from hvdac.store import upgrade
from hvdac.store.folder import FORMAT
from hvdac.store.index import NOTES, IndexWriter, notes_of
from hvdac.store.store import Store
from hvdac.util.console import say
from hvdac.util.errors import UserError

_MAY_CHANGE = "sources", "groups", "limit", "columns", "time_unit"
_OF_A_VERSION = "format digest index groups spans columns mel not_audio filtered request".split()


class StoredFiles:
    """Which files a store's recordings came from, and in what state those files were."""

    def __init__(self, store: Store) -> None:
        self.store, names = store, list(store.groups)
        self.keys, self.stamps = store.column("file_key"), store.column("file_stamp")
        self._stamp_of = dict(zip(self.keys.tolist(), self.stamps.tolist(), strict=True))
        self._group_of: dict[str, str] = {}  # by the path of each file, or of its archive
        for number, path in zip(store.group_numbers.tolist(), store.column("path"), strict=True):
            for one in _with_parents(path):
                if one in self._group_of:
                    break
                self._group_of[one] = names[number]

    def group_for(self, entry: Entry) -> str | None:
        """Returns the group under which the store has this file from this source, if it does."""
        if group := self._group_of.get(printable(entry.path)):
            keys = file_key(group, entry.source, entry.path), upgrade.old_key(group, entry.path)
            return group if any(key in self._stamp_of for key in keys) else None
        return None

    def lacking(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries whose files the store lacks. Refuses a file that has changed."""
        stamps, known_stamps = file_stamps(entries), set(self._stamp_of.values())
        old = upgrade.unchanged_old_files(self.store, self._stamp_of, entries)
        new, moved = [], []
        for entry in entries:
            key = entry.key
            is_same = old.get(key, stamps[key] in known_stamps)
            if key in self._stamp_of or key in old:
                if not is_same and entry.size >= 0:
                    raise UserError(
                        f"{entry.path} has changed since {self.store.path} took it: its size, its "
                        "time, its labels or how much of it is taken. An append only adds. Leave "
                        "its source out, or replace the store with --overwrite."
                    )
            elif is_same or printable(entry.path) in self._group_of:
                moved.append(entry)
            else:
                new.append(entry)
        if moved:
            say(
                f"{self.store.path} already has {len(moved):,} of these, such as {moved[0].id}: "
                "from another source, or with the same name, size and time at another path."
            )
        return new

    def has_only(self, entries: Sequence[Entry]) -> bool:
        """Tells whether every recording in the store comes from one of these entries' files."""
        keys = {key for one in entries for key in (one.key, upgrade.old_key(one.group, one.path))}
        return keys >= self._stamp_of.keys()


def in_stored_groups(
    recipe: Recipe, entries: Sequence[Entry], stores: Sequence[StoredFiles]
) -> tuple[Recipe, list[Entry]]:
    """Gives each source that is already stored its group there, whatever it would be called now."""
    kept: dict[str, str] = {}
    for entry, files in itertools.product(entries, stores):
        if entry.source not in kept and (name := files.group_for(entry)):
            kept[entry.source] = name
    names = {(entry.group, kept.get(entry.source, entry.group)): None for entry in entries}
    groups = {new: recipe.groups[old] for old, new in names}
    renamed = [entry._replace(group=kept.get(entry.source, entry.group)) for entry in entries]
    return replace(recipe, groups=groups), renamed


def _with_parents(path: str) -> Iterator[str]:
    """Yields a path and its parents, among which is the archive that a member is in."""
    while path:
        yield path
        path = path.rpartition("/")[0]


class Appending(StoreBuild):
    """A build whose jobs add to `stored`, which stays a whole store all the while."""

    def __init__(
        self,
        stored: StoredFiles,
        request: dict[str, Any],
        jobs: Sequence[Any],
        room: Mapping[str, int] | None,
        known_sources: set[str],
    ) -> None:
        super().__init__(stored.store.path, request, jobs, room)
        self._stored, self._base = stored, stored.store
        self.known_sources, self._filled_groups = known_sources, set(stored.store.groups)

    def is_finished(self, overwrite: bool) -> bool:
        self._compare(self._base.header["request"], "a store", _MAY_CHANGE)
        self._check_files(self._base.header, thorough=False)
        return not (self.jobs or self._changes_weights())

    def check(self) -> None:
        """Accepts jobs that give no recording, since the store has some."""

    def finish(self, strict: bool = False) -> None:
        # Files that gave no recording are tried at every append. They alone change nothing.
        known = {note for table in NOTES for note in notes_of(self._base, table)}
        skipped = (note for job in self.jobs for note in job.notes("skipped"))
        has_news = any(tuple(map(printable, note)) not in known for note in skipped)
        if has_news or self._changes_weights() or next(self.kept_rows(), None):
            super().finish(strict)
            return
        self._clean_up(self._base.header)
        copies = f" {len(self.duplicates):,} recordings are copies of stored ones."
        say(f"{self.store} is up to date.{copies if self.duplicates else ''}")

    def _changes_weights(self) -> bool:
        wanted = self.request["groups"]
        return any(wanted.get(name, old) != old for name, old in self._base.groups.items())

    def _make_way(self) -> set[str]:
        return set(self._base.header["files"])

    def _first_header(self) -> dict[str, Any]:
        old = self._base.header
        earlier = [*old["earlier"], {key: old[key] for key in _OF_A_VERSION}]
        return old | {
            "format": FORMAT,
            "index": f"index-{len(earlier):05}.h5",
            "not_audio": 0,
            "filtered": 0,
            "request": self.request,
            "earlier": earlier,
            "files": dict(old["files"]),
        }

    def _add_earlier(self, index: IndexWriter, digest: xxhash.xxh3_128) -> np.ndarray:
        base, stored = self._base, self._stored
        digest.update(base.header["digest"].encode())
        files = {"file_key": stored.keys, "file_stamp": stored.stamps}
        for start in range(0, len(base), BATCH):
            span = slice(start, start + BATCH)
            batch = {name: base.column(name, span) for name in index.kinds if name not in files}
            index.add(batch | {name: values[span] for name, values in files.items()})
        retried = {printable(entry.path) for job in self.jobs for entry in job.entries}
        for kind in NOTES:
            notes = notes_of(base, kind)
            index.add_notes(kind, [n for n in notes if retried.isdisjoint(_with_parents(n[0]))])

        if not (mel := base.header["mel"]):
            return np.zeros((2, 0))
        mean, deviation = np.array(mel["mean"]), np.array(mel["std"])
        return np.asarray(
            np.stack([mean, deviation**2 + mean**2]) * base.column("mel_length").sum()
        )

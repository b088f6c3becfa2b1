"""Adds new files to a finished store, and never changes what it has.

An append writes new shards and a new index beside the old ones, and then replaces the header in
one step. The header remembers its earlier versions, so the earlier contents can still be opened.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from hvdac.corpus.entries import Entry, file_key, with_parents
from hvdac.corpus.notes import COUNTED, Account, Note
from hvdac.corpus.recipe import Group, Recipe, printable
from hvdac.extraction.build import BATCH, StoreBuild
from hvdac.store import upgrade
from hvdac.store.folder import FORMAT, INDEX, RULES, versions
from hvdac.store.index import NOTES, IndexWriter, notes_of
from hvdac.store.overlap import Stretch, Stretches
from hvdac.store.store import Store
from hvdac.util.console import say
from hvdac.util.errors import UserError

_ROUNDING = 0.5  # seconds by which a listed end may lie past its file's
_MAY_CHANGE = "sources", "groups", "limit", "columns", "time_unit"
_OF_A_VERSION = [*"format rules digest index groups spans columns mel request".split(), *COUNTED]
_CURE = (
    "An append only adds. Undo that, leave its source out, or replace the store with --overwrite."
)


class Stored:
    """What a store has, by the files that it came from."""

    def __init__(self, store: Store) -> None:
        self.store, names = store, list(store.groups)
        self._keys, self._stamps = store.column("file_key"), store.column("file_stamp")
        self._known_keys, self._texts = set(self._keys.tolist()), store.column("text")
        self._stretches = Stretches(store)
        self._older_rows, self._older_time = upgrade.older_rows(store)
        self._last_row: dict[str, int] = {}  # by the path of each file, and of its archive
        for number, path in reversed(list(enumerate(store.column("path")))):
            for one in itertools.takewhile(lambda x: x not in self._last_row, with_parents(path)):
                self._last_row[one] = number
        self._group_of = lambda number: names[store.group_numbers[number]]

    def has_some_of(self, entry: Entry) -> bool:
        return printable(entry.path) in self._last_row

    def group_for(self, entry: Entry) -> str | None:
        """Returns the group under which the store has this file from this source, if it does."""
        if (number := self._last_row.get(printable(entry.path))) is None:
            return None
        for group in (entry.group, self._group_of(number)):
            keys = file_key(group, entry.source, entry.path), upgrade.old_key(group, entry.path)
            if not self._known_keys.isdisjoint(keys):
                return group
        return None

    def has_all_of(self, archive: Entry, recipe: Recipe) -> bool:
        """Tells whether reading an archive again would give nothing new."""
        requests = [version["request"] for version in versions(self.store.header)]
        if any(one.get("limit") or one.get("columns", {}) != recipe.columns for one in requests):
            return False
        written = (self.store.path / self.store.header["index"]).stat().st_mtime_ns
        number = self._last_row.get(printable(archive.path))
        are_labels_older = all(file.modified < written for file in archive.labels)
        return number is not None and are_labels_older and self._is_unchanged(archive, number)

    def has_only(self, entries: Sequence[Entry]) -> bool:
        """Tells whether every recording in the store comes from one of these entries' files."""
        keys = {key for one in entries for key in (one.key, upgrade.old_key(one.group, one.path))}
        return keys >= self._known_keys

    def is_unchanged(self, entry: Entry, account: Account) -> bool | None:
        """Tells whether a stored entry's file is as it was. Returns None if the entry is new.

        It is stored if most of it, or of some recording, is the same stretch of the same file.
        """
        if entry.problem and (number := self._last_row.get(printable(entry.path))) is not None:
            return entry.size < 0 or self._is_unchanged(entry, number)  # or it is a damaged archive
        is_cut = entry.offset is not None and not entry.is_clip
        start, channel = (
            is_cut * (entry.offset or 0.0),
            -1 if entry.channel is None else entry.channel,
        )
        seconds = is_cut * (entry.duration or 0) or math.inf
        met = self._stretches.meeting(
            Stretch(start, start + seconds, channel, printable(entry.path))
        )
        found = [
            (n, own) for n, own, shared in met if shared > min(seconds, own.stop - own.start) / 2
        ]
        if not found:
            return None
        same = [number for number, own in found if abs(own.start - start) < 1e-3]
        lengths = [own.stop - own.start for number, own in found if number in same]
        if not any(seconds == math.inf or abs(own - seconds) < _ROUNDING for own in lengths):
            reason = (
                "it is stored in other cuts, so rows that overlap those are not added; --overwrite "
                "takes the new cuts"
            )
            is_older = found[0][0] < self._older_rows  # whose release found fewer segments
            account.note(entry.path, reason, "changed" if is_older else "left out")
        if same and entry.size >= 0 and printable(entry.text) not in self._texts[same]:
            if same[0] < self._older_rows:
                reason = "recordings that an earlier release stored keep the texts that it found"
                account.note(entry.source, reason, "changed")
            elif entry.text or entry.key in self._keys[same]:
                raise UserError(
                    f"The text of {entry.path} has changed since {self.store.path} took it, from "
                    f"{self._texts[same[0]][:60]!r} to {entry.text[:60]!r}. {_CURE}"
                )
        return entry.size < 0 or self._is_unchanged(entry, found[0][0])

    def _is_unchanged(self, entry: Entry, number: int) -> bool:
        if number < self._older_rows:
            return (entry.within or entry).modified <= self._older_time
        return bool(entry.stamp == self._stamps[number])


def lacking(
    entries: Iterable[Entry], stores: Sequence[Stored], account: Account
) -> Iterator[Entry]:
    """Yields the entries that no store has, and those whose files have been written since."""
    for entry in entries:
        answers = {one.is_unchanged(entry, account) for one in stores if not entry.is_archive}
        if True in answers:
            account.counts["copies"] += 1
        else:
            yield entry._replace(is_stored=True) if False in answers else entry


def changed(entry: Entry) -> UserError:
    return UserError(f"{entry.path} has changed since its audio was stored. {_CURE}")


def check_labels(notes: Iterable[Note], stores: Iterable[Store]) -> None:
    """Refuses labels that have become unreadable, since no later append could add them."""
    known = {note[:2] for store in stores for note in notes_of(store, "warnings")}
    for path, reason, kind in notes:
        if kind == "bad labels" and (printable(path), printable(reason)) not in known:
            raise UserError(f"{path}: {reason}. Mend or remove it, and append again.")


def in_stored_groups(
    recipe: Recipe, entries: Sequence[Entry], stores: Sequence[Stored]
) -> tuple[Recipe, list[Entry]]:
    """Gives each source that is already stored its group there, whatever it would be called now.

    A group that the recipe does not name keeps its weight.
    """
    kept: dict[tuple[str, str], str] = {}
    for entry, stored in itertools.product(entries, stores):
        if (entry.group, entry.source) not in kept and (name := stored.group_for(entry)):
            kept[entry.group, entry.source] = name
    renamed = [one._replace(group=kept.get((one.group, one.source), one.group)) for one in entries]
    weights = {name: weight for one in stores for name, weight in one.store.groups.items()}
    names = dict.fromkeys(entry.group for entry in renamed)
    groups = {name: recipe.groups.get(name) or Group([], weights[name]) for name in names}
    return replace(recipe, groups=groups), renamed


class Appending(StoreBuild):
    """A build whose jobs add to `base`, which stays a whole store all the while."""

    def __init__(
        self,
        base: Store,
        request: dict[str, Any],
        jobs: Sequence[Any],
        room: Mapping[str, int] | None,
    ) -> None:
        super().__init__(base.path, request, jobs, room)
        self._base, self._filled_groups = base, set(base.groups)

    def is_finished(self, overwrite: bool) -> bool:
        self._check_kind()
        self._compare(self._base.header["request"], "a store", _MAY_CHANGE)
        self._check_files(self._base.header, thorough=False)
        return not (self.jobs or self._has_news())

    def check(self) -> None:
        """Accepts jobs that give no recording, since the store has some."""
        check_labels(self.all_notes(), [self._base])

    def finish(self, strict: bool = False) -> None:
        if self._has_news() or next(self.kept_rows(), None):
            super().finish(strict)
            return
        copies = self._counts()["copies"] + len(self.duplicates)
        self._clean_up(self._base.header)
        say(
            f"{self.store} is up to date."
            + f" {copies:,} recordings are already stored." * bool(copies)
        )

    def _has_news(self) -> bool:
        """Tells whether a weight has changed, or there is a note that the store lacks.

        Files that gave no recording are tried at every append, and they alone change nothing.
        """
        wanted = self.request["groups"]
        if any(wanted.get(name, old) != old for name, old in self._base.groups.items()):
            return True
        known = {note[:2] for table in NOTES for note in notes_of(self._base, table)}
        losses = filter(Note.is_loss, self.all_notes())
        return any((printable(path), printable(reason)) not in known for path, reason, _ in losses)

    def _make_way(self) -> set[str]:
        return set(self._base.header["files"])

    def _first_header(self) -> dict[str, Any]:
        old = self._base.header
        earlier = [*old["earlier"], {key: old[key] for key in _OF_A_VERSION}]
        # An append only adds rows, so the latest index serves every version of today's rules. The
        # one before it stays for those who are just opening the store.
        spare = {one["index"] for one in old["earlier"] if one.get("rules") == RULES} - {INDEX}
        return old | {
            "format": FORMAT,
            "rules": RULES,
            "index": f"index-{len(earlier):05}.h5",
            "request": self.request,
            "earlier": earlier,
            "files": {name: file for name, file in old["files"].items() if name not in spare},
        }

    def _earlier_notes(self) -> list[Note]:
        """Returns the store's notes, but for those on files that have now been tried again."""
        retried = {printable(x.path) for job in self.jobs for x in job.entries if not x.is_stored}
        notes = (note for table in NOTES for note in notes_of(self._base, table))
        return [note for note in notes if retried.isdisjoint(with_parents(note.path))]

    def _add_earlier(self, index: IndexWriter, digest: xxhash.xxh3_128) -> np.ndarray:
        base = self._base
        digest.update(base.header["digest"].encode())
        for start in range(0, len(base), BATCH):
            index.add(
                {name: base.column(name, slice(start, start + BATCH)) for name in index.kinds}
            )
        if not (mel := base.header["mel"]):
            return np.zeros((2, 0))
        mean, deviation = np.array(mel["mean"]), np.array(mel["std"])
        return np.asarray(
            np.stack([mean, deviation**2 + mean**2]) * base.column("mel_length").sum()
        )

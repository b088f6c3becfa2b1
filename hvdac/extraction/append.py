"""Adds new or changed files to a finished store.

An append writes new shards and a new index beside the old ones, and then replaces the header in
one step. The header remembers its earlier versions, so the earlier contents can still be opened.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hvdac.corpus.entries import Entry, file_stamps
from hvdac.corpus.recipe import printable
from hvdac.extraction.build import BATCH, StoreBuild
from hvdac.store import upgrade
from hvdac.store.folder import FORMAT
from hvdac.store.index import NOTES, IndexWriter, notes_of
from hvdac.store.store import Store
from hvdac.store.writer import mel_sums_of
from hvdac.util.console import say
from hvdac.util.errors import UserError

_MAY_CHANGE = "sources", "groups", "limit", "columns", "time_unit"
_OF_A_VERSION = "format digest index groups spans columns mel not_audio filtered request".split()


class Stored:
    """Which files a store's recordings came from, and in what state those files were."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.keys, self.stamps = store.column("file_key"), store.column("file_stamp")

    def new_or_changed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries whose files the store lacks, or has in another state."""
        stored = dict(zip(self.keys.tolist(), self.stamps.tolist(), strict=True))
        stamps, known_stamps = file_stamps(entries), set(stored.values())
        old = upgrade.unchanged_old_files(self.store, stored, entries)
        new, added, moved = [], [], []
        for entry in entries:
            key = entry.key
            is_known = key in stored or key in old
            if not old.get(key, stamps[key] in known_stamps):
                new.append(entry)
                if not is_known:
                    added.append(entry)
            elif not is_known:
                moved.append(entry)
        if moved:
            say(
                f"{self.store.path} already has {len(moved):,} of these, such as {moved[0].id}, "
                "from another path: their names, sizes and times are the same. If they are other "
                "audio, give them a group of another name."
            )
        self._warn_of_twins(added)
        return new

    def _warn_of_twins(self, added: Sequence[Entry]) -> None:
        """Warns of new files whose ids the store has: a copy of a corpus would be in it twice."""
        names, wanted = list(self.store.groups), {(entry.group, entry.id) for entry in added}
        groups, ids = (self.store.column(name) if added else () for name in ("group", "id"))
        twins = [key for n, key in zip(groups, ids, strict=True) if (names[n], key) in wanted]
        if twins:
            say(
                f"Warning: {len(twins):,} new recordings, such as {twins[0]}, have the same group "
                f"and id as one that {self.store.path} has from another path. Both are kept."
            )

    def outdated(
        self, new: Sequence[Entry], here: Sequence[Entry], listed: Sequence[Entry]
    ) -> dict[int, Entry]:
        """Returns, by their keys in the store, the files whose recordings are to be replaced.

        Those are the changed ones, and those that are `listed` but no longer `here`, since they
        have moved to the other side of the validation split.
        """
        staying = _by_key([*here, *(entry for entry in listed if entry.problem)])
        moved = {key: entry for key, entry in _by_key(listed).items() if key not in staying}
        stored = set(self.keys.tolist())
        return {key: entry for key, entry in (moved | _by_key(new)).items() if key in stored}

    def are_from(self, keys: Iterable[int]) -> np.ndarray:
        """Tells for each recording whether it comes from one of these files."""
        return np.isin(self.keys, np.fromiter(keys, np.uint64))

    def has_only(self, entries: Sequence[Entry]) -> bool:
        """Tells whether every recording in the store comes from one of these entries' files."""
        return _by_key(entries).keys() >= set(self.keys.tolist())


def _by_key(entries: Sequence[Entry]) -> dict[int, Entry]:
    """Returns the entries by each key that a store may have for their files."""
    return {key: one for one in entries for key in (one.key, upgrade.old_key(one.group, one.path))}


def _with_parents(path: str) -> Iterator[str]:
    """Yields a path and its parents, among which is the archive that a member is in."""
    while path:
        yield path
        path = path.rpartition("/")[0]


class Appending(StoreBuild):
    """A build whose jobs add to `stored`, which stays a whole store all the while."""

    def __init__(
        self,
        stored: Stored,
        request: dict[str, Any],
        jobs: Sequence[Any],
        room: Mapping[str, int] | None,
        known_sources: set[str],
        outdated: Mapping[int, Entry],
    ) -> None:
        super().__init__(stored.store.path, request, jobs, room)
        self._stored, self._base, self._outdated = stored, stored.store, outdated
        self.known_sources, self._filled_groups = known_sources, set(stored.store.groups)

    def staying(self) -> np.ndarray:
        """Returns a mask of the stored recordings whose files have not changed."""
        return ~self._stored.are_from(self._outdated)

    def is_finished(self, overwrite: bool) -> bool:
        self._compare(self._base.header["request"], "a store", _MAY_CHANGE)
        self._check_files(self._base.header, thorough=False)
        return not (self.jobs or self._outdated or self._changes_weights())

    def check(self) -> None:
        """Refuses an append that would leave a group with nothing to draw from."""
        if not self._replaced.any():
            return
        names = list(self._base.groups)
        left = {names[number] for number in np.unique(self._base.group_numbers[~self._replaced])}
        left |= {row["group"] for _, rows in self.kept_rows() for row in rows}
        if emptied := [name for name in names if name not in left]:
            raise UserError(
                f"The changed sources leave the group {emptied[0]} of {self.store} with no "
                "recording. Extract the store again with --overwrite."
            )

    @functools.cached_property
    def _renewed(self) -> dict[int, dict[str, int]]:
        """The length of each recording that an outdated file now gives, by its key and its id."""
        found: dict[int, dict[str, int]] = {key: Counter() for key in self._outdated}
        for _, rows in self.kept_rows() if found else ():
            for row in rows:
                for key in self._outdated_keys(row):
                    found[key][printable(row["id"])] += row["length"]
        return found

    def _outdated_keys(self, row: dict[str, Any]) -> list[int]:
        """Returns the keys of the outdated file that a new row comes from, if it does."""
        keys = row["file_key"], upgrade.old_key(row["group"], row["path"])
        return [key for key in keys if key in self._outdated]

    @functools.cached_property
    def _replaced(self) -> np.ndarray:
        """A mask of the recordings to replace. Raises if a partial read would lose audio."""
        old: dict[int, Counter[str]] = defaultdict(Counter)
        if self._outdated:
            chosen = self._stored.are_from(self._outdated)
            columns = self._stored.keys, self._base.column("id"), self._base.lengths
            for key, name, length in zip(*(one[chosen].tolist() for one in columns), strict=True):
                old[key][name] += length
        faults, full_groups, replaced = self._faults(), self._full_groups(), []
        for key, entry in self._outdated.items():
            new, fault = self._renewed[key], faults.get(entry.path)
            lost = old[key].keys() - new.keys()
            if not new and (fault or not entry.claimed):
                say(f"Warning: {entry.path} cannot be read, so {self.store} keeps what it had.")
                continue
            if fault and (lost or sum(new.values()) < old[key].total()):
                cause, cure = f"it is damaged ({fault})", "Mend it or leave it out"
            elif lost and self.request["limit"]:
                cause, cure = "--limit cuts it short", "Raise or drop --limit"
            elif lost and entry.group in full_groups:
                cause, cure = "--max-hours leaves no room for it", "Leave it out"
            else:
                replaced.append(key)
                continue
            raise UserError(
                f"Reading {entry.path} again would lose audio that {self.store} has, since "
                f"{cause}. {cure}, or extract the store again with --overwrite."
            )
        return self._stored.are_from(replaced)

    def _faults(self) -> dict[str, str]:
        """Returns why each file that was not read whole was not, by its path."""
        faults: dict[str, str] = {}
        for job in self.jobs:
            for path, reason, kind in (*job.notes("warnings"), *job.notes("skipped")):
                if kind in ("truncated", "skipped"):
                    faults |= dict.fromkeys(_with_parents(path), reason)
        return faults

    def _full_groups(self) -> set[str]:
        """Returns the groups whose room is used up by their changed files, which come first."""
        if not (self._room and self._outdated):
            return set()
        used: Counter[str] = Counter()
        for row in (row for job in self.jobs for row in job.rows() if self._outdated_keys(row)):
            used[row["group"]] += row["length"]
        return {name for name, room in self._room.items() if used[name] >= room}

    def finish(self, strict: bool = False) -> None:
        # Files that gave no recording are tried at every append. They alone change nothing.
        known = {note for kind in NOTES for note in notes_of(self._base, kind)}
        skipped = (note for job in self.jobs for note in job.notes("skipped"))
        has_news = any(tuple(map(printable, note)) not in known for note in skipped)
        replaced = int(self._replaced.sum())
        if has_news or replaced or self._changes_weights() or next(self.kept_rows(), None):
            rows = (row for _, rows in self.kept_rows() for row in rows)
            renewed = sum(bool(self._outdated_keys(row)) for row in rows) if replaced else 0
            super().finish(strict)
            if replaced:
                say(f"{self.store}: {replaced:,} recordings were replaced by {renewed:,}.")
        else:
            self._clean_up(self._base.header)
            say(f"{self.store} is up to date.")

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
        base, stored, replaced = self._base, self._stored, self._replaced
        digest.update(base.header["digest"].encode() + np.flatnonzero(replaced).tobytes())

        files = {"file_key": stored.keys, "file_stamp": stored.stamps}
        for start in range(0, len(base), BATCH):
            span = slice(start, start + BATCH)
            batch = {name: base.column(name, span) for name in index.kinds if name not in files}
            batch |= {name: values[span] for name, values in files.items()}
            index.add({name: values[~replaced[span]] for name, values in batch.items()})
        retried = {printable(entry.path) for job in self.jobs for entry in job.entries}
        for kind in NOTES:
            notes = notes_of(base, kind)
            index.add_notes(kind, [n for n in notes if retried.isdisjoint(_with_parents(n[0]))])

        if not (mel := base.header["mel"]):
            return np.zeros((2, 0))
        mean, deviation = np.array(mel["mean"]), np.array(mel["std"])
        sums = np.stack([mean, deviation**2 + mean**2]) * base.column("mel_length").sum()
        for number in np.flatnonzero(replaced).tolist():
            sums -= mel_sums_of(base.mel(number))
        return np.asarray(sums)

"""Lists a recipe's files, segments and archives, and opens archives, without decoding any audio."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from hvdac.corpus import reading as manifests
from hvdac.corpus.columns import Columns
from hvdac.corpus.entries import AUDIO, MANIFESTS, Entry, is_archive, suffix_of, with_parents
from hvdac.corpus.labelling import archive_entry, entries_of, is_table
from hvdac.corpus.layouts.parquet import NoAudio
from hvdac.corpus.notes import Account
from hvdac.corpus.reading import Reader, Reading
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import selection_of
from hvdac.corpus.sources.archives import members
from hvdac.corpus.sources.files import File, Source
from hvdac.corpus.sources.folders import located
from hvdac.corpus.times import measured
from hvdac.util.errors import UserError
from hvdac.util.remote import is_url

_FEW = 32  # archives in a source; of more, most are opened by the workers that read them
_SAMPLED = 8  # of those, from which the split and the columns are judged
_DEEPEST = 2  # archives within each other


class Corpus:
    """A recipe's sources, which are relative to `root`. `report` is told how each was read.

    `account` gathers what is in no entry.
    """

    def __init__(
        self, recipe: Recipe, root: Path, report: Callable[[str], None] = lambda text: None
    ) -> None:
        self._recipe, self._report, self.account = recipe, report, Account()
        self._root, self._selection = root, selection_of(recipe)
        self.newest = 0  # the latest time at which any of its audio or labels was written
        self.roots = [os.path.abspath(root), os.getcwd()]

    def entries(self) -> list[Entry]:
        """Returns every entry, in an order that the sources alone fix. An archive is one entry."""
        listings, room = [], manifests.MAX_ROWS
        for name, group in self._recipe.groups.items():
            for address in group.sources:
                listings.append(found := self._listed(name, address))
                if (room := room - len(found)) < 0:
                    raise manifests.too_many(found[0].source)
        has_archives = any(entry.is_archive for found in listings for entry in found)
        return _in_turns(listings, None if has_archives else self._recipe.limit)

    def opened(
        self, entries: Sequence[Entry], scratch: Path, needed: Callable[[Entry], bool]
    ) -> list[Entry]:
        """Replaces archives with their recordings: all, if there are few, and else those `needed`.

        Their members can be read as long as the temporary files in `scratch` stay.
        """
        if not any(entry.is_archive for entry in entries):
            return list(entries)
        listings = []
        for (group, source), same in itertools.groupby(entries, lambda x: (x.group, x.source)):
            own, reading = list(same), self._reading(group, source)
            if any(entry.is_archive for entry in own):
                own = self._limited(self._some_opened(own, reading, scratch, needed))
                self._check_columns(reading, own)
            listings.append(own)
        return _in_turns(listings, self._recipe.limit)

    def _some_opened(
        self, entries: list[Entry], reading: Reading, scratch: Path, needed: Callable[[Entry], bool]
    ) -> Iterator[Entry]:
        sets = together(entries)
        is_demanding = self._recipe.valid_fraction or self._selection.columns()
        step = 1 if len(sets) < _FEW else -(-len(sets) // (_SAMPLED if is_demanding else 1))

        def opened(number: int) -> tuple[list[Entry], Account]:
            own, account = sets[number], Account()
            is_now = self._recipe.limit or number % step == 0 or own[1:] or any(map(needed, own))
            if own[0].is_archive and is_now:
                own = recordings_in(own, replace(reading, account=account), scratch)
            return own, account

        # Decompression releases the GIL. Under a limit, the later archives may not be needed.
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            are_packed = any(not x.path.endswith((".tar", ".zip", ".parquet")) for x in entries)
            spread = threads.map if are_packed and not self._recipe.limit else map
            for found, account in spread(opened, range(len(sets))):
                self.account.notes += account.notes
                self.account.counts += account.counts
                yield from found

    def _reading(self, group: str, source: str) -> Reading:
        columns = Columns(self._recipe.columns)
        return Reading(group, source, self._recipe, self.roots, self.account, self._report, columns)

    def _listed(self, group: str, address: str) -> list[Entry]:
        """Lists one source: a folder, a manifest, an archive or an audio file."""
        if not is_url(address):
            address = os.path.abspath(self._root / os.path.expanduser(address))
        source, file = located(address)
        # A Kaldi folder is known by its wav.scp, whichever of the two is given.
        named = file or source.find(f"{source.path}/wav.scp")
        reading = self._reading(group, named.path if named else source.path)
        reader = Reader(source, reading)
        found: Iterable[Entry]
        if not file:
            found = entries_of(reader)
        elif file.size < 0:
            raise UserError(
                f"{file.path} does not exist. Give a folder, an audio file, an archive or a "
                "manifest."
            )
        elif is_archive(file.name):
            found = [archive_entry(file, reader)]
        elif _is_manifest(file):
            found = reader.given(file)
        else:
            found = [reading.entry(file, source.path)]
        entries = self._limited(found)
        labels = [*map(source.find, reader.used), *(x for one in entries for x in one.labels)]
        times = [one.modified for one in entries] + [one.modified for one in labels if one]
        self.newest = max([self.newest, *times])
        if not entries and not self._recipe.where:
            reasons = (f" {x.path}: {x.reason}." for x in self.account.notes[-1:] if x.is_loss())
            raise UserError(
                f"{source.path} holds no audio files. Check the path.{''.join(reasons)}"
            )
        if not any(entry.is_archive for entry in entries):
            self._check_columns(reading, entries)
        return entries

    def _limited(self, found: Iterable[Entry]) -> list[Entry]:
        """Returns as many recordings as a limit could take, in the order that decodes each once."""
        entries, count, limit = [], 0, self._recipe.limit
        for entry in found:
            if not limit or entry.is_archive or self._passes(entry):
                entries.append(entry)
                if (count := count + (not entry.is_archive)) == limit:
                    break
        if any(entry.offset for entry in entries):
            files = {path: i for i, path in enumerate(dict.fromkeys(e.path for e in entries))}
            entries.sort(key=lambda entry: (files[entry.path], entry.offset or 0))
        return entries

    def _passes(self, entry: Entry) -> bool:
        """Applies --where, and measures the file if a condition needs its duration."""
        if not self._selection.passes(entry):
            return False
        if entry.duration or all(one.column != "duration" for one in self._selection.conditions):
            return True
        length = measured(entry.file, exact=True)
        return bool(length and self._selection.passes(entry, length[0] - (entry.offset or 0)))

    def _check_columns(self, reading: Reading, entries: Sequence[Entry]) -> None:
        """Says which columns are used, and refuses a flag that names one that is not there."""
        columns = reading.columns
        if used := columns.report():
            self._report(f"{reading.source}: {used}.")
        missing = self._selection.columns() - columns.used["other"].keys()
        if used:  # a folder of plain files has no columns to choose from
            missing |= {
                name for role, name in columns.chosen.items() if name and not columns.used[role]
            }
        if missing and not (entries and all(entry.problem for entry in entries)):
            raise UserError(
                f"{reading.source} has no column `{min(missing)}`. Its other columns are: "
                f"{', '.join(columns.used['other']) or 'none'}. Correct the name, or extract this "
                "source apart and add the rest with --append."
            )


def together(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Puts archives that share their manifests in one list, and any other entry in its own."""
    sets: dict[object, list[Entry]] = {}
    for number, entry in enumerate(entries):
        shared = entry.group, *(file.path for file in entry.labels)
        sets.setdefault(shared if entry.labels else number, []).append(entry)
    return list(sets.values())


def recordings_in(
    archives: Sequence[Entry], reading: Reading, scratch: Path, depth: int = 1
) -> list[Entry]:
    """Returns the entries of an archive, or of several that are `together`."""
    files, entries = list(archives[0].labels), list[Entry]()
    for archive in archives:
        if is_table(archive.path):
            entries += _rows_of(archive, reading, scratch)
            continue
        found, problem = members(archive.file, scratch)
        files += _as_unpacked(found, archive, reading.account)
        entries += [archive._replace(is_archive=False, problem=problem)] if problem else []
    if files:
        source = Source(archives[0].path, files, is_on_disk=False, scratch=scratch)
        entries = entries_of(Reader(source, reading)) + entries
    opened = []
    for own in together(entries):
        if own[0].is_archive and depth < _DEEPEST:
            opened += recordings_in(own, reading, scratch, depth + 1)
        else:
            deep = {"is_archive": False, "problem": "it lies within too many archives"}
            opened += [one._replace(**deep) if one.is_archive else one for one in own]  # type: ignore[arg-type]
    holders = {archive.path: archive for archive in archives}
    return [_as_member(entry, holders) for entry in opened]


def _rows_of(table: Entry, reading: Reading, scratch: Path) -> list[Entry]:
    """Returns the entries of a Parquet or Arrow file. In a folder, it may be some other table."""
    source = Source(os.path.dirname(table.path), [table.file], not table.place, scratch)
    try:
        return list(Reader(source, reading).given(table.file))
    except NoAudio:
        if table.path == table.source:
            raise
        reading.account.counts["not_audio"] += 1
        return []


def _as_unpacked(files: Sequence[File], archive: Entry, account: Account) -> list[File]:
    """Keeps the last member of each name, as unpacking does, unless that would lose a recording."""
    for path, count in Counter(file.path for file in files).items():
        if count > 1 and suffix_of(path) in AUDIO:
            raise UserError(
                f"{archive.path} has {count} members called {path[len(archive.path) + 1 :]}, so "
                "their labels cannot be told apart. Unpack it, which keeps the last, or pack it "
                "again with a name for each."
            )
        account.counts["repeated"] += count - 1
    return list({file.path: file for file in files}.values())


def _as_member(entry: Entry, archives: dict[str, Entry]) -> Entry:
    """Ties an entry to its archive, and has it split as it would be if that were unpacked."""
    if not (holder := next(filter(archives.__contains__, with_parents(entry.path)), None)):
        return entry
    archive = archives[holder]
    inner = entry.path[len(holder) + 1 :]
    name, top = f"{archive.name}/{inner}", archive.file.name.partition(".")[0]
    origin = entry.origin or (name if is_table(holder) else inner.removeprefix(f"{top}/"))
    return entry._replace(name=name, origin=origin, within=archive._replace(labels=()))


def _in_turns(listings: Sequence[list[Entry]], limit: int | None) -> list[Entry]:
    """Joins the sources' entries. Under a limit they take turns, so a trial has some of each."""
    if not limit:
        return list(itertools.chain.from_iterable(listings))
    turns = sorted((turn, i) for i, found in enumerate(listings) for turn in range(len(found)))
    taken = Counter(i for _, i in turns[:limit])
    return [entry for i, found in enumerate(listings) for entry in found[: taken[i]]]


def _is_manifest(file: File) -> bool:
    """Tells whether a file that is given as a source is text, by its extension or its start."""
    if suffix_of(file.name) in AUDIO | MANIFESTS:
        return suffix_of(file.name) in MANIFESTS
    head = next(file.chunks(), b"")[:4096]
    return b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b"))

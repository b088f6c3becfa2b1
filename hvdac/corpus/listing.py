"""Lists a recipe's files, segments and archives, without decoding any."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from hvdac.corpus.archives import Unreadable
from hvdac.corpus.columns import Columns, Listed
from hvdac.corpus.disk import size_and_time, spellings, total_size, walk
from hvdac.corpus.entries import AUDIO, CLUTTER, MANIFESTS, VIDEO, Entry, is_archive, suffix_of
from hvdac.corpus.layouts import lhotse
from hvdac.corpus.layouts.manifests import is_fairseq, read_manifest
from hvdac.corpus.members import Members, is_table
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import selection_of
from hvdac.corpus.times import with_checked_times
from hvdac.util.errors import TransientError, UserError

MAX_RECORDINGS = 10_000_000
_PEEKED = 32  # recordings of an archive, to see which columns it has
_MISSING_FIRST = 1000  # if a manifest's first files are all missing, a limit looks no further
_SHAR_CUTS = re.compile(r".*/cuts\.\d+\.jsonl(\.gz)?")
_CUTS = re.compile(r"(.*[._-])?cuts([._-].*)?\.jsonl(\.gz)?")


def list_corpus(
    recipe: Recipe, root: Path, report: Callable[[str], None] = lambda text: None
) -> list[Entry]:
    """Returns every entry, in an order that the sources alone fix. Sources are relative to `root`.

    `report` is told how each source was read.
    """
    listings = []
    room = MAX_RECORDINGS
    for name, group in recipe.groups.items():
        for source in group.sources:
            path = Path(os.path.abspath(root / os.path.expanduser(source)))
            reader = _Source(path, name, root, recipe, report)
            listings.append(reader.entries(recipe.limit, room + 1))
            room -= len(listings[-1])
            if room < 0:
                raise _too_many(path)
    if not recipe.limit:
        return list(itertools.chain.from_iterable(listings))
    # The sources take turns, so that a trial has some of each.
    turns = sorted((turn, i) for i, found in enumerate(listings) for turn in range(len(found)))
    taken = [i for _, i in turns[: recipe.limit]]
    entries = (entry for i, found in enumerate(listings) for entry in found[: taken.count(i)])
    kept: list[Entry] = []
    for entry, same in itertools.groupby(entries):
        count = len(list(same))
        kept += [entry._replace(take=count)] if entry.is_archive else [entry] * count
    return kept


class _Source:
    """Lists one source: a folder, a manifest, an archive or an audio file."""

    def __init__(
        self, path: Path, group: str, root: Path, recipe: Recipe, report: Callable[[str], None]
    ) -> None:
        self._path = path / "wav.scp" if (path / "wav.scp").is_file() else path  # a Kaldi folder
        self._source, self._group, self._is_folder = str(self._path), group, self._path.is_dir()
        self._columns, self._selection = Columns(recipe.columns), selection_of(recipe)
        self._report, self._other_roots = report, [os.path.abspath(root), os.getcwd()]
        self._time_unit = recipe.time_unit
        self._seen_columns: dict[str, None] = {}

    def entries(self, limit: int | None, most: int) -> list[Entry]:
        path = self._path
        if self._is_folder:
            found = self._from_folder()
        elif not path.is_file():
            raise UserError(
                f"{path} does not exist. Give a folder, an audio file, an archive or a manifest."
            )
        elif is_archive(path.name):
            found = iter([self._archive(self._source, path.name)])
        elif _is_manifest(path):
            found = self._from_manifest(path, limit)
        else:
            found = iter([self._file(self._source, path.name)._replace(claimed=True)])
        found = self._noting_columns(found)
        entries = list(itertools.islice(self._limited(found) if limit else found, limit or most))
        self._check_columns(next((entry for entry in entries if entry.is_archive), None))
        entries = with_checked_times(entries, self._columns, self._time_unit, self._report)
        if any(entry.offset for entry in entries):  # put them in the order that decodes once
            files = {path: i for i, path in enumerate(dict.fromkeys(e.path for e in entries))}
            entries.sort(key=lambda entry: (files[entry.path], entry.offset or 0))
        return entries

    def _limited(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yields what counts towards a limit: an archive comes once for each of its recordings."""
        for entry in entries:
            inside = self._members(entry) if entry.is_archive else [entry]
            yield from (entry for one in inside if self._selection.passes(one))

    def _members(self, archive: Entry) -> Iterator[Entry]:
        try:
            with closing(iter(Members(archive, self._columns))) as members:
                yield from self._noting_columns(member.entry for member in members)
        except Unreadable:  # the extraction will report it
            yield archive

    def _noting_columns(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        missing = self._selection.columns()
        for entry in entries:
            if missing and not entry.is_archive:
                self._seen_columns |= dict.fromkeys(json.loads(entry.metadata))
                missing -= self._seen_columns.keys()
            yield entry

    def _check_columns(self, archive: Entry | None) -> None:
        """Says which columns are used, and refuses a flag that names one that is not there."""
        if archive:
            is_demanding = self._selection.columns() or self._columns.chosen
            for _ in itertools.islice(self._members(archive), _PEEKED if is_demanding else 1):
                pass
        if used := self._columns.report():
            self._report(f"{self._path}: {used}.")
        others = self._columns.used["other"] | self._seen_columns
        missing = self._selection.columns() - others.keys()
        if used:  # a folder of plain files has no columns to choose from
            chosen = self._columns.chosen.items()
            missing |= {name for role, name in chosen if name and not self._columns.used[role]}
        if missing:
            cure = "Correct the name, or extract this source apart and add the rest with --append."
            if archive:
                cure += (
                    " If the labels come after the audio, as in LibriSpeech's tars, unpack the "
                    "archive and give its folder."
                )
            raise UserError(
                f"{self._path} has no column `{min(missing)}`. Its other columns are: "
                f"{', '.join(others) or 'none'}. {cure}"
            )

    def _file(self, path: str, name: str) -> Entry:
        facts = self._group, self._source, *size_and_time(path)
        return Entry(name, path, name, *facts, claimed=suffix_of(name) in AUDIO)

    def _archive(self, path: str, name: str) -> Entry:
        entry = self._file(path, name)._replace(claimed=True, is_archive=True)
        facts: dict[str, object] = {}  # what else decides its labels, so that a change is noticed
        if cuts := lhotse.shar_cuts(path):
            facts["cuts"] = size_and_time(cuts)
        if self._columns.chosen:
            facts["columns"] = sorted(self._columns.chosen.items())
        return entry._replace(metadata=json.dumps(facts))

    def _skipped(self, path: str, problem: str) -> Entry:
        return self._file(path, self._name(path))._replace(claimed=True, problem=problem)

    def _from_manifest(self, manifest: Path, limit: int | None) -> Iterator[Entry]:
        rows = read_manifest(manifest, self._columns)
        held = []  # until one file is known to exist
        for row in itertools.islice(rows, max(limit, _MISSING_FIRST) if limit else None):
            held.append(self._from_row(row, manifest))
            if held[-1].size >= 0:
                break
            if len(held) == 1:
                first_line = row.line
        else:
            if not held:
                raise UserError(f"{manifest} lists no recordings. Add some, or leave it out.")
            raise UserError(
                f"{manifest}, line {first_line}: {held[0].path} does not exist, nor does any other "
                "file listed. Paths are relative to the manifest, to --root or to the working "
                "directory, and a table needs a `path` column, or --column path=NAME."
            )
        yield from held
        yield from (self._from_row(row, manifest) for row in rows)

    def _from_row(self, row: Listed, manifest: Path) -> Entry:
        folder = str(manifest.parent)
        for root, path in spellings(row.path, folder, self._other_roots):  # noqa: B007
            size, modified = size_and_time(path)
            if size >= 0:
                break
        else:
            root, path = folder, os.path.join(folder, row.path) if row.path else str(manifest)
        is_inside = root == folder or path.startswith(os.path.join(self._source, ""))
        base = self._source if self._is_folder and is_inside else root
        name = os.path.normpath(path.removeprefix(os.path.join(base, "")))
        return Entry(
            id=row.id or (name if row.offset is None else f"{name}@{row.offset:.3f}"),
            path=path,
            name=name,
            group=self._group,
            source=self._source,
            size=size,
            modified=modified,
            text=row.text,
            offset=row.offset,
            duration=row.duration,
            metadata=json.dumps(row.metadata, ensure_ascii=False) if row.metadata else "{}",
            channel=row.channel,
            is_nemo=row.is_nemo,
            problem=None if row.path else f"line {row.line} has no path",
        )

    def _from_folder(self) -> Iterator[Entry]:
        """Yields the folder's audio files, labelled by the manifests that are found among them.

        A folder without audio files gives what its archives hold, or else what its manifests list.
        """
        files, archives, manifests = [], [], []
        for path in walk(self._path):
            name = os.path.basename(path)
            if is_archive(name):
                is_shar = lhotse.shar_cuts(path)
                if not is_shar or name.startswith("recording."):
                    archives.append(path)
            elif suffix_of(name) not in CLUTTER:
                files.append(path)
            elif _is_known_manifest(path):
                manifests.append(path)
        has_audio = any(suffix in AUDIO or suffix in VIDEO for suffix in map(suffix_of, files))
        skipped: list[Entry] = []
        if archives and not has_audio:
            yield from (self._archive(path, self._name(path)) for path in archives)
            paired = set(map(lhotse.shar_cuts, archives))
            lone = (path for path in manifests if _SHAR_CUTS.fullmatch(path) and path not in paired)
            skipped += [self._skipped(path, "its recording tar is missing") for path in lone]
            files, manifests = [path for path in files if suffix_of(path)], []
        elif archives:
            self._report(
                f"{self._path} has audio files, so its {len(archives):,} archives are not read. "
                f"To read one, such as {self._name(archives[0])}, give it as a source."
            )
            # Smaller ones may be what the files were unpacked from, and then nothing is lost.
            if total_size(archives) > 2 * total_size(files):
                problem = "an archive beside audio files is read only if it is given as a source"
                skipped += [self._skipped(path, problem) for path in archives]
        listed = self._found_in(manifests, skipped)
        if not (files or archives or listed):
            raise UserError(f"{self._path} holds no audio files. Check the path.")
        unlisted = 0
        for path in files:
            rows = listed.pop(os.path.realpath(path), None) if listed else None
            unlisted += rows is None and suffix_of(path) in AUDIO
            name = self._name(path)
            if rows:
                yield from (row._replace(path=path, name=name) for row in rows)
            else:
                yield self._file(path, name)
        if not has_audio:
            yield from itertools.chain.from_iterable(listed.values())
        elif manifests and (unlisted or listed):
            self._report(
                f"{self._path}: {unlisted:,} audio files are in none of its manifests, and are "
                f"taken whole. {len(listed):,} files that they list lie outside it, and are not."
            )
        yield from skipped

    def _name(self, path: str) -> str:
        return path[len(self._source) :].lstrip("/")

    def _rows_of_found(self, manifest: Path, room: int) -> list[Entry]:
        """Returns a manifest's entries up to its first bad row, and then one for that row."""
        entries: list[Entry] = []
        try:
            for row in itertools.islice(read_manifest(manifest, self._columns), room + 1):
                entries.append(self._from_row(row, manifest))
        except TransientError:
            raise
        except UserError as error:
            if all(entry.size < 0 for entry in entries):
                # Nobody named it, and it may be some other table, so it must not stand in the way.
                self._report(f"Warning: {manifest} is not used. {error}")
                return []
            problem = f"only its first {len(entries):,} rows are used: {error}".removesuffix(".")
            entries.append(self._skipped(str(manifest), problem))
        if len(entries) > room:
            raise _too_many(manifest)
        return entries

    def _found_in(self, manifests: list[str], skipped: list[Entry]) -> dict[str, list[Entry]]:
        """Returns the manifests' entries by their file's real path, and adds to `skipped`."""
        listed: defaultdict[str, dict[object, Entry]] = defaultdict(dict)
        read = missing = 0
        for manifest in map(Path, manifests):
            entries = self._rows_of_found(manifest, MAX_RECORDINGS - read)
            read += len(entries)
            is_of_this_audio = any(entry.size >= 0 for entry in entries)
            for entry in entries:
                if entry.problem:
                    skipped.append(entry)
                elif entry.size < 0:
                    missing += 1
                    if is_of_this_audio:
                        skipped.append(entry._replace(problem="there is no such file"))
                else:  # several manifests may list the same segment
                    segment = (
                        entry.offset,
                        entry.offset is not None and entry.duration,
                        entry.channel,
                    )
                    listed[os.path.realpath(entry.path)].setdefault(segment, entry)
        if read:
            others = f" and {len(manifests) - 1:,} more" if manifests[1:] else ""
            lacking = f" {missing:,} listed files do not exist." if missing else ""
            self._report(f"{self._path}: found {self._name(manifests[0])}{others}.{lacking}")
        return {path: list(entries.values()) for path, entries in listed.items()}


def _too_many(path: Path) -> UserError:
    return UserError(
        f"With {path}, the corpus passes the limit of {MAX_RECORDINGS:,} listed files and "
        "segments. Extract it as several stores, and give each to --train."
    )


def _is_manifest(file: Path) -> bool:
    """Tells whether a file that is given as a source is text, by its extension or its start."""
    if file.suffix.lower() in AUDIO | MANIFESTS:
        return file.suffix.lower() in MANIFESTS
    with file.open("rb") as handle:
        head = handle.read(4096)
    return b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b"))


def _is_known_manifest(path: str) -> bool:
    """Tells whether a file in a folder is Hugging Face's, LJSpeech's, Lhotse's, and so on."""
    name = os.path.basename(path)
    if is_table(name) or _CUTS.fullmatch(name):
        return True
    return name.endswith(".tsv") and is_fairseq(Path(path))

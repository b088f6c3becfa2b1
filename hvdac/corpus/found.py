"""Reads the manifests that lie among a source's files.

Nobody named them, and any may be some other table, so a fault in one is a note and not an error.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hvdac.corpus import reading
from hvdac.corpus.columns import Ambiguous, Row
from hvdac.corpus.entries import AUDIO, MANIFESTS, Entry, is_archive, suffix_of
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.corpus.layouts.table import LAYOUTS, Layout, layout_of
from hvdac.corpus.notes import Account
from hvdac.corpus.reading import Reader
from hvdac.corpus.sources.files import File, Unreadable
from hvdac.corpus.unused import NO_LABELS, looks_like_labels
from hvdac.util.errors import TransientError, UserError

_WHOLE_FILE = 1e9  # seconds, for a row with no duration


class _Found(NamedTuple):
    layout: Layout
    file: File
    entries: list[Entry]
    has_moved: bool  # its paths are wrong, so its files were found by their names

    def precedence(self) -> tuple[int, ...]:
        cuts = sum(entry.offset is not None for entry in self.entries)
        return self.has_moved, LAYOUTS.index(self.layout), not _is_known(self.file), -cuts


def listed_in(files: Iterable[File], reader: Reader) -> dict[str, list[Entry]]:
    """Returns the entries of the manifests among `files`, by the path of their audio."""
    unread = (file for file in files if _may_be_a_manifest(file) and file.path not in reader.used)
    found = [one for file in unread if (one := _read(file, reader))]
    if found:
        name = reader.reading.entry(found[0].file).name
        others = f" and {len(found) - 1:,} more" if found[1:] else ""
        reader.reading.report(
            f"{reader.source.path}: found {name} ({found[0].layout.name}){others}."
        )
    found.sort(key=_Found.precedence)
    # Only one layout cuts a file. Lhotse's cuts and its supervisions would each give all of it.
    cut_by = {
        x.path: one.layout for one in found[::-1] for x in one.entries if x.offset is not None
    }
    segments: defaultdict[str, dict[object, Entry]] = defaultdict(dict)
    for layout, file, entries, _ in found:
        new = defaultdict(list)
        for entry in (one for one in entries if _key(one) not in segments[one.path]):
            new[entry.path].append(entry)
        recut = {path for path, own in new.items() if _cut_alike(own, [*segments[path].values()])}
        for entry in entries:
            own, key = segments[entry.path], _key(entry)
            if entry.size < 0:
                problem = entry.problem or "there is no such file"
                own[key, problem] = entry._replace(problem=problem)
            elif key in own or cut_by.get(entry.path, layout) is not layout:
                reader.account.counts["repeated"] += 1
                if key in own:
                    own[key] = reader.merged(own[key], entry.text, json.loads(entry.metadata), file)
            elif entry.path in recut:
                reason = "it cuts audio that another manifest has cut; to use it, give it alone"
                reader.account.note(file.path, reason, "unused labels")
                reader.account.counts["repeated"] += 1
            else:
                own[key] = entry
    return {path: list(own.values()) for path, own in segments.items()}


def _key(entry: Entry) -> object:
    return entry.offset, entry.offset is not None and entry.duration, entry.channel


def _cut_alike(ours: Sequence[Entry], theirs: Sequence[Entry]) -> bool:
    """Tells whether two manifests' parts of a file are mostly the same audio."""
    if not theirs or ours[0].is_clip:
        return False
    channels = [
        {(x.channel, str(json.loads(x.metadata).get("channel"))) for x in own}
        for own in (ours, theirs)
    ]
    if channels[0].isdisjoint(channels[1]) and (None, "None") not in channels[0] | channels[1]:
        return False
    own, other, both = map(_seconds_covered, (ours, theirs, [*ours, *theirs]))
    return own + other - both >= min(own, other) / 2


def _seconds_covered(entries: Sequence[Entry]) -> float:
    total = reached = 0.0
    for start, seconds in sorted((x.offset or 0, x.duration or _WHOLE_FILE) for x in entries):
        total += max(start + seconds - max(start, reached), 0)
        reached = max(reached, start + seconds)
    return total


def has_rows(file: File, reader: Reader) -> bool:
    """Tells whether a file is a manifest, wherever its audio may be, and holds none itself."""
    manifest = replace(reader.manifest(file), account=Account(), used=set())
    with suppress(UserError, Unreadable):
        layout = _may_be_a_manifest(file) and _layout(manifest)
        row = next(layout.read(manifest), None) if layout else None
        return bool(row and not (row.part and is_archive(file.name)))
    return False


def _read(file: File, reader: Reader) -> _Found | None:
    """Reads a file up to any bad row. Returns None if it labels none of the source's audio."""
    manifest, layout, rows, problem = reader.manifest(file), None, list[Row](), None
    try:
        layout = _layout(manifest)
        for row in itertools.islice(layout.read(manifest), reading.MAX_ROWS + 1) if layout else ():
            if row.part and is_archive(file.name):  # it holds audio, so it is no mere table
                return None
            rows.append(row)
    except TransientError:
        raise
    except (UserError, Unreadable) as error:
        problem = str(error).removeprefix(file.path).lstrip(",: ")
    located = list(reader.located(manifest, rows))
    if not (layout and any(found for _, found in located)):
        if problem and looks_like_labels(file):
            reader.account.note(file.path, f"it is not used: {problem}", "bad labels")
        return None
    if layout.may_list_events and not _is_known(file) and any(row.offset for row in rows):
        reason = "its times may be those of events, so it cuts the audio only if it is the source"
        reader.account.note(file.path, reason, "unused labels")
        return None
    if problem:
        reason = f"only its first {len(rows):,} rows are used: {problem}"
        reader.account.note(file.path, reason, "bad labels")
    has_moved = reader.has_moved(manifest, next(row for row, found in located if found))
    try:
        return _Found(layout, file, list(reader.entries(manifest, located)), has_moved)
    except (Ambiguous, Unreadable) as error:
        if _is_known(file) and isinstance(error, Ambiguous):
            raise
        reader.account.note(file.path, str(error).removeprefix(f"{file.path}: "), "bad labels")
        return None


def _layout(manifest: Manifest) -> Layout | None:
    """Returns the manifest's layout. Any text passes for a list, so that has to name audio."""
    layout = layout_of(manifest)
    names = (line.strip("\"'") for _, line in (manifest.top if layout is LAYOUTS[-1] else ()))
    return layout if layout is not LAYOUTS[-1] or AUDIO & set(map(suffix_of, names)) else None


def _may_be_a_manifest(file: File) -> bool:
    name = file.name.lower().removesuffix(".gz")
    if suffix_of(name) == ".scp":  # Kaldi's others list features
        return name == "wav.scp"
    if NO_LABELS.fullmatch(name):
        return False
    return file.size > 0 and suffix_of(name) in MANIFESTS | {".parquet"}


def _is_known(file: File) -> bool:
    """Tells whether a manifest's name says that it is meant for the audio around it."""
    return file.name.lower().startswith("metadata.")

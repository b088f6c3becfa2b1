"""Plans the stores that a recipe asks for: splits the corpus, and cuts it into shards."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from hvdac.corpus.archives import Part, Unreadable
from hvdac.corpus.columns import Columns
from hvdac.corpus.entries import Entry, file_stamps
from hvdac.corpus.members import Members, parts_of
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import Selection, selection_of, split_point
from hvdac.extraction.append import Appending, StoredFiles
from hvdac.extraction.build import StoreBuild, first_free_shard
from hvdac.extraction.shard import AudioJob
from hvdac.store.folder import HEADER, read_header
from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint

_SHARDS = 32  # at least, so that a small corpus spreads over cores too
_MAX_ENTRIES = 20_000  # in a shard
# A request has these only if they are given, so that a new one makes no store out of date.
_OPTIONAL = "columns", "time_unit", "where", "max_hours", "split_by"


def folders_of(recipe: Recipe, out: Path) -> list[Path]:
    """Returns the folders of the recipe's stores. The validation store, if any, comes first."""
    if not recipe.valid_fraction:
        return [out]
    return [Path(f"{os.path.normpath(out) if out.name else out.resolve()}-valid"), out]


def split(
    recipe: Recipe, out: Path, entries: Sequence[Entry], append: bool = False
) -> dict[Path, tuple[Selection, list[Entry]]]:
    """Returns each store's selection and entries. An archive is in both: it is split later."""
    selection = selection_of(recipe)
    if not recipe.valid_fraction:
        return {out: (selection, list(entries))}
    if append and (out / HEADER).exists():
        earlier = read_header(out)["request"]
        threshold = earlier.get("threshold", earlier["valid_fraction"]) or recipe.valid_fraction
    else:
        threshold = _threshold(recipe, selection, entries)
    sides = [selection._replace(threshold=threshold, is_valid=side) for side in (True, False)]
    return {
        folder: (side, [one for one in entries if one.is_archive or side.is_on_this_side(one)])
        for folder, side in zip(folders_of(recipe, out), sides, strict=True)
    }


def _threshold(recipe: Recipe, selection: Selection, entries: Sequence[Entry]) -> float:
    """Returns the validation fraction, moved if need be so that each side has a value."""
    fraction, name = recipe.valid_fraction, selection.split_by
    lowest, highest, count = 1.0, 0.0, 0
    for entry in _recordings(recipe, selection, entries):
        if selection.passes(entry) and not entry.problem and (entry.claimed or not name):
            point = split_point(entry, name)
            lowest, highest, count = min(lowest, point), max(highest, point), count + 1
            if lowest < fraction <= highest:  # so archives are read only until both sides are seen
                return fraction
    if not count:
        return fraction
    holds_all = highest < fraction
    if not name:
        raise UserError(
            f"A validation fraction of {fraction} holds out {count if holds_all else 0} of the "
            f"{count} recordings. {'Lower' if holds_all else 'Raise'} it, or extract a validation "
            "store of its own."
        )
    if lowest == highest:
        raise UserError(f"All recordings have the same {name}. Give --split-by another column.")
    return highest if holds_all else math.nextafter(lowest, 1)


def _recordings(recipe: Recipe, selection: Selection, entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yields the entries, with each archive replaced by its members."""
    for entry in entries:
        if not entry.is_archive:
            yield entry
            continue
        # The extraction will report any damage.
        with (
            suppress(Unreadable),
            closing(iter(Members(entry, Columns(recipe.columns)))) as members,
        ):
            passing = (one.entry for one in members if selection.passes(one.entry))
            yield from itertools.islice(passing, entry.take)


def plan_store(
    store: Path, recipe: Recipe, selection: Selection, entries: Sequence[Entry]
) -> StoreBuild:
    request, room = _request(recipe, selection, entries), _room(recipe, selection)
    return StoreBuild(store, request, _jobs(store, recipe, selection, entries, room, 0), room)


def plan_append(
    stored: StoredFiles, recipe: Recipe, selection: Selection, entries: Sequence[Entry]
) -> StoreBuild:
    """Plans to add the entries that `stored` lacks."""
    base, room = stored.store, _room(recipe, selection)
    request = _request(recipe, selection, entries)
    if not stored.has_only(entries):  # then a plain extraction of these would give another store
        request["sources"] += " and earlier ones"
    new = stored.lacking(entries)
    for number, name in enumerate(base.groups):
        if room and name in room:
            room[name] -= int(base.lengths[base.group_numbers == number].sum())
    jobs = _jobs(base.path, recipe, selection, new, room, first_free_shard(base.header))
    known_sources = {entry.source for entry in set(entries).difference(new)}
    return Appending(stored, request, jobs, room, known_sources)


def _request(recipe: Recipe, selection: Selection, entries: Sequence[Entry]) -> dict[str, Any]:
    """Returns what tells one store from another."""
    settings = "sample_rate", "channels", "mel", "valid_fraction", "limit"
    request = {name: getattr(recipe, name) for name in settings}
    request |= {name: value for name in _OPTIONAL if (value := getattr(recipe, name))}
    if selection.threshold != recipe.valid_fraction:
        request["threshold"] = selection.threshold
    starts = range(0, len(entries), _MAX_ENTRIES)
    return request | {
        "codes": None,
        "groups": {name: group.weight for name, group in recipe.groups.items()},
        "sources": fingerprint([fingerprint(entries[at : at + _MAX_ENTRIES]) for at in starts]),
    }


def _room(recipe: Recipe, selection: Selection) -> dict[str, int] | None:
    """Returns the samples that each group may get. The validation store's are in proportion."""
    if not recipe.max_hours:
        return None
    share = recipe.valid_fraction / (1 - recipe.valid_fraction) if selection.is_valid else 1
    samples = round(share * recipe.max_hours * 3600 * recipe.sample_rate)
    return dict.fromkeys(recipe.groups, max(samples, 1))


def _jobs(
    store: Path,
    recipe: Recipe,
    selection: Selection,
    entries: Sequence[Entry],
    room: dict[str, int] | None,
    first_number: int,
) -> list[AudioJob]:
    jobs, stamps, firsts = [], file_stamps(entries), dict[str, int]()
    for number, (own, part) in enumerate(_cut(entries, bool(room)), first_number):
        own_stamps = {key: stamps[key] for key in (entry.key for entry in own)}
        group = own[0].group
        limits = (room[group], firsts.setdefault(group, number)) if room else (math.inf, 0)
        jobs.append(AudioJob(store, number, recipe, selection, own, own_stamps, part, *limits))
    return jobs


def _cut(entries: Sequence[Entry], by_group: bool) -> Iterator[tuple[list[Entry], Part | None]]:
    """Yields each shard's entries, or its part of an archive.

    It goes by the sources' sizes alone, so that the store is the same whoever builds it.
    """
    sharing = Counter(entry.path for entry in entries)
    sizes = [max(entry.size, 0) / sharing[entry.path] for entry in entries]
    # Each shard gets 1 to 512 MiB of source.
    target = 2 ** min(max(math.ceil(math.log2(sum(sizes) / _SHARDS + 1)), 20), 29)
    # Finding an archive's parts takes a look through it, which many archives do not repay.
    are_few = sum(entry.is_archive for entry in entries) < _SHARDS
    shard: list[Entry] = []
    held = 0.0
    for entry, size in zip(entries, sizes, strict=True):
        is_large = entry.is_archive and size > 2 * target and not entry.take
        parts = parts_of(entry, target) if is_large and are_few else []
        is_full = held >= target or len(shard) == _MAX_ENTRIES
        if shard and (is_full or is_large or (by_group and entry.group != shard[0].group)):
            yield shard, None
            shard, held = [], 0
        yield from (([entry], part) for part in parts)
        if not parts:
            shard.append(entry)
            held += size
    if shard:
        yield shard, None


def check_sources(builds: Sequence[StoreBuild]) -> None:
    """Refuses a source that has no usable audio for any of the stores, before any is finished."""
    usable: dict[str, bool] = {}
    reasons: dict[str, str] = {}
    for job in (job for build in builds for job in build.jobs):
        summary = job.summary()
        for source, is_usable in summary["sources"].items():
            usable[source] = usable.get(source, False) or is_usable
        sources = {entry.path: entry.source for entry in job.entries}
        for path, reason, _ in job.notes("skipped"):
            source = sources.get(path, job.entries[0].source)  # or it is an archive's member
            reasons.setdefault(source, f"{path}: {reason}")
    flag = "" if any(isinstance(build, Appending) for build in builds) else " with --overwrite"
    for source, is_usable in usable.items():
        if not is_usable and not any(source in build.known_sources for build in builds):
            raise UserError(
                f"{source} has no usable audio ({reasons.get(source, 'none of it is audio')}). "
                f"Mend it or leave it out, and run the command again{flag}."
            )

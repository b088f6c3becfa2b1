"""Plans the stores that a recipe asks for: splits the corpus, and cuts it into shards."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdac.corpus.columns import Columns
from hvdac.corpus.entries import Entry
from hvdac.corpus.listing import Corpus, together
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import Selection, selection_of
from hvdac.corpus.split import Split, choose_split, recorded_split
from hvdac.extraction.append import Appending, Stored, check_labels, in_stored_groups, lacking
from hvdac.extraction.build import StoreBuild, check_strict, first_free_shard
from hvdac.extraction.shard import AudioJob
from hvdac.extraction.sides import check_no_side_alone
from hvdac.store import upgrade
from hvdac.store.folder import HEADER, RULES, check_destination, header_if_whole
from hvdac.store.store import Store
from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint, writing
from hvdac.util.locks import locked

_SCRATCH = ".hvdac-unpacked"  # in the training store's folder, during an extraction
_SHARDS = 32  # at least, so that a small corpus spreads over cores too
_MAX_ENTRIES = 20_000  # in a shard
# A request has these only if they are given, so that a new one makes no store out of date.
_OPTIONAL = "columns", "time_unit", "where", "max_hours", "split_by"


def plan_stores(
    recipe: Recipe,
    root: Path,
    out: Path,
    held: ExitStack,
    *,
    append: bool = False,
    overwrite: bool = False,
    strict: bool = False,
    report: Callable[[str], None] = lambda text: None,
) -> list[StoreBuild]:
    """Lists the corpus, and plans any validation store and then the training store.

    Their folders stay locked, and the temporary files stay, until `held` is closed.
    """
    valid = Path(f"{os.path.normpath(out) if out.name else out.resolve()}-valid")
    folders = [valid, out] if recipe.valid_fraction else [out]
    for folder in folders:
        check_destination(folder)
    check_no_side_alone(recipe, out)
    corpus = Corpus(recipe, root, report)
    listed, stored = corpus.entries(), dict[Path, Stored]()
    for folder in folders:
        held.enter_context(locked(folder))
        if append and (folder / HEADER).exists():
            (base := held.enter_context(Store(folder))).require_audio()
            stored[folder] = Stored(base)
    held.callback(_remove, out / _SCRATCH)
    split = _split_of(list(stored)[-1] if stored else out, recipe)
    if stored:
        recipe, listed = in_stored_groups(recipe, listed, list(stored.values()))
    elif header_if_whole(out):  # so that no archive is opened only to find that nothing is to do
        builds = [_build(x, recipe, side, listed) for x, side in _sides(recipe, folders, split)]
        _match_earlier_release(builds, listed, corpus.newest, report)
        if all(build.is_finished(overwrite) for build in reversed(builds)):
            return builds
        split = split if builds[-1].request == (header_if_whole(out) or {}).get("request") else None

    entries = listed
    if out in stored:  # it is finished last, so what it has, the validation store has seen too
        sets = (
            x for x in together(listed) if not all(_is_done(one, stored[out], recipe) for one in x)
        )
        entries = [entry for own in sets for entry in own]
    entries = corpus.opened(
        entries, out / _SCRATCH, lambda one: any(x.has_some_of(one) for x in stored.values())
    )
    if recipe.valid_fraction and not split:
        split = _new_split(recipe, entries)
    check_labels(corpus.account.notes if stored else (), (one.store for one in stored.values()))
    new = list(lacking(entries, list(stored.values()), corpus.account)) if stored else entries
    check_strict(corpus.account.notes if strict else ())

    builds = []
    known = {x.source for x in listed for one in stored.values() if one.has_some_of(x)}
    for folder, side in _sides(recipe, folders, split):
        builds.append(_build(folder, recipe, side, listed, stored.get(folder)))
        first = first_free_shard(stored[folder].store.header) if folder in stored else 0
        like = AudioJob(folder, first, recipe, side, [], corpus.roots, list(stored))
        builds[-1].jobs = _jobs(like, _on_side(side, new), builds[-1].room)
        builds[-1].known_sources = known
    builds[-1].account = corpus.account
    return builds


def _match_earlier_release(
    builds: Sequence[StoreBuild],
    listed: Sequence[Entry],
    newest: int,
    report: Callable[[str], None],
) -> None:
    """Gives the builds the requests of an earlier release's stores, if those have these sources."""
    headers = [header_if_whole(build.store) or {"rules": RULES} for build in builds]
    if any(header["rules"] == RULES for header in headers):
        return
    requests = [header.get("request", {}) for header in headers]
    if any(
        old | {"sources": new.request["sources"]} != new.request
        for old, new in zip(requests, builds, strict=True)
    ):
        return
    if requests != [build.request for build in builds]:
        with ExitStack() as opened:
            stores = [opened.enter_context(Store(build.store)) for build in builds]
            if not upgrade.has_same_sources(stores, listed, newest):
                return
    for build, request in zip(builds, requests, strict=True):
        build.request = request
    report(
        f"{builds[-1].store} is from an earlier release, which found fewer labels and split in "
        "another way. To have its sources read anew, choose another --out, or remove it first."
    )


def _remove(scratch: Path) -> None:
    with suppress(UserError), writing(scratch) as folder:
        shutil.rmtree(folder, ignore_errors=True)


def _is_done(entry: Entry, stored: Stored, recipe: Recipe) -> bool:
    return entry.is_archive and stored.has_all_of(entry, recipe)


def _split_of(folder: Path, recipe: Recipe) -> Split | None:
    """Returns the split of the store in `folder`, if it has the one that the recipe asks for."""
    request = (header_if_whole(folder) or {}).get("request", {})
    asked = {key: getattr(recipe, key) for key in ("valid_fraction", "split_by")}
    if recipe.valid_fraction and all(request.get(key) == value for key, value in asked.items()):
        return recorded_split(request, selection_of(recipe).split_by)
    return None


def _new_split(recipe: Recipe, entries: Sequence[Entry]) -> Split:
    selection = selection_of(recipe)
    loose = [one for one in entries if not one.is_archive]
    usable = (one for one in loose if not one.problem and (one.claimed or not selection.split_by))
    passing = list(filter(selection.passes, usable))
    return choose_split(
        recipe.valid_fraction, selection.split_by, passing, len(loose) == len(entries)
    )


def _sides(
    recipe: Recipe, folders: Sequence[Path], split: Split | None
) -> list[tuple[Path, Selection]]:
    selection = selection_of(recipe)._replace(split=split)
    return [(folder, selection._replace(is_valid=folder != folders[-1])) for folder in folders]


def _on_side(side: Selection, entries: Sequence[Entry]) -> list[Entry]:
    """Returns one side's entries. An unopened archive is on both, and its worker splits it."""
    return [one for one in entries if one.is_archive or side.is_on_this_side(one)]


def _build(
    folder: Path,
    recipe: Recipe,
    side: Selection,
    listed: Sequence[Entry],
    stored: Stored | None = None,
) -> StoreBuild:
    """Returns the build of one side, as yet without jobs."""
    entries, room = _on_side(side, listed), _room(recipe, side)
    request = _request(recipe, side, entries)
    if not stored:
        return StoreBuild(folder, request, [], room)
    if not stored.has_only(entries):  # then a plain extraction of these would give another store
        request["sources"] += " and earlier ones"
    base = stored.store
    for number, name in enumerate(base.groups):
        if room and name in room:
            room[name] -= int(base.lengths[base.group_numbers == number].sum())
    return Appending(base, request, [], room)


def _request(recipe: Recipe, selection: Selection, entries: Sequence[Entry]) -> dict[str, Any]:
    """Returns what tells one store from another."""
    settings = "sample_rate", "channels", "mel", "valid_fraction", "limit"
    request = {name: getattr(recipe, name) for name in settings}
    request |= {name: value for name in _OPTIONAL if (value := getattr(recipe, name))}
    request |= selection.split.recorded(recipe.valid_fraction) if selection.split else {}
    parts = (entries[at : at + _MAX_ENTRIES] for at in range(0, len(entries), _MAX_ENTRIES))
    return request | {
        "codes": None,
        "groups": {name: group.weight for name, group in recipe.groups.items()},
        "sources": fingerprint([fingerprint([_facts(x, recipe) for x in part]) for part in parts]),
    }


def _facts(entry: Entry, recipe: Recipe) -> tuple[Any, ...]:
    """Returns what a store's fingerprint has of an entry. Stores hold it, so its form is fixed."""
    if entry.is_archive:
        labels = [number for file in entry.labels for number in (file.size, file.modified)]
        facts = {"cuts": labels, "columns": sorted(Columns(recipe.columns).chosen.items())}
        entry = entry._replace(metadata=json.dumps({k: v for k, v in facts.items() if v}))
    return *entry[:16], None


def _room(recipe: Recipe, selection: Selection) -> dict[str, int] | None:
    """Returns the samples that each group may get. The validation store's are in proportion."""
    if not recipe.max_hours:
        return None
    share = recipe.valid_fraction / (1 - recipe.valid_fraction) if selection.is_valid else 1
    samples = round(share * recipe.max_hours * 3600 * recipe.sample_rate)
    return dict.fromkeys(recipe.groups, max(samples, 1))


def _jobs(
    like: AudioJob, entries: Sequence[Entry], room: Mapping[str, int] | None
) -> list[AudioJob]:
    """Cuts the entries into jobs, which are numbered on from `like`."""
    jobs, firsts = [], dict[str, int]()
    for number, own in enumerate(_cut(entries, bool(room)), like.number):
        jobs.append(replace(like, number=number, entries=own))
        if room:
            first = firsts.setdefault(own[0].group, number)
            jobs[-1] = replace(jobs[-1], room=room[own[0].group], first_of_group=first)
    return jobs


def _cut(entries: Sequence[Entry], by_group: bool) -> Iterator[list[Entry]]:
    """Yields each shard's entries.

    It goes by the sources' sizes alone, so that the store is the same whoever builds it.
    """
    sharing = Counter(entry.path for entry in entries)
    sizes = [max(entry.size, 0) / sharing[entry.path] for entry in entries]
    # Each shard gets 1 to 512 MiB of source.
    target = 2 ** min(max(math.ceil(math.log2(sum(sizes) / _SHARDS + 1)), 20), 29)
    shard: list[Entry] = []
    held = 0.0
    for entry, size in zip(entries, sizes, strict=True):
        is_full = held >= target or len(shard) == _MAX_ENTRIES
        if shard and (is_full or (by_group and entry.group != shard[0].group)):
            yield shard
            shard, held = [], 0
        shard.append(entry)
        held += size
    if shard:
        yield shard


def check_sources(builds: Sequence[StoreBuild]) -> None:
    """Refuses a source that has no usable audio for any of the stores, before any is finished."""
    usable: dict[str, bool] = {}
    reasons: dict[str, str] = {}
    for job in (job for build in builds for job in build.jobs):
        summary = job.summary()
        for source, is_usable in summary["sources"].items():
            usable[source] = usable.get(source, False) or is_usable
        sources = {entry.path: entry.source for entry in job.entries}
        for path, reason, _ in (note for note in job.notes() if note.kind == "skipped"):
            source = sources.get(path, job.entries[0].source)  # or it is an archive's member
            reasons.setdefault(source, f"{path}: {reason}")
    flag = "" if any(isinstance(build, Appending) for build in builds) else " with --overwrite"
    for source, is_usable in usable.items():
        if not is_usable and not any(source in build.known_sources for build in builds):
            raise UserError(
                f"{source} has no usable audio ({reasons.get(source, 'none of it is audio')}). "
                f"Mend it or leave it out, and run the command again{flag}."
            )

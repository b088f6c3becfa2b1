"""Wires a corpus to the stores that are made from it."""

import functools
import os
from contextlib import ExitStack
from pathlib import Path

from hvdac.cluster.protocol import Cluster
from hvdac.data.build import StoreBuild, strict_error
from hvdac.data.corpus import is_held_out, list_corpus
from hvdac.data.extract import check_sources, plan_store, write_shard
from hvdac.data.recipe import Recipe
from hvdac.data.store import Store, check_destination
from hvdac.data.summary import describe, summarise
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import locked
from hvdac.workflows.spreading import write_shards


def extract_stores(
    cluster: Cluster,
    recipe: Recipe,
    root: Path,
    out: Path,
    strict: bool,
    overwrite: bool,
    workers: int | None,
) -> None:
    """Writes `out`, and `out-valid` if the recipe holds files out. Rank 0 plans and finishes."""
    with ExitStack() as held:
        builds = _plan(recipe, root, out, held) if cluster.rank == 0 else []
        # A spare worker uses the time that the others spend waiting for the disk.
        workers = workers or len(os.sched_getaffinity(0)) + 1
        work = functools.partial(write_shard, strict=strict)
        unfinished = write_shards(cluster, builds, work, overwrite, workers)
        check_sources(builds)
        for build in builds:
            if build in unfinished:
                build.finish(strict)
            with Store(build.store) as store:
                if strict and (skipped := summarise(store)["skipped"]):
                    raise strict_error(**skipped[0])
                say(describe(store))


def _plan(recipe: Recipe, root: Path, out: Path, held: ExitStack) -> list[StoreBuild]:
    check_destination(out)
    entries = list_corpus(recipe, root)
    parts = {out: entries}
    if fraction := recipe.valid_fraction:
        valid = [is_held_out(entry, fraction) for entry in entries]
        if all(valid) or not any(valid):
            raise UserError(
                f"A validation fraction of {fraction} holds out {sum(valid)} of the {len(valid)} "
                f"recordings. {'Lower' if any(valid) else 'Raise'} it, or extract a validation "
                "store of its own."
            )
        beside = Path(f"{os.path.normpath(out) if out.name else out.resolve()}-valid")
        check_destination(beside)
        parts = {
            folder: [entry for entry, side in zip(entries, valid, strict=True) if side == wanted]
            for folder, wanted in ((beside, True), (out, False))
        }
    for folder in parts:
        held.enter_context(locked(folder))
    return [plan_store(to, recipe, part) for to, part in parts.items()]

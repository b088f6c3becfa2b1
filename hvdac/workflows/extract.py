"""The `extract` workflow, which decodes a corpus into a store."""

import functools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from hvdac.cluster.protocol import Cluster
from hvdac.data.build import StoreBuild, strict_error
from hvdac.data.corpus import is_held_out, list_corpus
from hvdac.data.extract import check_sources, plan_store, write_shard
from hvdac.data.recipe import Recipe, groups_of
from hvdac.data.store import Store, check_destination
from hvdac.data.summary import describe, summarise
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import locked
from hvdac.util.settings import parse, read_yaml
from hvdac.workflows.common import PathLike, workflow
from hvdac.workflows.spreading import open_on_every_rank, write_shards


def extract(
    sources: PathLike | Sequence[PathLike] | None,
    out: PathLike,
    *,
    sample_rate: int | None = None,
    recipe: PathLike | None = None,
    root: PathLike | None = None,
    channels: Literal["mix", "split"] | None = None,
    mel: int | None = None,
    valid_fraction: float | None = None,
    limit: int | None = None,
    strict: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> Store:
    """Decodes and resamples audio into a store, as `hvdac features extract` does, and opens it.

    Under a launcher, every rank calls it with the same arguments and gets the store. If it is
    interrupted, the same call carries on. If the store is up to date, it only opens it.

    Args:
        sources: Folders, audio files or manifests. Each becomes a group. None with a `recipe`.
        out: The store's folder.
        sample_rate: The rate of the model to train, in Hz.
        recipe: A YAML file of groups and settings. The other arguments override its settings.
        root: The folder that a recipe's sources are relative to. The default is the recipe's own.
        channels: "mix" (the default) averages a file's channels, and "split" makes a recording
            of each.
        mel: Also stores log-mel frames, with this many bands.
        valid_fraction: Puts about this share of the files in a second store, `OUT-valid`.
        limit: Takes only this many recordings, for a trial.
        strict: Raises an error for a file that would be skipped.
        overwrite: Replaces a store that was made from other sources or settings.
        workers: The number of processes, without a launcher. The default is one more than the
            number of cores.

    Raises:
        UserError: The message names the file or setting at fault, and the cure.
    """
    settings = {
        "sample_rate": sample_rate,
        "channels": channels,
        "mel": mel,
        "valid_fraction": valid_fraction,
        "limit": limit,
    }
    with workflow() as cluster:
        if workers is not None and workers < 1:
            raise UserError(f"workers is {workers}. Give 1 or more.")
        parsed = _recipe(sources, recipe, settings)
        root = Path(root or (Path(recipe).parent if recipe else ""))
        _write_stores(cluster, parsed, root, Path(out), strict, overwrite, workers)
        return open_on_every_rank(cluster, Path(out))


def _recipe(
    sources: PathLike | Sequence[PathLike] | None, file: PathLike | None, settings: dict
) -> Recipe:
    """Checks the arguments, and returns the recipe that they amount to."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    paths = [Path(source) for source in sources or ()]
    if bool(paths) == bool(file):
        raise UserError("Give either SOURCES or --recipe.")
    if paths and settings["sample_rate"] is None:
        raise UserError("Give --sample-rate: 44100 for dac-44khz, 16000 for tiny.")
    values = read_yaml(Path(file)) if file else {"groups": groups_of(paths)}
    values |= {key: value for key, value in settings.items() if value is not None}
    return parse(Recipe, values, file or "The arguments")


def _write_stores(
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

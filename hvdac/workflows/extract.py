"""The `extract` workflow, which decodes a corpus into a store."""

import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from hvdac.cluster.protocol import Cluster
from hvdac.corpus.recipe import Recipe, TimeUnit, groups_of
from hvdac.extraction.append import Appending
from hvdac.extraction.build import StoreBuild, check_strict
from hvdac.extraction.plan import check_sources, plan_stores
from hvdac.extraction.shard import write_shard
from hvdac.extraction.sides import check_some_remain, mark_shared
from hvdac.store.index import NOTES, notes_of
from hvdac.store.store import Store
from hvdac.store.summary import describe
from hvdac.util.console import say
from hvdac.util.errors import UserError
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
    channels: Literal["mix", "split", "keep"] | None = None,
    mel: int | None = None,
    valid_fraction: float | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: TimeUnit | None = None,
    where: str | Sequence[str] | None = None,
    max_hours: float | None = None,
    split_by: str | None = None,
    strict: bool = False,
    append: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> Store:
    """Decodes and resamples audio into a store, as `hvdac features extract` does, and opens it.

    Under a launcher, every rank calls it with the same arguments and gets the store. If it is
    interrupted, the same call carries on. If the store is up to date, it only opens it.

    Args:
        sources: Folders, audio files, archives or manifests, as paths or as URLs of object storage.
            Each becomes a group. It is None with a `recipe`.
        out: The store's folder.
        sample_rate: The rate of the model to train, in Hz.
        recipe: A YAML file of groups and settings. The other arguments override its settings.
        root: The folder that a recipe's sources are relative to, by default the recipe's own. A
            path in a manifest is also looked for here.
        channels: "mix" (the default) averages a file's channels, "split" makes a recording of
            each, and "keep" stores them together.
        mel: Also stores log-mel frames, with this many bands.
        valid_fraction: Puts about this share of the recordings in a second store, `OUT-valid`. It
            goes by speaker if that comes near the share, and otherwise by source recording.
        limit: Takes only this many recordings, for a trial.
        columns: Names the column for "path", "text", "start", "end" or "channel", if its name is
            unusual.
        time_unit: "seconds", "milliseconds" or "samples", if the files do not settle which.
        where: Takes only the recordings that meet these conditions, as in "duration >= 3 and
            language in (en, de)".
        max_hours: Takes at most this many hours from each group, in the order of its sources.
        split_by: Keeps the recordings that share a value in this column, such as "speaker", on
            one side of the validation split.
        strict: Raises an error where audio or labels would be left out, or audio is cut short.
        append: Adds new files to the store, and changes nothing that it has.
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
        "columns": columns or None,
        "time_unit": time_unit,
        "where": where if isinstance(where, str) else " and ".join(where or ()) or None,
        "max_hours": max_hours,
        "split_by": split_by,
    }
    with workflow() as cluster:
        if workers is not None and workers < 1:
            raise UserError(f"workers is {workers}. Give 1 or more.")
        if append and overwrite:
            raise UserError(
                "--append keeps a store, and --overwrite replaces it. Give one of them."
            )
        parsed = _recipe(sources, recipe, settings)
        root = Path(root or (Path(recipe).parent if recipe else ""))
        with ExitStack() as held:  # rank 0 plans, holds the locks, and finishes
            builds = []
            if cluster.rank == 0:
                flags = {"append": append, "overwrite": overwrite, "strict": strict}
                builds = plan_stores(parsed, root, Path(out), held, report=say, **flags)
            _build(cluster, builds, strict, overwrite, workers)
        return open_on_every_rank(cluster, Path(out))


def _recipe(
    sources: PathLike | Sequence[PathLike] | None, file: PathLike | None, settings: dict
) -> Recipe:
    """Checks the arguments, and returns the recipe that they amount to."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    paths = [os.fspath(source) for source in sources or ()]
    if bool(paths) == bool(file):
        raise UserError("Give either SOURCES or --recipe.")
    if paths and settings["sample_rate"] is None:
        raise UserError("Give --sample-rate: 44100 for dac-44khz, 16000 for tiny.")
    values = read_yaml(Path(file)) if file else {"groups": groups_of(paths)}
    values |= {key: value for key, value in settings.items() if value is not None}
    return parse(Recipe, values, file or "The arguments")


def _build(
    cluster: Cluster, builds: list[StoreBuild], strict: bool, overwrite: bool, workers: int | None
) -> None:
    """Writes the builds' missing shards, checks the result, and finishes the stores."""
    # A spare worker uses the time that the others spend waiting for the disk.
    workers = workers or len(os.sched_getaffinity(0)) + 1
    work = functools.partial(write_shard, strict=strict)
    unfinished = write_shards(cluster, builds, work, overwrite, workers)
    try:
        # If one of a pair of stores is already finished, so is this check.
        if all(build in unfinished or isinstance(build, Appending) for build in builds):
            check_sources(builds)
        for build in unfinished:
            build.check()
        if len(unfinished) == 2 and not isinstance(builds[-1], Appending):
            check_some_remain(*builds)
    except UserError:
        for build in unfinished:
            build.give_up()
        raise
    for number, build in enumerate(builds):
        if build in unfinished:
            # What is stored stays. Of new audio on both sides, the validation store keeps its own.
            for other in builds[:number] + builds[number + 1 :]:
                if number or other not in unfinished or isinstance(other, Appending):
                    mark_shared(build, other.store)
            build.finish(strict)
        with Store(build.store) as store:
            if strict and not isinstance(build, Appending):
                check_strict(note for table in NOTES for note in notes_of(store, table))
            say(describe(store))

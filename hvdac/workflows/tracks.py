"""The workflows that add a track to a store, or remove one. `tokenize` adds a codec's codes."""

import functools
import secrets
from collections.abc import Callable, Generator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from hvdac.cluster.protocol import Cluster
from hvdac.extraction.tracks import (
    Compute,
    Computed,
    TrackBuild,
    remove_folder,
    track_folder,
    write_part,
)
from hvdac.store.store import Store
from hvdac.store.summary import describe_track
from hvdac.store.tracks import track_folders
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.locks import locked
from hvdac.workflows.common import PathLike, workflow
from hvdac.workflows.spreading import open_on_every_rank, write_shards

_FINEST = 1 << 20  # the largest denominator of a hop that is given as a float


def add_track(
    store: PathLike,
    name: str,
    frames: Callable[[int], Any],
    *,
    hop: float,
    invariant: bool = False,
    overwrite: bool = False,
) -> Store:
    """Adds arrays of your own to a store as a track, and returns the store, open.

    Under a launcher the work is spread over the ranks. After an append, it adds only what is new.

    Args:
        store: A store of audio.
        name: The track's name, for `Store.track` and for `data.tracks`.
        frames: Given a recording's number, returns its numbers as an array [frames, ...].
        hop: The store's samples from one frame to the next, which need not be a whole number.
        invariant: Says that the frames do not depend on the audio's level or phase, as pitch and
            labels do not. Training then still levels each excerpt and shifts its phase.
        overwrite: Replaces a track of this name.
    """
    if not 0 < hop < np.inf:
        raise UserError(f"The hop is {hop}. Give the samples from one frame to the next.")
    with workflow() as cluster, Store(store) as source:
        source.require_audio()
        track_folder(source, name)
        first = _as_frames(frames(0), 0, None)

        def compute(numbers: range, scratch: Path) -> Generator[Computed, None, None]:
            for number in numbers:
                array = _as_frames(frames(number), number, first) if number else first
                yield Computed([array], source.shape(number)[1])

        ratio = Fraction(hop).limit_denominator(_FINEST).as_integer_ratio()
        made = {"kind": "array", "sample_rate": source.sample_rate, "loudness": None}
        made |= {"invariant": bool(invariant), "hop": [*map(int, ratio)], "group": 1}
        made |= {"dtype": first.dtype.name, "shape": list(first.shape[1:])}
        # Nothing tells whether the function is that of a call that was killed, so none carries on.
        return write_track(cluster, source, name, made, {}, compute, overwrite, secrets.token_hex())


def _as_frames(given: Any, number: int, like: np.ndarray | None) -> np.ndarray:
    if hasattr(given, "detach"):  # a torch tensor, whose bfloat16 NumPy lacks
        given = (given.float() if str(given.dtype) == "torch.bfloat16" else given).detach().cpu()
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape[1:]:
        raise UserError(
            f"The frames of recording {number} are {array.dtype} {list(array.shape)}. Return real "
            "numbers, as [frames, ...]."
        )
    if array.dtype == np.uint64 and array.max(initial=0) >> np.uint64(63):
        raise UserError(
            f"The frames of recording {number} hold a number past 2**63, and tracks are read as "
            "int64. Return `array.view(np.int64)`."
        )
    if like is not None and (array.dtype, array.shape[1:]) != (like.dtype, like.shape[1:]):
        raise UserError(
            f"The frames of recording {number} are {array.dtype} {list(array.shape)}, and those of "
            f"recording 0 are {like.dtype} {list(like.shape)}. Return one type, as [frames, ...]."
        )
    return array


def write_track(
    cluster: Cluster,
    source: Store,
    name: str,
    made: dict[str, Any],
    about: dict[str, Any],
    compute: Compute,
    overwrite: bool,
    version: str = "",
) -> Store:
    """Writes what a track lacks, on all ranks, and opens the store anew. See `TrackBuild`."""
    builds = [TrackBuild(source, name, made, about, version)][: cluster.rank == 0]
    with ExitStack() as held:
        for build in builds:
            held.enter_context(locked(build.store))
        work = functools.partial(write_part, source, made, compute)
        for build in write_shards(cluster, builds, work, overwrite):
            build.finish()
        written = open_on_every_rank(cluster, source.path, track_folder(source, name))
    if cluster.rank == 0:
        say(describe_track(name, written.tracks()[name], written))
    return written


def remove_track(store: PathLike, name: str) -> None:
    """Removes a track that was added to a store, whether it is finished, damaged or neither."""
    with workflow() as cluster, Store(store) as opened:
        added = track_folders(opened.path)
        if cluster.rank > 0:
            return
        if name not in added:
            others = ", ".join(added) or "none"
            raise UserError(f"{store} has no track {name} that was added. It has: {others}.")
        with locked(added[name]):
            remove_folder(added[name])
        say(f"Removed the track {name} from {store}.")

"""Keeps the same audio out of both sides of a split, and keeps an append from adding it again."""

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvdac.corpus.recipe import Recipe
from hvdac.extraction.append import Appending
from hvdac.extraction.build import StoreBuild
from hvdac.store.folder import BLOCK, header_if_whole
from hvdac.store.index import Note
from hvdac.store.overlap import Copies
from hvdac.store.store import Store, unpacked
from hvdac.util.errors import UserError


def check_no_side_alone(recipe: Recipe, out: Path) -> None:
    """Refuses to write one store of a split without the other, which might then share its audio."""
    path = os.path.abspath(out)
    if not recipe.valid_fraction and _is_split(valid := Path(f"{path}-valid")):
        raise UserError(
            f"{valid} was split from {out}, and would hold some of the new store's audio. Give "
            "--valid-fraction, or remove that store first."
        )
    train = Path(path.removesuffix("-valid"))
    if path.endswith("-valid") and _is_split(train) and _is_split(out):
        raise UserError(
            f"{out} is the validation side of {train}. Give --out {train}, which writes both, or "
            "choose another name."
        )


def mark_copies(builds: Sequence[StoreBuild], unfinished: Sequence[StoreBuild]) -> None:
    """Marks the new recordings whose audio is stored, or that are new to both sides of a split.

    `builds` are any validation store's and then the training store's, with their shards written.
    """
    for other in builds:
        if other not in unfinished or isinstance(other, Appending):
            _mark_stored(unfinished, other)
    if len(unfinished) == 2:
        valid, train = builds
        held_out = {row["digest"] for job in valid.jobs for row in job.rows()}
        rows = (row for _, own in train.kept_rows() for row in own)
        names = {row["digest"]: row["id"] for row in rows if row["digest"] in held_out}
        for job in valid.jobs if names else ():
            for row in (row for row in job.rows() if row["digest"] in names):
                valid.duplicates[job.number, row["start"]] = _note(row, names[row["digest"]], train)


def _mark_stored(builds: Sequence[StoreBuild], other: StoreBuild) -> None:
    with Store(other.store) as store:
        copies = Copies(store)
        for build, job in ((one, job) for one in builds for job in one.jobs):
            for row in job.rows():
                read = functools.partial(_read, job.path, row)
                for number in itertools.islice(copies.of(read, row["length"], row["loudness"]), 1):
                    note = _note(row, store.recording(number).id, other)
                    build.duplicates[job.number, row["start"]] = note


def _read(shard: Path, row: dict[str, Any], start: int, stop: int) -> np.ndarray:
    """Reads a new recording's samples from its shard. `start` is on a block."""
    blocks = start // BLOCK, -(-stop // BLOCK)
    first, last = (row["start"] // BLOCK + row["channels"] * number for number in blocks)
    with h5py.File(shard, "r", locking=False) as file:
        integers, scale = file["samples"][first * BLOCK : last * BLOCK], file["scale"][first:last]
    return unpacked(integers, scale, row["channels"])[:, : stop - start]


def _note(row: dict[str, Any], twin: str, other: StoreBuild) -> Note:
    reason = f"{row['id']} is left out, since {other.store.name} has the same audio as {twin}"
    return Note(row["path"], reason, "duplicate")


def _is_split(folder: Path) -> bool:
    header = header_if_whole(folder)
    return bool(header and header.get("request", {}).get("valid_fraction"))

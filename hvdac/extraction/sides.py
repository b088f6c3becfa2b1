"""Keeps the same audio out of both sides of a split."""

import functools
import itertools
import os
from pathlib import Path

import h5py

from hvdac.corpus.notes import Note
from hvdac.corpus.recipe import Recipe, printable
from hvdac.extraction.build import StoreBuild
from hvdac.store.folder import header_if_whole
from hvdac.store.overlap import Copies, Stretch, Stretches
from hvdac.store.store import Store
from hvdac.store.writer import samples_of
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


def check_some_remain(valid: StoreBuild, train: StoreBuild) -> None:
    """Refuses a split whose training side has only copies of the other, before either changes."""
    held_out = {row["digest"] for _, rows in valid.kept_rows() for row in rows}
    if all(row["digest"] in held_out for _, rows in train.kept_rows() for row in rows):
        raise UserError(
            f"No recording is left for {train.store}, since each is a copy of one that is held "
            "out. Remove the copies, or change --valid-fraction, and add --overwrite."
        )


def mark_shared(build: StoreBuild, other: Path) -> None:
    """Marks the build's recordings whose audio the `other` side has, by the rule of `overlap`."""
    with Store(other) as store:
        copies, stretches = Copies(store), Stretches(store)
        for job in build.jobs:
            with h5py.File(job.path, "r", locking=False) as file:
                for row in job.rows():
                    read = functools.partial(samples_of, lambda x, i, j: file[x][i:j], row)
                    stop = row["offset"] + row["length"] / store.sample_rate
                    file_of = printable(row["path"]), row["file_digest"]
                    own = Stretch(row["offset"], stop, row["channel"], *file_of)
                    same = copies.of(read, row["length"], row["loudness"])
                    for number in itertools.islice(
                        itertools.chain(stretches.sharing(own), same), 1
                    ):
                        twin = store.recording(number).id
                        reason = (
                            f"{row['id']} is left out, since {twin} in {other.name} has its audio"
                        )
                        build.duplicates[job.number, row["start"]] = Note(
                            row["path"], reason, "duplicate"
                        )


def _is_split(folder: Path) -> bool:
    header = header_if_whole(folder)
    return bool(header and header.get("request", {}).get("valid_fraction"))

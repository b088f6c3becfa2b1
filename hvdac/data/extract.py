"""Extraction in one process, for small stores and for audio that is already in memory."""

import io
from pathlib import Path

import h5py
import numpy as np

from hvdac.data.corpus import list_corpus
from hvdac.data.decode import resampled
from hvdac.data.folder import BLOCK
from hvdac.data.plan import plan_store
from hvdac.data.recipe import Recipe
from hvdac.data.selection import selection_of
from hvdac.data.shard import write_shard
from hvdac.data.writer import AudioWriter


def extract_here(store: Path, recipe: Recipe, root: Path) -> Path:
    """Makes a small store in this process, with no validation split."""
    build = plan_store(store, recipe, selection_of(recipe), list_corpus(recipe, root))
    for job in build.begin():
        write_shard(job, strict=False)
    build.finish()
    return store


def as_stored(samples: np.ndarray, source_rate: int, rate: int) -> tuple[np.ndarray, float]:
    """Returns mono audio [samples] as a store at `rate` would give it back, and its loudness."""
    with h5py.File(io.BytesIO(), "w") as file:
        writer = AudioWriter(file, rate, None)
        row = writer.add(resampled([np.ascontiguousarray(samples)[:, None]], source_rate, rate))
        writer.flush()
        blocks = file["samples"][:].reshape(-1, BLOCK) * file["scale"][:][:, None]
    return blocks.ravel()[: row["length"]], float(np.float32(row["loudness"]))

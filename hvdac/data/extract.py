"""Extraction in one process, for small stores and for audio that is already in memory."""

import io
from pathlib import Path

import h5py
import numpy as np

from hvdac.data.corpus import list_corpus
from hvdac.data.decode import resampled
from hvdac.data.folder import BLOCK
from hvdac.data.loudness import loudness_of_blocks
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
    """Returns mono or stereo audio as a store at `rate` would give it back, and its loudness."""
    frames = np.ascontiguousarray(np.atleast_2d(samples).T)
    channels = frames.shape[1]
    with h5py.File(io.BytesIO(), "w") as file:
        writer = AudioWriter(file, rate, None)
        row = writer.add(resampled([frames], source_rate, rate), channels)
        writer.flush()
        blocks = file["samples"][:].reshape(-1, BLOCK) * file["scale"][:][:, None]
        power = file["power"][:]
    if samples.ndim == 1:
        return blocks.ravel()[: row["length"]], float(np.float32(row["loudness"]))
    stereo = blocks.reshape(-1, channels, BLOCK).transpose(1, 0, 2).reshape(channels, -1)
    return stereo[:, : row["length"]], stereo_loudness(power.reshape(-1, channels).T, rate)


def stereo_loudness(power: np.ndarray, rate: int) -> float:
    """Returns the loudness of a stored recording's powers [channels, blocks], played in stereo."""
    return loudness_of_blocks(2 * power.mean(0), rate / BLOCK)

"""Extraction in one process, for small stores and for audio that a codec is given."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvdac.audio.decode import resampled
from hvdac.audio.loudness import loudness_of_blocks
from hvdac.audio.signals import with_length
from hvdac.corpus.recipe import Recipe
from hvdac.extraction.plan import plan_stores
from hvdac.extraction.shard import write_shard
from hvdac.store.folder import BLOCK
from hvdac.store.store import unpacked
from hvdac.store.writer import AudioWriter

_READ = 1024 * BLOCK  # samples


def extract_here(store: Path, recipe: Recipe, root: Path) -> Path:
    """Makes a small store in this process, with no validation split."""
    with ExitStack() as held:
        (build,) = plan_stores(recipe, root, store, held, overwrite=True)
        if not build.is_finished(overwrite=True):
            for job in build.begin():
                write_shard(job, strict=False)
            build.finish()
    return store


class AsStored:
    """Mono or stereo audio as a store at `rate` would give it back, kept in an empty `file`."""

    def __init__(
        self, blocks: Iterable[np.ndarray], source_rate: int, rate: int, channels: int, file: Any
    ) -> None:
        """Resamples and stores `blocks`, which are [samples] or [channels, samples]."""
        self._file, self._channels = h5py.File(file, "w", rdcc_nbytes=0), channels
        writer = AudioWriter(self._file, rate, None)
        frames = (np.ascontiguousarray(np.atleast_2d(block).T) for block in blocks)
        row = writer.add(resampled(frames, source_rate, rate), channels)
        writer.flush()
        self.length = max(row["length"], 1)  # resampling may leave nothing of a sample or two
        self.loudness = float(np.float32(row["loudness"]))
        if channels == 2:
            self.loudness = stereo_loudness(self._file["power"][:].reshape(-1, 2).T, rate)
        self.peak = max(float(np.abs(block).max()) for block in self.blocks())

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the audio as [channels, samples]."""
        for start in range(0, self.length, _READ):
            first, stop = (at // BLOCK * self._channels for at in (start, start + _READ))
            integers = self._file["samples"][first * BLOCK : stop * BLOCK]
            samples = unpacked(integers, self._file["scale"][first:stop], self._channels)
            yield with_length(samples, min(_READ, self.length - start))

    def close(self) -> None:
        self._file.close()


def stereo_loudness(power: np.ndarray, rate: int) -> float:
    """Returns the loudness of a stored recording's powers [channels, blocks], played in stereo."""
    return loudness_of_blocks(2 * power.mean(0), rate / BLOCK)

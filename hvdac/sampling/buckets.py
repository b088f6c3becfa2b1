"""Batches of whole recordings of about one length, as a pure function of the seed and the step."""

import functools
import math

import numpy as np

from hvdac.sampling.mix import rng_for

_RATIO = 1.15  # of a bucket's longest recording to its shortest, so padding stays under 13%


class Buckets:
    """`buckets[step]` is a batch of indices into `lengths`. Each index comes once in an epoch.

    A batch's total length is at most that of `batch_size` recordings of average length.
    """

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int) -> None:
        self._seed = seed
        numbers = (np.log(lengths) // math.log(_RATIO)).astype(int)
        self._members = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
        budget = batch_size * lengths.mean()
        sizes = (max(budget // lengths[members].max(), 1) for members in self._members)
        self._counts = [math.ceil(len(m) / n) for m, n in zip(self._members, sizes, strict=True)]
        self.steps_per_epoch = sum(self._counts)
        self._epoch = functools.lru_cache(2)(self._plan)

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        return self._epoch(epoch)[place]

    def _plan(self, epoch: int) -> list[np.ndarray]:
        random = rng_for(self._seed, "buckets", epoch)
        batches = [
            batch
            for members, count in zip(self._members, self._counts, strict=True)
            for batch in np.array_split(random.permutation(members), count)
        ]
        return [batches[i] for i in random.permutation(len(batches))]

"""Finds the audio that two stores share, whatever its name or path, without reading most of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from hvdac.store.store import Store

_SAME_LOUDNESS = 2e-5  # dB, by which two machines may differ on the same samples
_SHARED_SECONDS = 0.1  # by which neighbouring segments of one file may overlap
_READ = 1 << 20  # samples, or rows of the index

Read = Callable[[int, int], np.ndarray]  # gives a recording's samples [channels, start:stop]


class Copies:
    """Looks recordings up in a store by their samples."""

    def __init__(self, store: Store) -> None:
        self.store, loudness = store, store.column("loudness")
        self._order = loudness.argsort()
        self._loudness = loudness[self._order]

    def of(self, read: Read, length: int, loudness: float) -> Iterator[int]:
        """Yields the numbers of a recording's copies. Digital silence has none."""
        bounds = np.array([loudness - _SAME_LOUDNESS, loudness + _SAME_LOUDNESS], np.float32)
        numbers = self._order[slice(*self._loudness.searchsorted(bounds))]
        numbers = numbers[self.store.lengths[numbers] == length]
        spans = [(start, min(start + _READ, length)) for start in range(0, length, _READ)]
        if len(numbers) and any(read(*span).any() for span in spans):
            for number in numbers.tolist():
                own = (self.store.audio(number, *span, mono=False) for span in spans)
                if all(map(np.array_equal, own, (read(*span) for span in spans))):
                    yield number


def overlap(small: Store, large: Store) -> list[tuple[int, int]]:
    """Pairs each recording of `small` with one of `large` that has its audio, if there is one.

    That is one with the same samples, or with some of the same stretch of the same file.
    """
    pairs = dict(_same_stretch(small, large))
    if not (small.header["codes"] or large.header["codes"]):
        copies = Copies(large)
        for number, loudness in enumerate(small.column("loudness").tolist()):

            def read(start: int, stop: int, number: int = number) -> np.ndarray:
                return small.audio(number, start, stop, mono=False)

            for other in copies.of(read, int(small.lengths[number]), loudness):
                pairs[number] = other
                break
    return sorted(pairs.items())


def _same_stretch(small: Store, large: Store) -> Iterator[tuple[int, int]]:
    stretches = defaultdict(list)
    for number, path, start, stop in _stretches(small):
        stretches[path].append((number, start, stop))
    for other, path, other_start, other_stop in _stretches(large):
        for number, start, stop in stretches.get(path, ()):
            if min(stop, other_stop) - max(start, other_start) > _SHARED_SECONDS:
                yield number, other


def _stretches(store: Store) -> Iterator[tuple[int, str, float, float]]:
    """Yields each recording's number and file, and its start and end there in seconds."""
    for first in range(0, len(store), _READ):
        rows = slice(first, first + _READ)
        starts = store.column("offset", rows)
        stops = starts + store.lengths[rows] / store.sample_rate
        columns = store.column("path", rows), starts.tolist(), stops.tolist()
        yield from zip(range(first, len(store)), *columns, strict=False)

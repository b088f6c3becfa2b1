"""Finds the audio that two stores share, whatever its name or path, without reading most of it."""

import bisect
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
        """Yields the numbers of a recording's copies."""
        bounds = np.array([loudness - _SAME_LOUDNESS, loudness + _SAME_LOUDNESS], np.float32)
        first, last = (
            self._loudness.searchsorted(bounds[0]),
            self._loudness.searchsorted(bounds[1], "right"),
        )
        numbers = self._order[first:last]
        spans = [(start, min(start + _READ, length)) for start in range(0, length, _READ)]
        for number in numbers[self.store.lengths[numbers] == length].tolist():
            own = (self.store.audio(number, *span, mono=False) for span in spans)
            if all(map(np.array_equal, own, (read(*span) for span in spans))):
                yield number


class Stretch(NamedTuple):
    """The part of a file that a recording is, in seconds. A channel of -1 stands for all."""

    start: float
    stop: float
    channel: int
    path: str
    digest: int = 0  # of the file's bytes, by which it is known under another path; 0 is unknown


class Stretches:
    """Looks recordings up in a store by the part of their file that they are."""

    def __init__(self, store: Store) -> None:
        # A file goes by its path, and by its digest too.
        self._of_file: dict[str | int, list[tuple[float, float, int, int]]] = defaultdict(list)
        self._longest: dict[str | int, float] = {}
        for number, one in enumerate(_stretches(store)):
            own = one.start, one.stop, one.channel, number
            for key in _keys(one):
                self._of_file[key].append(own)
                self._longest[key] = max(self._longest.get(key, 0), one.stop - one.start)
        for stretches in self._of_file.values():
            stretches.sort()

    def meeting(self, other: Stretch) -> Iterator[tuple[int, Stretch, float]]:
        """Yields each recording that has some of this stretch, its own, and the seconds shared."""
        for key in filter(self._of_file.__contains__, _keys(other)):
            stretches, bounds = (
                self._of_file[key],
                ((other.start - self._longest[key],), (other.stop,)),
            )
            first, last = (bisect.bisect(stretches, bound) for bound in bounds)
            for start, stop, channel, number in stretches[first:last]:
                shared = min(stop, other.stop) - max(start, other.start)
                if shared > 0 and (channel == other.channel or min(channel, other.channel) < 0):
                    yield number, Stretch(start, stop, channel, other.path), shared

    def sharing(self, other: Stretch) -> Iterator[int]:
        """Yields the recordings that have more of this stretch than a neighbouring segment may."""
        for number, own, shared in self.meeting(other):
            shorter = min(own.stop - own.start, other.stop - other.start)
            if shared > min(_SHARED_SECONDS, shorter / 2):
                yield number


def overlap(small: Store, large: Store) -> list[tuple[int, int]]:
    """Pairs each recording of `small` with one of `large` that has its audio, if there is one.

    That is one with some of the same stretch of a file, or with the same samples, unless those are
    digital silence.
    """
    own = Stretches(small)
    pairs = {n: other for other, one in enumerate(_stretches(large)) for n in own.sharing(one)}
    if not (small.header["codes"] or large.header["codes"]):
        copies = Copies(large)
        for number, loudness in enumerate(small.column("loudness").tolist()):

            def read(start: int, stop: int, number: int = number) -> np.ndarray:
                return small.audio(number, start, stop, mono=False)

            other = next(copies.of(read, int(small.lengths[number]), loudness), None)
            if other is not None and small.power(number).any():
                pairs[number] = other
    return sorted(pairs.items())


def _stretches(store: Store) -> Iterator[Stretch]:
    for first in range(0, len(store), _READ):
        rows = slice(first, first + _READ)
        starts = store.column("offset", rows)
        stops = starts + store.lengths[rows] / store.sample_rate
        channels, paths = store.column("channel", rows).tolist(), store.column("path", rows)
        digests = store.column("file_digest", rows).tolist()
        yield from map(Stretch, starts.tolist(), stops.tolist(), channels, paths, digests)


def _keys(stretch: Stretch) -> list[str | int]:
    path = posixpath.normpath(stretch.path) if "/." in stretch.path else stretch.path
    return [path, stretch.digest] if stretch.digest else [path]

"""Gives recordings the channels and the loudness that a codec takes. A target of None is any."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from hvdac.audio.decode import resampled
from hvdac.audio.loudness import loudness_of_blocks
from hvdac.audio.signals import MonoRule, as_stereo, channel_energies, chosen_channel, with_length
from hvdac.codec.arrays import check_scale
from hvdac.extraction.tracks import Computed
from hvdac.store.folder import BLOCK
from hvdac.store.packing import Packer
from hvdac.store.store import Store, unpacked

_READ = 1 << 18  # samples that are read at once


def gain_to(target: float | None, measured: float, peak: float) -> float:
    """Returns the gain from one loudness to another, or less where the peak would pass 1."""
    if target is None:
        return 1.0
    return float(np.float32(min(10 ** ((target - measured) / 20), 1 / (peak or 1))))


def _stereo_loudness(power: np.ndarray, rate: int) -> float:
    """Returns the loudness of a stored recording's powers [channels, blocks], played in stereo."""
    return loudness_of_blocks(2 * power.mean(0), rate / BLOCK)


class AsStored:
    """Mono or stereo audio as a store at `rate` would give it back, kept in an empty `file`."""

    def __init__(
        self,
        blocks: Iterable[np.ndarray],
        source_rate: int,
        rate: int,
        channels: int,
        file: IO[bytes],
    ) -> None:
        """Resamples and rounds `blocks`, which are [samples] or [channels, samples]."""
        self._file, self._channels, self.length, self.peak = file, channels, 0, 0.0
        packer, powers = Packer(rate, channels), [np.zeros(0, np.float32)]
        frames = (np.ascontiguousarray(np.atleast_2d(block).T) for block in blocks)
        for samples, _ in packer.regrouped(resampled(frames, source_rate, rate)):
            if len(samples):
                integers, scale, power = packer.pack(samples)
                rounded = unpacked(integers, scale, channels)[:, : len(samples)]
                file.write(np.ascontiguousarray(rounded.T).data)
                self.length += len(samples)
                self.peak = max(self.peak, float(np.abs(rounded).max()))
                powers.append(power)
        self.length = max(self.length, 1)  # resampling may leave nothing of a sample or two
        self.loudness = float(np.float32(packer.loudness()))
        if channels == 2:
            self.loudness = _stereo_loudness(np.concatenate(powers).reshape(-1, 2).T, rate)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the audio as [channels, samples]."""
        self._file.seek(0)
        for start in range(0, self.length, _READ):
            samples = np.frombuffer(self._file.read(4 * self._channels * _READ), np.float32)
            yield with_length(
                samples.reshape(-1, self._channels).T, min(_READ, self.length - start)
            )


class StoredInput:
    """A store's recording, as a codec of so many channels takes it."""

    def __init__(self, store: Store, number: int, channels: int, mono: MonoRule = "mix") -> None:
        self._store, self._number, self._channels = store, number, channels
        self._spans = [(at, at + _READ) for at in range(0, store.lengths[number], _READ)]
        self._channel = None  # the one that a mono codec takes, if it is not their mean
        if channels == 1 and store.shape(number)[0] > 1:
            blocks = (store.audio(number, *span, mono=False) for span in self._spans)
            self._channel = chosen_channel(np.sum([*map(channel_energies, blocks)], 0), mono)

    def audio(self, start: int, stop: int) -> np.ndarray:
        if self._channels == 1 and self._channel is None:
            return self._store.audio(self._number, start, stop)
        samples = self._store.audio(self._number, start, stop, mono=False)
        if self._channel is not None:
            return np.asarray(samples[self._channel])
        return as_stereo(samples, f"A recording of {self._store.path}")

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the whole recording, a block at a time."""
        return (self.audio(*span) for span in self._spans)

    def gain(self, target: float | None) -> float:
        """Returns the gain that sets the whole recording to the loudness `target`."""
        if target is None:
            return 1.0
        store, number = self._store, self._number
        measured = float(self._cell("loudness"))  # of the mean of its channels
        if self._channels == 2:
            measured = _stereo_loudness(store.power(number, mono=False), store.sample_rate)
        elif self._channel is not None:
            power = store.power(number, mono=False)[self._channel]
            measured = loudness_of_blocks(power, store.sample_rate / BLOCK)
        return gain_to(target, measured, max(float(np.abs(x).max()) for x in self.blocks()))

    @contextmanager
    def prepared(self, rate: int, target: float | None, scratch: Path) -> Iterator[Computed]:
        """Yields the recording's blocks as a model takes them: at its rate, and levelled."""
        store, blocks = self._store, self.blocks()
        with ExitStack() as opened:
            if store.sample_rate == rate:
                length, gain = int(store.lengths[self._number]), self.gain(target)
            else:
                file = opened.enter_context(tempfile.TemporaryFile(dir=scratch))
                new = AsStored(blocks, store.sample_rate, rate, self._channels, file)
                blocks, length = new.blocks(), new.length
                gain = gain_to(target, new.loudness, new.peak)
            name = f"{self._cell('id')} in {store.path}"
            levelled = (check_scale(block * np.float32(gain), name) for block in blocks)
            yield Computed(levelled, length, gain, self._channel)

    def _cell(self, column: str) -> Any:
        """Reads one cell of the index. A whole row would take a tenth of a short clip's time."""
        return self._store.column(column, slice(self._number, self._number + 1))[0]

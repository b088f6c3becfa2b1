"""Sets recordings to the loudness that a codec takes. A target of None leaves them as they are."""

from collections.abc import Iterator

import numpy as np

from hvdac.audio.signals import as_stereo
from hvdac.extraction.extract import stereo_loudness
from hvdac.store.store import Store

_READ = 1 << 18  # samples that are read at once


def gain_to(target: float | None, measured: float, peak: float) -> float:
    """Returns the gain from one loudness to another, or less where the peak would pass 1."""
    if target is None:
        return 1.0
    return float(np.float32(min(10 ** ((target - measured) / 20), 1 / (peak or 1))))


def stored_audio(
    store: Store, number: int, channels: int, start: int = 0, stop: int | None = None
) -> np.ndarray:
    """Returns part of a recording as a codec of so many channels takes it."""
    if channels == 1:
        return store.audio(number, start, stop)
    return as_stereo(store.audio(number, start, stop, mono=False), f"A recording of {store.path}")


def stored_blocks(store: Store, number: int, channels: int) -> Iterator[np.ndarray]:
    """Yields `stored_audio` of a whole recording, a block at a time."""
    for start in range(0, store.lengths[number], _READ):
        yield stored_audio(store, number, channels, start, start + _READ)


def stored_gain(store: Store, number: int, channels: int, target: float | None) -> float:
    """Returns the gain that sets `stored_audio` of a whole recording to the loudness `target`."""
    if target is None:
        return 1.0
    peak = max(float(np.abs(block).max()) for block in stored_blocks(store, number, channels))
    measured = store.recording(number).loudness  # of the mean of its channels
    if channels == 2:
        measured = stereo_loudness(store.power(number, mono=False), store.sample_rate)
    return gain_to(target, measured, peak)

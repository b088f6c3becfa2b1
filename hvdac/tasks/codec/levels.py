"""Sets recordings to the loudness that a codec takes. A target of None leaves them as they are."""

import numpy as np

from hvdac.data.extract import stereo_loudness
from hvdac.data.signals import as_stereo
from hvdac.data.store import Store

_READ = 1 << 22  # samples that are read at once, in search of a recording's peak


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


def stored_gain(store: Store, number: int, channels: int, target: float | None) -> float:
    """Returns the gain that sets `stored_audio` of a whole recording to the loudness `target`."""
    if target is None:
        return 1.0
    starts = range(0, store.lengths[number], _READ)
    pieces = (stored_audio(store, number, channels, at, at + _READ) for at in starts)
    peak = max(float(np.abs(piece).max()) for piece in pieces)
    measured = store.recording(number).loudness  # of the mean of its channels
    if channels == 2:
        measured = stereo_loudness(store.power(number, mono=False), store.sample_rate)
    return gain_to(target, measured, peak)

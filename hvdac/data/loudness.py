"""Loudness in LUFS (ITU-R BS.1770), measured as the DAC recipe measures it."""

import functools
import math

import numpy as np
import pyloudnorm
import scipy.signal

SILENCE = -70.0
_OFFSET = -0.691
_GATE = 10 ** ((SILENCE - _OFFSET) / 10)


@functools.cache
def _sections(rate: int) -> np.ndarray:
    stages = (
        pyloudnorm.IIRfilter(4.0, 1 / math.sqrt(2), min(1500.0, rate / 4), rate, "high_shelf"),
        pyloudnorm.IIRfilter(0.0, 0.5, 38.0, rate, "high_pass"),
    )
    return np.array([[*stage.b, *stage.a] for stage in stages])


class Weighting:
    """The K-weighting filter, over a recording that comes in pieces."""

    def __init__(self, rate: int) -> None:
        self._sections, self._state = _sections(rate), np.zeros((2, 2))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        # The offset keeps the filter out of denormal numbers, which are slow, in silence.
        lifted = np.add(samples, 1e-20, dtype=np.float64)
        weighted, self._state = scipy.signal.sosfilt(self._sections, lifted, zi=self._state)
        return np.asarray(weighted)


def loudness(samples: np.ndarray, rate: int) -> float:
    """Of mono samples, zero-padded to half a second."""
    padded = np.zeros(max(len(samples), rate // 2), samples.dtype)
    padded[: len(samples)] = samples
    weighted = Weighting(rate)(padded)
    window, hop = int(0.4 * rate), int(0.4 * rate * 0.25)
    parts = (weighted[start : start + window] for start in _starts(len(padded), window, hop))
    return _gated(np.array([np.einsum("i,i", part, part) for part in parts]) / window)


def loudness_of_blocks(power: np.ndarray, per_second: float) -> float:
    """The same to the nearest block, from the mean squares of blocks of weighted samples."""
    window, hop = round(0.4 * per_second), round(0.1 * per_second)
    starts = np.array(_starts(max(len(power), window + hop), window, hop))
    sums = np.concatenate([[0], np.cumsum(power, dtype=np.float64)])
    return _gated(
        (sums.take(starts + window, mode="clip") - sums.take(starts, mode="clip")) / window
    )


def _starts(length: int, window: int, hop: int) -> range:
    return range(0, length - window + hop, hop)


def _gated(power: np.ndarray) -> float:
    heard = power[power > _GATE]
    if not len(heard):
        return SILENCE
    return _OFFSET + 10 * math.log10(heard[heard > heard.mean() / 10].mean())


def level(samples: np.ndarray, rate: int, target: float) -> np.ndarray:
    """Sets the loudness to `target`, or lower where the peak would pass 1."""
    gain = 10 ** ((target - loudness(samples, rate)) / 20)
    peak = float(np.abs(samples).max())
    return samples * np.float32(gain if gain * peak <= 1 else 1 / peak)

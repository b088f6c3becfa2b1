"""Short-time spectra: mel filters and log-mel frames."""

import functools
import math

import numpy as np


@functools.cache
def _hann(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1].astype(np.float32)


def _windowed(samples: np.ndarray, size: int, hop: int) -> np.ndarray:
    shape, width = ((len(samples) - size) // hop + 1, size), samples.itemsize
    return np.ndarray(shape, samples.dtype, samples, 0, (hop * width, width)) * _hann(size)


@functools.cache
def mel_filters(rate: int, fft_size: int, bands: int) -> np.ndarray:
    """Returns Slaney's filters [bands, bins]. librosa has the same, but takes seconds to import."""
    step = math.log(6.4) / 27  # the scale is linear up to 1 kHz (mel 15), and logarithmic above
    mels = np.linspace(0, 15 + math.log(rate / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.fft.rfftfreq(fft_size, 1 / rate)
    triangles = np.minimum((bins - low) / (centre - low), (high - bins) / (high - centre))
    return np.asarray(triangles.clip(0) * 2 / (high - low), np.float32)


class LogMel:
    """Natural-log mel power in 25 ms windows every 10 ms, of a recording that comes in pieces.

    Frame i is centred on sample i * hop, and n samples give ceil(n / hop) frames.
    """

    def __init__(self, rate: int, bands: int) -> None:
        self.window, self.hop = round(0.025 * rate), round(0.010 * rate)
        self._size = max(512, 1 << (self.window - 1).bit_length())
        self._filters = mel_filters(rate, self._size, bands).T
        self._held = np.zeros(self.window // 2, np.float32)

    def __call__(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """Returns the frames [frames, bands] that this piece completes, or all if it is `last`."""
        tail = np.zeros((self.window - self.window // 2 - 1) * last, np.float32)
        held = np.concatenate([self._held, samples, tail])
        count = max((len(held) - self.window) // self.hop + 1, 0)
        self._held = held[count * self.hop :]
        if not count:
            return np.empty((0, self._filters.shape[1]), np.float32)
        frames = _windowed(held, self.window, self.hop)
        power = np.abs(np.fft.rfft(frames, self._size, norm="ortho")) ** 2 * self._size
        return np.asarray(np.log(np.maximum(power @ self._filters, 1e-10)))

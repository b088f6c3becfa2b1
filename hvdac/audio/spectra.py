"""Short-time spectra: mel filters, log-mel frames and the phase shift of training excerpts."""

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


def shift_phase(samples: np.ndarray, rate: int, angle: float) -> np.ndarray:
    """Adds `angle` to every phase in an STFT of about 32 ms, and returns float32 [samples]."""
    size = 2 ** math.ceil(math.log2(0.032 * rate))
    padded = np.concatenate(
        [samples[size // 2 : 0 : -1], samples, samples[-2 : -2 - size // 2 : -1]]
    )
    frames = _windowed(padded, size, size // 4)
    spectrum = np.fft.rfft(frames, norm="ortho")  # with the default, NumPy computes in float64
    spectrum *= np.complex64(complex(math.cos(angle), math.sin(angle)))
    np.fft.irfft(spectrum, norm="ortho", out=frames)
    frames *= _hann(size)
    kept = slice(size // 2, size // 2 + len(samples))
    return np.asarray(_overlap_add(frames)[kept] / _envelope(size, len(frames))[kept])


def _overlap_add(frames: np.ndarray) -> np.ndarray:
    quarters = frames.reshape(len(frames), 4, -1)
    total = np.zeros((len(frames) + 3, quarters.shape[2]), np.float32)
    for i in range(4):
        total[i : i + len(frames)] += quarters[:, i]
    return total.ravel()


@functools.lru_cache(8)
def _envelope(size: int, count: int) -> np.ndarray:
    return _overlap_add(np.tile(_hann(size) ** 2, (count, 1)))

"""Finds by how many samples a reconstruction is late, so that it can be scored in line."""

import numpy as np
import scipy.signal

from hvdac.data.signals import as_mono

LONGEST_DELAY = 0.5  # seconds, either way
_HOP = 0.004  # seconds between the frames of an envelope
_BANDS = 16
_SAME_WAVEFORM = 0.3  # the least correlation of waveforms that chance does not give


def find_delay(fake: np.ndarray, real: np.ndarray, rate: int) -> int:
    """Returns the samples by which `fake` is late, or early if that is negative.

    It is 0 unless a shift is clearly better, since the best of many shifts would flatter any
    reconstruction. The waveforms decide, or for a codec that keeps no phase the envelopes of bands.
    """
    fake, real = as_mono(fake), as_mono(real)
    most = min(round(LONGEST_DELAY * rate), len(real) // 2)
    waveforms = np.abs(_correlations(fake[None], real[None], most))
    best = int(waveforms.argmax())
    if 1 - waveforms[best] ** 2 < 0.5 * (1 - waveforms[most] ** 2):  # 3 dB more SI-SDR
        return best - most
    hop = round(_HOP * rate)
    if (frames := most // hop) < 16:
        return 0
    envelopes = _correlations(_envelopes(fake, hop), _envelopes(real, hop), frames)
    peak = int(envelopes.argmax())
    if envelopes[peak] < 0.5 or 1 - envelopes[peak] >= 0.7 * (1 - envelopes[frames]):
        return 0
    delay = (peak - frames) * hop
    is_near = abs(best - most - delay) <= 2 * hop
    return best - most if is_near and waveforms[best] > _SAME_WAVEFORM else delay


def overlap(fake: np.ndarray, real: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the parts of the two that match, once the delay is taken off."""
    length, late, early = real.shape[-1] - abs(delay), max(delay, 0), max(-delay, 0)
    return fake[..., late : late + length], real[..., early : early + length]


def _correlations(fake: np.ndarray, real: np.ndarray, most: int) -> np.ndarray:
    """Returns the correlation of the overlapping parts of [rows, time], at lags -most to most."""
    fake, real = (x - x.mean(1, np.float64, keepdims=True) for x in (fake, real))
    length, lags = real.shape[1], np.arange(-most, most + 1)
    products = scipy.signal.fftconvolve(fake, real[:, ::-1], axes=1).sum(0)[length - 1 + lags]

    def energies(x: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """Of the part that overlaps. Half of the whole is the least, or a scrap could match."""
        total = np.concatenate([[0], np.square(x).sum(0).cumsum()])
        within = total[length + lags.clip(max=0)] - total[lags.clip(0)]
        return np.asarray(np.maximum(within, total[-1] / 2) + 1e-30)

    found = products / np.sqrt(energies(fake, lags) * energies(real, -lags))
    # In a steady tone, every period matches as well as the nearest, which this prefers.
    return np.asarray(found * (1 - 1e-4 * np.abs(lags) / max(most, 1)))


def _envelopes(samples: np.ndarray, hop: int) -> np.ndarray:
    """Returns the compressed magnitudes of bands that widen with frequency, as [bands, frames]."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, 8 * hop)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(8 * hop).astype(np.float32))) ** 2
    edges = np.unique(np.geomspace(3, power.shape[1], _BANDS + 1).astype(int))[:-1]
    return np.asarray(np.add.reduceat(power, edges, 1).T ** 0.2)

"""Finds how late and how loud a reconstruction is, so that it can be scored in line."""

import numpy as np
import scipy  # which imports its slow parts at their first use

from hvdac.audio.loudness import loudness
from hvdac.audio.signals import as_mono

LONGEST_DELAY = 1.0  # seconds, either way
_HOP = 0.004  # seconds between the frames of an envelope
_BANDS = 16
_LEAST_FRAMES = 16  # to each side, below which envelopes tell nothing
_SAME_WAVEFORM = 0.3  # the least correlation of waveforms that chance does not give


def find_delay(fake: np.ndarray, real: np.ndarray, rate: int) -> int:
    """Returns the samples by which `fake` is late, or early if that is negative.

    It is 0 unless a shift is clearly better, since the best of many shifts would flatter any
    reconstruction. The waveforms decide, or for a codec that keeps no phase the envelopes of bands.
    """
    fake, real = as_mono(fake), as_mono(real)
    most = min(round(LONGEST_DELAY * rate), len(real) // 2)
    waveforms = np.abs(_correlations(fake[None], real[None], most))
    lag = int(waveforms.argmax()) - most
    best, unshifted = waveforms[most + lag], waveforms[most]
    if 1 - best**2 < 0.5 * (1 - unshifted**2):  # the shift halves the error
        return lag
    hop = round(_HOP * rate)
    if (frames := most // hop) < _LEAST_FRAMES:
        return 0
    envelopes = _correlations(_envelopes(fake, hop), _envelopes(real, hop), frames)
    peak = int(envelopes.argmax())
    if envelopes[peak] < 0.5 or peak in (0, 2 * frames):  # at an end, the delay is out of reach
        return 0
    # A weaker match of the waveforms counts if the envelopes bear it out.
    at = min(max(frames + round(lag / hop), 0), 2 * frames)
    is_borne_out = abs(at - peak) <= 2 and envelopes[at] >= envelopes[frames]
    if is_borne_out and best > max(_SAME_WAVEFORM, 2**0.5 * unshifted):
        return lag
    return (peak - frames) * hop if 1 - envelopes[peak] < 0.7 * (1 - envelopes[frames]) else 0


def find_gain(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the dB by which `fake`, which is in line, has been turned up.

    It is 0 unless the two are alike but for their level, since a codec's own loss of energy is an
    error to be scored.
    """
    fake, real, hop = as_mono(fake), as_mono(real), round(_HOP * rate)
    if len(real) < 2 * _LEAST_FRAMES * hop or not fake.any():
        return 0.0
    if _correlations(_envelopes(fake, hop), _envelopes(real, hop), 0)[0] < 0.9:
        return 0.0
    peaks = [float(np.abs(x).max()) for x in (fake, real)]  # at full scale, no gate is in the way
    found, wanted = (
        loudness(x / peak, rate) + 20 * np.log10(peak)
        for x, peak in zip((fake, real), peaks, strict=True)
    )
    return float(found - wanted) if abs(found - wanted) > 2 else 0.0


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

"""Scores audio `fake` against `real`. A score is NaN where its metric gives none.

The audio is mono, except for `stereo_error`.
"""

import functools
import math
import warnings
from typing import Any

import numpy as np
import soxr
import torch

from hvdac.audio.signals import as_stereo
from hvdac.scores import spectral
from hvdac.torchkit.spectra import mel_filters, stft

_STEREO_BANDS = 20
_SEPARATION_DB = 20  # beyond which a source is heard at the very side, whatever the difference


def mel_distance(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the DAC paper's multi-scale mel distance."""
    if len(real) <= spectral.LONGEST_WINDOW // 2 or not real.any():
        return math.nan
    return float(spectral.mel_distance(torch.tensor(fake)[None], torch.tensor(real)[None], rate))


def stft_distance(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the DAC paper's multi-scale STFT distance."""
    if len(real) <= spectral.LONGEST_WINDOW // 2 or not real.any():
        return math.nan
    return float(spectral.stft_distance(torch.tensor(fake)[None], torch.tensor(real)[None]))


def si_sdr(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the scale-invariant SDR in dB, which is minus the package's `SISDRLoss`."""
    estimate, reference = (x - x.mean(dtype=np.float64) for x in (fake, real))
    if not reference.any():
        return math.nan
    target = reference * (estimate @ reference) / (reference @ reference)
    signal, noise = (x @ x + 1e-12 * (reference @ reference) for x in (target, estimate - target))
    return 10 * math.log10(signal / noise) if estimate.any() else math.nan


def stereo_error(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns how far the stereo image has moved, in dB. Mono audio counts as centred.

    In each mel band of each window of about 64 ms, it compares two level differences: left against
    right, which is a source's place, and mid against side, which is its width. The mean absolute
    error is weighted by the original's amplitude.
    """
    size = 2 ** round(math.log2(0.064 * rate))
    if real.shape[-1] < size or not real.any():
        return math.nan
    filters = mel_filters(rate, size, _STEREO_BANDS, torch.device("cpu"))

    def image(audio: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        left, right = stft(torch.tensor(as_stereo(audio, "The audio")), size)
        signals = torch.stack([left, left + right, right, left - right])
        first, second = (signals.abs().square().double() @ filters.double()).chunk(2)
        differences = 10 * ((first + 1e-30) / (second + 1e-30)).log10()  # [2, frames, bands]
        return differences.clamp(-_SEPARATION_DB, _SEPARATION_DB), (first + second)[0].sqrt()

    (found, _), (wanted, weights) = image(fake), image(real)
    return float(((found - wanted).abs().mean(0) * weights).sum() / weights.sum())


def stoi(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns the short-time objective intelligibility, from 0 to 1."""
    import pystoi  # resamples to 10 kHz itself

    if len(real) < 0.4 * rate or not real.any():  # it needs 30 frames of sound
        return math.nan
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough STFT frames")  # or it returns 1e-5
        try:
            return float(pystoi.stoi(real, fake, rate))
        except RuntimeWarning:
            return math.nan


def pesq(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns wide-band PESQ (ITU-T P.862.2), at 16 kHz."""
    import pesq

    if not (real.any() and fake.any()):
        return math.nan
    try:
        return float(pesq.pesq(16000, *(soxr.resample(x, rate, 16000) for x in (real, fake)), "wb"))
    except (pesq.NoUtterancesError, pesq.BufferTooShortError):
        return math.nan


def visqol(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns ViSQOL in audio mode, at 48 kHz, as in the DAC paper."""
    return _visqol(fake, real, rate, "audio", 48000)


def visqol_speech(fake: np.ndarray, real: np.ndarray, rate: int) -> float:
    """Returns ViSQOL in speech mode, at 16 kHz."""
    return _visqol(fake, real, rate, "speech", 16000)


def _visqol(fake: np.ndarray, real: np.ndarray, rate: int, mode: str, own_rate: int) -> float:
    if not (real.any() and fake.any()):
        return math.nan
    signals = (soxr.resample(x.astype(np.float64), rate, own_rate) for x in (real, fake))
    try:
        return float(_visqol_meter(mode).measure_from_arrays(*signals, own_rate).moslqo)
    except ValueError:  # too short for one patch
        return math.nan


@functools.cache
def _visqol_meter(mode: str) -> Any:
    from visqol import VisqolApi

    api = VisqolApi()
    # The library would choose speech mode's mapping to a score by what else is installed.
    api.create(mode=mode, use_lattice_model=False)
    return api

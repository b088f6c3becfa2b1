"""Scores mono audio `fake` against `real`. A score is NaN where its metric gives none."""

import functools
import importlib.util
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import soxr
import torch

from hvdac.scores import spectral
from hvdac.util.errors import UserError

_EXTRAS = {"pesq": "pesq", "visqol": "'visqol-python[accel]'"}  # module: what pip installs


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
    if not (real.any() and fake.any()):
        return math.nan
    signals = (soxr.resample(x.astype(np.float64), rate, 48000) for x in (real, fake))
    try:
        return float(_visqol().measure_from_arrays(*signals, 48000).moslqo)
    except ValueError:  # too short for one patch
        return math.nan


@functools.cache
def _visqol() -> Any:
    from visqol import VisqolApi

    api = VisqolApi()
    api.create(mode="audio")
    return api


SCORES: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    score.__name__: score for score in (mel_distance, stft_distance, si_sdr, stoi, pesq, visqol)
}


def choose_scores(asked: Sequence[str]) -> tuple[list[str], str | None]:
    """Returns the scores asked for, or else all that are installed and a notice of the others."""
    if unknown := [name for name in asked if name not in SCORES]:
        raise UserError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(SCORES)}.")
    names = [name for name in SCORES if name in asked or not asked]
    missing = [name for name in names if name in _EXTRAS and not importlib.util.find_spec(name)]
    cure = f"`pip install {' '.join(_EXTRAS[name] for name in missing)}`"
    if asked and missing:
        raise UserError(f"{missing[0]} is not installed. Run {cure}.")
    notice = f"For {' and '.join(missing)} too, run {cure}." if missing else None
    return [name for name in names if name not in missing], notice

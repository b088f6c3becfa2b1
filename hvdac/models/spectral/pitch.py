"""Estimates the pitch of short windows, by harmonic templates as in SWIPE' (Camacho, 2007).

A pitch is in octaves above 50 Hz. Every result is a continuous function of the audio, so rounding
cannot make it jump.
"""

import numpy as np
import torch
from torch import Tensor

from hvdac.torchkit.spectra import cached_constant

LOWEST = 50  # Hz
PITCHES = np.arange(168, dtype=np.float32) / 48  # the candidates, up to 558 Hz
WINDOW_SECONDS = 0.048  # which resolves the harmonics of a low voice
_HIGHEST_HARMONIC = 3000  # Hz
_SHARPNESS = 100  # of the softmax over the candidates
_VOICED_FROM = 0.25  # a correlation with the best template


def fft_size(window: int) -> int:
    """Returns the size to which a window is padded, so that a template's lobes span some bins."""
    return 2 * (window * 2 // 3)


def estimate_pitch(magnitude: Tensor, rate: int) -> tuple[Tensor, Tensor]:
    """Takes magnitudes [batch, frames, bins].

    Returns each candidate's probability [batch, frames, pitches], and how surely each frame is
    voiced, from 0 to 1, as [batch, frames, 1].
    """
    templates, density = _templates(rate, 2 * (int(magnitude.shape[2]) - 1), magnitude.device)
    low = magnitude[:, :, : len(templates)]
    correlations = low.sqrt() @ templates / (low @ density + 1e-6).sqrt()
    probabilities = (_SHARPNESS * correlations).softmax(2)
    best = (probabilities * correlations).sum(2, keepdim=True)
    return probabilities, torch.sigmoid(20 * (best - _VOICED_FROM))


@cached_constant
def _templates(rate: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the templates [bins, pitches], and the weight [bins, 1] of the ERB scale.

    A template has a lobe at the first harmonic and at each prime one, between two troughs. With
    the other harmonics too, it would fit half the pitch as well as the true one.
    """
    hertz = np.arange(_HIGHEST_HARMONIC * size // rate)[:, None] * rate / size
    harmonic = hertz / (LOWEST * 2**PITCHES)
    numbers = range(1, _HIGHEST_HARMONIC // LOWEST)
    distances = [abs(harmonic - n) for n in numbers if all(n % d for d in range(2, n))]
    lobes = sum((one < 0.25) / 2 + (one < 0.75) / 2 for one in distances)
    templates = lobes * np.cos(2 * np.pi * harmonic) / np.sqrt(hertz.clip(20))
    density = 1 / (hertz + 229)
    templates *= density / np.sqrt((templates.clip(0) ** 2 * density).sum(0))
    return torch.tensor(templates).float().to(device), torch.tensor(density).float().to(device)

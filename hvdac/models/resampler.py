"""Differentiable resampling."""

import math

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A Kaiser-windowed sinc that is close to soxr's filter, which the rest of hvdac resamples with.
_CUTOFF, _ZERO_CROSSINGS, _BETA = 0.956, 86, 12


class Resampler(nn.Module):
    """Resamples audio [batch, samples], by one strided convolution with a filter for each phase.

    Unlike torchaudio's and julius's, it works out no length in a tensor, so it can be replayed.
    """

    filters: Tensor

    def __init__(self, rate: int, new_rate: int) -> None:
        super().__init__()
        common = math.gcd(rate, new_rate)
        self._down, self._up = down, up = rate // common, new_rate // common
        cutoff = _CUTOFF * min(1, up / down)
        self._reach = reach = math.ceil(_ZERO_CROSSINGS / cutoff)
        offsets = np.arange(-reach, reach + down) - np.arange(up)[:, None] * down / up  # [up, taps]
        window = scipy.special.i0(_BETA * np.sqrt((1 - (offsets / reach) ** 2).clip(0)))
        filters = np.sinc(cutoff * offsets) * window * (abs(offsets) < reach)
        filters /= filters.sum(1, keepdims=True)
        self.register_buffer("filters", torch.tensor(filters[:, None]).float(), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        if self._up == self._down:
            return audio
        padded = F.pad(audio[:, None], (self._reach, self._reach + self._down))
        phases = F.conv1d(padded, self.filters, stride=self._down)  # [batch, up, samples / down]
        return phases.mT.flatten(1)[:, : round(audio.shape[1] * self._up / self._down)]

"""Spectra in fp32, and the paper's two spectral distances."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.data.spectra import mel_filters

_MEL_SCALES = tuple((32 * 2**i, 5 * 2**i) for i in range(7))  # window, bands
_FLOOR = 1e-5


@functools.cache
def _window(size: int, device: torch.device) -> Tensor:
    return torch.hann_window(size, dtype=torch.float64).float().to(device)


@functools.cache
def _filters(rate: int, size: int, bands: int, device: torch.device) -> Tensor:
    return torch.tensor(mel_filters(rate, size, bands).T, device=device).contiguous()


def spectrum(audio: Tensor, size: int) -> Tensor:
    """Hann windows at a hop of a quarter, with no padding: complex [batch, frames, bins]."""
    return torch.fft.rfft(audio.unfold(1, size, size // 4) * _window(size, audio.device))


def _magnitude(audio: Tensor, size: int) -> Tensor:
    return spectrum(F.pad(audio, (size // 2, size // 2), "reflect"), size).abs()


def mel_distance(fake: Tensor, real: Tensor, rate: int) -> Tensor:
    """Between audio [batch, samples]: the L1 distance of log10 mel spectra, over seven scales."""
    total = fake.new_zeros(())
    for size, bands in _MEL_SCALES:
        filters = _filters(rate, size, bands, fake.device)
        a, b = ((_magnitude(x, size) @ filters).clamp(_FLOOR).log10() for x in (fake, real))
        total = total + F.l1_loss(a, b)
    return total


def stft_distance(fake: Tensor, real: Tensor) -> Tensor:
    """The L1 distances of the magnitudes and of log10 of the powers, over two scales."""
    total = fake.new_zeros(())
    for size in (2048, 512):
        a, b = (_magnitude(x, size) for x in (fake, real))
        total += F.l1_loss(a, b) + 2 * F.l1_loss(a.clamp(_FLOOR).log10(), b.clamp(_FLOOR).log10())
    return total

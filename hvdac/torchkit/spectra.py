"""Short-time spectra in fp32."""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.data import spectra


@functools.cache
def _hann_window(size: int, device: torch.device) -> Tensor:
    return torch.hann_window(size, dtype=torch.float64).float().to(device)


@functools.cache
def mel_filters(rate: int, size: int, bands: int, device: torch.device) -> Tensor:
    """Returns Slaney's mel filters, as [bins, bands]."""
    return torch.tensor(spectra.mel_filters(rate, size, bands).T, device=device).contiguous()


def stft(audio: Tensor, size: int) -> Tensor:
    """Turns audio [..., samples] into complex [..., frames, bins].

    It uses Hann windows of `size` samples, a hop of a quarter of that, and no padding.
    """
    return torch.fft.rfft(audio.unfold(-1, size, size // 4) * _hann_window(size, audio.device))


def magnitudes(audio: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    """Yields the magnitudes [..., frames, bins] of `stft` at each size, with centred frames."""
    margin = max(sizes) // 2
    padded = F.pad(audio, (margin, margin), "reflect")  # which holds every shorter padding too
    for size in sizes:
        yield stft(padded.narrow(-1, margin - size // 2, audio.shape[-1] + size), size).abs()

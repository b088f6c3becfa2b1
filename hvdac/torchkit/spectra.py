"""Short-time spectra in fp32."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.audio import spectra

T = TypeVar("T")
_MOMENTUM = 0.9  # of Griffin-Lim


def cached_constant(make: Callable[..., T]) -> Callable[..., T]:
    """Caches a function's tensors. Those made within a stream's inference mode could not train."""
    return functools.cache(torch.inference_mode(False)(make))


@cached_constant
def hann_window(size: int, device: torch.device) -> Tensor:
    return torch.hann_window(size, dtype=torch.float64).float().to(device)


@cached_constant
def mel_filters(rate: int, size: int, bands: int, device: torch.device) -> Tensor:
    """Returns Slaney's mel filters, as [bins, bands]."""
    return torch.tensor(spectra.mel_filters(rate, size, bands).T, device=device).contiguous()


def stft(audio: Tensor, size: int) -> Tensor:
    """Turns audio [..., samples] into complex [..., frames, bins].

    It uses Hann windows of `size` samples, a hop of a quarter of that, and no padding.
    """
    return torch.fft.rfft(audio.unfold(-1, size, size // 4) * hann_window(size, audio.device))


def magnitudes(audio: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    """Yields the magnitudes [..., frames, bins] of `stft` at each size, with centred frames."""
    margin = max(sizes) // 2
    padded = F.pad(audio, (margin, margin), "reflect")  # which holds every shorter padding too
    for size in sizes:
        yield stft(padded.narrow(-1, margin - size // 2, audio.shape[-1] + size), size).abs()


class InvertibleStft:
    """An STFT with one frame for each `hop` samples, in Hann windows of `overlap` hops.

    Unlike `torch.istft`, its inverse never reads from the device, so a CUDA graph can hold it.
    """

    def __init__(self, hop: int, overlap: int) -> None:
        self.hop, self.size = hop, hop * overlap
        self.bins = self.size // 2 + 1
        self._margin = (self.size - hop) // 2

    def __call__(self, audio: Tensor) -> Tensor:
        """Turns audio [batch, frames * hop] into complex [batch, frames, bins]."""
        frames = F.pad(audio, (self._margin, self._margin)).unfold(-1, self.size, self.hop)
        return torch.fft.rfft(frames * hann_window(self.size, audio.device))

    def inverse(self, spectrum: Tensor) -> Tensor:
        """Returns the audio [batch, frames * hop] whose STFT is nearest to `spectrum`."""
        window = hann_window(self.size, spectrum.device)
        envelope = self._overlap_add(window.square().expand(1, spectrum.shape[1], -1))
        return self._overlap_add(torch.fft.irfft(spectrum, self.size) * window) / envelope

    def griffin_lim(self, magnitude: Tensor, iterations: int) -> Tensor:
        """Finds audio with about these magnitudes, by fast Griffin-Lim (Perraudin, 2013)."""
        # It starts from a pulse at the centre of each frame, whose phase is 0 and pi in turn.
        signs = 1 - 2 * (torch.arange(self.bins, device=magnitude.device) % 2)
        spectrum, previous = torch.complex(magnitude * signs, torch.zeros_like(magnitude)), None
        for _ in range(iterations):
            consistent = self(self.inverse(spectrum))
            ahead = consistent if previous is None else consistent.lerp(previous, -_MOMENTUM)
            spectrum, previous = magnitude * ahead.sgn(), consistent
        return self.inverse(spectrum)

    def _overlap_add(self, frames: Tensor) -> Tensor:
        parts = frames.split(self.hop, -1)  # each [batch, frames, hop]
        shifted = [F.pad(part, (0, 0, i, len(parts) - 1 - i)) for i, part in enumerate(parts)]
        return torch.stack(shifted).sum(0).flatten(1)[:, self._margin : -self._margin]

"""The ConvNeXt encoder and decoder that the spectral codecs share, and their losses."""

import torch
from torch import Tensor, nn

from hvdac.torchkit.device import autocast
from hvdac.torchkit.past import with_past
from hvdac.torchkit.spectra import mel_filters

KERNEL = 7  # frames
_FLOOR = 1e-5  # of a magnitude, before its logarithm
_COMPRESSION = 0.3  # the power of a magnitude that is about proportional to its loudness
_ENVELOPE_BANDS = 10, 40, 100


class ConvNeXtBlock(nn.Module):
    """A depthwise convolution and a small MLP, added to the input [batch, frames, width]."""

    def __init__(self, width: int, scale: float, causal: bool) -> None:
        super().__init__()
        self.causal, padding = causal, (0, 0 if causal else KERNEL // 2)
        # As a 2-D convolution it takes channels-last input as it is, which is much quicker.
        self.depthwise = nn.Conv2d(width, width, (1, KERNEL), padding=padding, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.scale = nn.Parameter(torch.full([width], scale))

    def forward(self, x: Tensor) -> Tensor:
        seen = with_past(x, KERNEL - 1) if self.causal else x
        mixed = self.depthwise(seen.mT[:, :, None])[:, :, 0].mT
        result: Tensor = x + self.scale * self.mlp(mixed)
        return result


def blocks_of(width: int, count: int, causal: bool = False) -> nn.Sequential:
    return nn.Sequential(*(ConvNeXtBlock(width, 1 / count, causal) for _ in range(count)))


class SpectralEncoder(nn.Module):
    """Turns features [batch, STFT frames, n] into latents [batch, width, frames].

    One frame has so many `inputs`, which are the features of all its STFT frames.
    """

    def __init__(self, inputs: int, width: int, blocks: int, causal: bool = False) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = blocks_of(width, blocks, causal)
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        x = self.embed(features.reshape(features.shape[0], -1, self.embed.in_features))
        latents: Tensor = self.norm(self.blocks(x)).mT
        return latents


def log_mel(magnitude: Tensor, rate: int, bands: int) -> Tensor:
    """Turns magnitudes [batch, frames, bins] into [batch, frames, bands]."""
    filters = mel_filters(rate, 2 * (int(magnitude.shape[2]) - 1), bands, magnitude.device)
    with autocast(magnitude.device, torch.float32):
        return (magnitude @ filters).clamp(_FLOOR).log()


def mel_features(magnitude: Tensor, rate: int, bands: int) -> Tensor:
    """Returns `log_mel`, scaled so that speech has about zero mean and unit variance."""
    return (log_mel(magnitude, rate, bands) + 4) / 2


def spectral_losses(log_magnitude: Tensor, real: Tensor, rate: int) -> dict[str, Tensor]:
    """Returns `magnitude`, which attends to loud harmonics, and `envelope`, to all bands."""
    compressed_error = (_COMPRESSION * log_magnitude).exp() - real**_COMPRESSION
    magnitude = log_magnitude.exp()
    errors = [log_magnitude - real.clamp(_FLOOR).log()]
    errors += [log_mel(magnitude, rate, n) - log_mel(real, rate, n) for n in _ENVELOPE_BANDS]
    return {
        "magnitude": compressed_error.square().mean((1, 2)),
        "envelope": torch.stack([error.abs().mean((1, 2)) for error in errors]).mean(0),
    }

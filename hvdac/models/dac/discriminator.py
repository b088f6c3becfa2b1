"""DAC's discriminators: one for each period, and a multi-band one for each FFT size.

Their parameters have the names and shapes of the `dac` package's `Discriminator`.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from hvdac.models.interfaces import Discriminator
from hvdac.models.losses import FftSize
from hvdac.torchkit.blocks import Sequential
from hvdac.torchkit.layers import NormedConv
from hvdac.torchkit.spectra import stft

_BAND_EDGES = 0, 0.1, 0.25, 0.5, 0.75, 1  # as shares of the frequency bins


class DacDiscriminator(Discriminator):
    """The multi-period and multi-band discriminators of the DAC paper."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        periods: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (2, 3, 5, 7, 11)
        fft_sizes: tuple[FftSize, ...] = (2048, 1024, 512)

    def __init__(self, config: Config, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        self.discriminators = nn.ModuleList(
            [*map(PeriodDiscriminator, config.periods), *map(BandDiscriminator, config.fft_sizes)]
        )

    def preprocess(self, audio: Tensor) -> Tensor:
        """Removes the DC offset, and scales the peak of all channels to 0.8."""
        audio = audio - audio.mean(-1, keepdim=True)
        peaks = audio.abs().flatten(1).max(1).values
        return 0.8 * audio / (peaks[:, None, None] + 1e-9)

    def scales(self) -> Sequence[nn.Module]:
        return list(self.discriminators)


class PeriodDiscriminator(nn.Module):
    """Judges every `period`-th sample, from each offset in turn."""

    def __init__(self, period: int) -> None:
        super().__init__()
        self.period = period
        widths = itertools.pairwise([1, 32, 128, 512, 1024, 1024])
        self.convs = nn.ModuleList(
            _layer(inputs, outputs, (5, 1), (stride, 1))
            for (inputs, outputs), stride in zip(widths, [3, 3, 3, 3, 1], strict=True)
        )
        self.conv_post = NormedConv(nn.Conv2d(1024, 1, (3, 1), padding=(1, 0)))

    def forward(self, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
        folded = audio.index_select(2, _by_offset(audio.shape[2], self.period, audio.device))
        # No layer mixes the offsets, so each is an example: [batch * period, 1, samples, 1].
        x = folded.unflatten(2, (self.period, -1)).flatten(0, 2)[:, None, :, None]
        features = []
        for layer in self.convs:
            x = layer(x)
            features.append(x)
        return self.conv_post(x).reshape(len(audio), -1), features


@functools.cache
def _by_offset(length: int, period: int, device: torch.device) -> Tensor:
    """Returns the places of each offset's samples in turn, reflected past the audio's end."""
    places = torch.arange(length + period - length % period, device=device).view(-1, period).T
    return places.minimum(2 * (length - 1) - places).flatten()


class BandDiscriminator(nn.Module):
    """Judges the complex spectrogram, with separate layers for each of five frequency bands."""

    def __init__(self, fft_size: int) -> None:
        super().__init__()
        self.fft_size = fft_size
        edges = [int(share * (fft_size // 2 + 1)) for share in _BAND_EDGES]
        self.band_widths = [high - low for low, high in itertools.pairwise(edges)]
        self.band_convs = nn.ModuleList(_band_layers() for _ in self.band_widths)
        self.conv_post = NormedConv(nn.Conv2d(32, 1, (3, 3), padding=(1, 1)))

    def forward(self, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
        hop = self.fft_size // 4
        edge = (self.fft_size - hop) // 2  # so that there is one frame for each hop
        padded = F.pad(audio, (edge, edge + -audio.shape[2] % hop), "reflect")
        spectrum = torch.view_as_real(stft(padded.flatten(0, 1), self.fft_size))
        bands = spectrum.movedim(-1, 1).split(self.band_widths, 3)  # [batch, 2, frames, bins]
        features, outputs = [], []
        for x, layers in zip(bands, self.band_convs, strict=True):
            for layer in layers.children():
                x = layer(x)
                features.append(x)
            outputs.append(x)
        return self.conv_post(torch.cat(outputs, 3)).reshape(len(audio), -1), features


def _band_layers() -> nn.ModuleList:
    return nn.ModuleList(
        [
            _layer(2, 32, (3, 9), (1, 1)),
            *(_layer(32, 32, (3, 9), (1, 2)) for _ in range(3)),
            _layer(32, 32, (3, 3), (1, 1)),
        ]
    )


def _layer(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int]
) -> Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel[0] // 2, kernel[1] // 2))
    return Sequential(NormedConv(conv), nn.LeakyReLU(0.1))

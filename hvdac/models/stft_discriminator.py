"""The multi-scale STFT discriminator, after EnCodec (Défossez et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hvdac.models.interfaces import Discriminator
from hvdac.models.losses import FftSizes
from hvdac.torchkit.blocks import Sequential
from hvdac.torchkit.layers import NormedConv
from hvdac.torchkit.spectra import stft
from hvdac.util.settings import Repeats


class MultiScaleStftDiscriminator(Discriminator):
    """Judges the complex spectrogram at each of several window sizes."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        fft_sizes: FftSizes = (2048, 1024, 512, 256, 128)
        channels: Repeats = 32

    def __init__(self, config: Config, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        self.discriminators = nn.ModuleList(
            _Scale(size, config.channels) for size in config.fft_sizes
        )

    def scales(self) -> Sequence[nn.Module]:
        return list(self.discriminators)


class _Scale(nn.Module):
    """Its middle layers are dilated in time, and each halves the frequency bins."""

    def __init__(self, fft_size: int, channels: int) -> None:
        super().__init__()
        self.fft_size = fft_size
        convs = [nn.Conv2d(2, channels, (3, 9), padding=(1, 4))]
        for dilation in (1, 2, 4):
            convs.append(
                nn.Conv2d(channels, channels, (3, 9), (1, 2), (dilation, 4), (dilation, 1))
            )
        convs.append(nn.Conv2d(channels, channels, (3, 3), padding=(1, 1)))
        self.convs = nn.ModuleList(Sequential(NormedConv(c), nn.LeakyReLU(0.2)) for c in convs)
        self.conv_post = NormedConv(nn.Conv2d(channels, 1, (3, 3), padding=(1, 1)))

    def forward(self, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
        window_norm = (3 * self.fft_size / 8) ** 0.5  # of a Hann window
        spectrum = stft(audio.flatten(0, 1) / window_norm, self.fft_size)
        x = torch.view_as_real(spectrum).movedim(-1, 1)  # [batch, 2, frames, bins]
        features = []
        for layer in self.convs:
            x = layer(x)
            features.append(x)
        return self.conv_post(x).reshape(len(audio), -1), features

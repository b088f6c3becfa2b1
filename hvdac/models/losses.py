"""The built-in reconstruction losses."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hvdac.models.interfaces import Batch, CodecOutput, Loss
from hvdac.scores import spectral
from hvdac.util.settings import Width

FftSize = Annotated[int, Field(ge=32, le=65536, multiple_of=4)]
FftSizes = Annotated[tuple[FftSize, ...], Field(min_length=1)]


def with_mid_and_side(audio: Tensor) -> Tensor:
    """Turns stereo [batch, 2, samples] into left, right, mid and side. Mono stays as it is.

    The magnitudes of left and right do not show the phase between them, and those of mid and side
    do not tell left from right.
    """
    if audio.shape[1] == 1:
        return audio
    left, right = audio.unbind(1)
    return torch.stack([left, right, (left + right) / 2, (left - right) / 2], 1)


class MelLoss(Loss):
    """The multi-scale mel loss of the DAC paper."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        fft_sizes: FftSizes = spectral.MEL_WINDOWS
        bands: tuple[Width, ...] = spectral.MEL_BANDS

        def __post_init__(self) -> None:
            if len(self.fft_sizes) != len(self.bands):
                raise ValueError("give one number of bands for each of the fft_sizes")

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        sizes, bands = self.config.fft_sizes, self.config.bands
        fake, real = with_mid_and_side(output.audio), with_mid_and_side(batch.audio)
        return spectral.mel_distance(fake, real, self.sample_rate, sizes, bands)


class StftLoss(Loss):
    """The multi-scale STFT loss: L1 distances between magnitudes and between log powers."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        fft_sizes: FftSizes = spectral.STFT_WINDOWS

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        fake, real = with_mid_and_side(output.audio), with_mid_and_side(batch.audio)
        return spectral.stft_distance(fake, real, self.config.fft_sizes)


class WaveformLoss(Loss):
    """The L1 distance between the waveforms."""

    replayable = True

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        return (output.audio - batch.audio).abs().mean((1, 2))

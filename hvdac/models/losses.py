"""The built-in reconstruction losses."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from hvdac.models.interfaces import Batch, CodecOutput, Loss
from hvdac.scores import spectral
from hvdac.util.settings import Count

FftSize = Annotated[int, Field(ge=32, multiple_of=4)]
FftSizes = Annotated[tuple[FftSize, ...], Field(min_length=1)]


class MelLoss(Loss):
    """The multi-scale mel loss of the DAC paper."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        fft_sizes: FftSizes = spectral.MEL_WINDOWS
        bands: tuple[Count, ...] = spectral.MEL_BANDS

        def __post_init__(self) -> None:
            if len(self.fft_sizes) != len(self.bands):
                raise ValueError("give one number of bands for each of the fft_sizes")

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        sizes, bands = self.config.fft_sizes, self.config.bands
        return spectral.mel_distance(output.audio, batch.audio, self.sample_rate, sizes, bands)


class StftLoss(Loss):
    """The multi-scale STFT loss: L1 distances between magnitudes and between log powers."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        fft_sizes: FftSizes = spectral.STFT_WINDOWS

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        return spectral.stft_distance(output.audio, batch.audio, self.config.fft_sizes)


class WaveformLoss(Loss):
    """The L1 distance between the waveforms."""

    replayable = True

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        return (output.audio - batch.audio).abs().mean((1, 2))

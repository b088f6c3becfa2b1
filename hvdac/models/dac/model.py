"""The Descript Audio Codec (Kumar et al., 2023).

Its parameters have the names and shapes of the `dac` package's `DAC`, which the tests compare it
with, forward and backward.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import nn

from hvdac.models.conv.codecs import RvqCodec
from hvdac.models.conv.config import CodebookSize, RvqConfig, Strides
from hvdac.util.settings import Repeats, SampleRate, Width


@dataclass(frozen=True)
class DacConfig:
    """The arguments of the package's `DAC`. The defaults are the paper's model at 44.1 kHz."""

    sample_rate: SampleRate = 44100
    encoder_dim: Width = 64
    encoder_rates: Strides = (2, 4, 8, 8)
    latent_dim: Width | None = None
    decoder_dim: Width = 1536
    decoder_rates: Strides = (8, 8, 4, 2)
    n_codebooks: Repeats = 9
    codebook_size: CodebookSize = 1024
    codebook_dim: Width = 8

    def __post_init__(self) -> None:
        self.as_rvq()  # which checks the sizes

    def as_rvq(self) -> RvqConfig:
        """Returns the same model as settings of the convolutional codec."""
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(DacConfig)}
        return RvqConfig(**own, output_padding=False)

    def latent_width(self) -> int:
        """Returns `latent_dim`, which is by default the width of the encoder's last block."""
        return self.as_rvq().latent_width()


class DAC(RvqCodec):
    """The Descript Audio Codec: an `encoder`, a residual `quantizer` and a `decoder`.

    A subclass may replace any layer of the encoder or the decoder with any torch module that takes
    and returns [batch, channels, time].
    """

    Config = DacConfig
    replayable = True

    def __init__(self, config: DacConfig) -> None:
        super().__init__(config, config.as_rvq())
        # The package draws these too, and weight norm then discards them. Drawing them keeps the
        # models that are built next, from the same seed, equal to the package's.
        for layer in self._convolutions():
            nn.init.trunc_normal_(torch.empty(layer.weight_v.shape), std=0.02)

"""The Descript Audio Codec (Kumar et al., 2023).

Its parameters have the names and shapes of the `dac` package's `DAC`, which the tests compare it
with, forward and backward.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.models.quantizer import ResidualQuantizer
from hvdac.torchkit.blocks import Block, Residual, Sequential
from hvdac.torchkit.layers import NormedConv, Snake
from hvdac.util.settings import Count, SampleRate

_Strides = Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)]


@dataclass(frozen=True)
class DacConfig:
    """The arguments of the package's `DAC`. The defaults are the paper's model at 44.1 kHz."""

    sample_rate: SampleRate = 44100
    encoder_dim: Count = 64
    encoder_rates: _Strides = (2, 4, 8, 8)
    latent_dim: Count | None = None
    decoder_dim: Count = 1536
    decoder_rates: _Strides = (8, 8, 4, 2)
    n_codebooks: Count = 9
    codebook_size: Annotated[int, Field(ge=2, le=65536)] = 1024
    codebook_dim: Count = 8

    def __post_init__(self) -> None:
        if math.prod(self.decoder_rates) != math.prod(self.encoder_rates):
            raise ValueError(
                f"decoder_rates must undo encoder_rates, as {list(self.encoder_rates[::-1])}"
            )
        if self.decoder_dim < 2 ** len(self.decoder_rates):
            raise ValueError("decoder_dim is too small to be halved at each stride")

    def latent_width(self) -> int:
        """Returns `latent_dim`, which is by default the width of the encoder's last block."""
        return self.latent_dim or self.encoder_dim * 2 ** len(self.encoder_rates)


class DAC(Codec):
    """The Descript Audio Codec: an `encoder`, a residual `quantizer` and a `decoder`.

    A subclass may replace any layer of the encoder or the decoder with any torch module that takes
    and returns [batch, channels, time].
    """

    Config = DacConfig
    loss_weights: ClassVar = {"commitment": 0.25, "codebook": 1.0}
    scalable = True
    replayable = True

    def __init__(self, config: DacConfig) -> None:
        super().__init__(config)
        self.hop_length = math.prod(config.encoder_rates)
        self.codebook_sizes = (config.codebook_size,) * config.n_codebooks
        self.encoder = Encoder(config)
        self.quantizer = ResidualQuantizer(
            config.latent_width(), config.n_codebooks, config.codebook_size, config.codebook_dim
        )
        self.decoder = Decoder(config)
        for layer in self.modules():
            if isinstance(layer, NormedConv) and not layer.transposed:
                nn.init.zeros_(layer.bias)
                # The package draws these too, and weight norm then discards them. Drawing them
                # keeps the models that are built next, from the same seed, equal to the package's.
                nn.init.trunc_normal_(torch.empty(layer.weight_v.shape), std=0.02)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        quantized = self.quantizer(self.encoder(audio), draws.get("codebooks"))
        return CodecOutput(
            audio=self._synthesise(quantized.latents),
            codes=quantized.codes,
            losses={"commitment": quantized.commitment_loss, "codebook": quantized.codebook_loss},
            latents=quantized.latents,
            queries=quantized.queries,
        )

    def encode(self, audio: Tensor) -> Tensor:
        codes: Tensor = self.quantizer(self.encoder(audio)).codes
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        return self._synthesise(self.quantizer.decode(codes))

    def _synthesise(self, latents: Tensor) -> Tensor:
        """Runs the decoder. The last few samples, which an odd stride loses, are zeros."""
        audio = self.decoder(latents)
        missing = latents.shape[2] * self.hop_length - audio.shape[2]
        return F.pad(audio, (0, missing)) if missing else audio

    def padded_length(self, samples: int) -> int:
        """Returns a length at which the samples that odd strides lose lie in the padding."""
        lost = 0
        for stride in self.config.decoder_rates:
            lost = lost * stride + stride % 2
        return super().padded_length(samples + lost)

    def codebooks(self) -> Sequence[Tensor]:
        return [stage.codebook.weight for stage in self.quantizer.stages()]

    def receptive_field(self) -> int | None:
        """Adds up the reach of the convolutions, or returns None if a subclass has changes."""
        has_own_code = type(self).encode is not DAC.encode or type(self).decode is not DAC.decode
        has_own_parts = len(self._modules) > 3 or type(self.quantizer) is not ResidualQuantizer
        if has_own_code or has_own_parts:
            return None
        reaches = []
        for part, step in ((self.encoder, 1), (self.decoder, self.hop_length)):
            reach = 0  # `step` is the number of samples between a layer's inputs
            for layer in part.modules():
                if type(layer) not in _LOCAL_LAYERS:
                    return None
                if isinstance(layer, NormedConv) and layer.transposed:
                    reach, step = reach + 2 * step, step // layer.stride[0]
                elif isinstance(layer, NormedConv):
                    span = (layer.kernel_size[0] - 1) * layer.dilation[0]
                    reach += step * (span if layer.stride[0] > 1 else span // 2)
                    step *= layer.stride[0]
            reaches.append(reach)
        return max(reaches)


class Encoder(Block):
    """Turns audio [batch, 1, samples] into latents [batch, latent_dim, frames]."""

    def __init__(self, config: DacConfig) -> None:
        width = config.encoder_dim
        layers: list[nn.Module] = [_conv(1, width, 7)]
        for stride in config.encoder_rates:
            units = _residual_units(width)
            down = nn.Conv1d(width, 2 * width, 2 * stride, stride, math.ceil(stride / 2))
            layers.append(Block(*units, Snake(width), NormedConv(down)))
            width *= 2
        super().__init__(*layers, Snake(width), _conv(width, config.latent_width(), 3))


class Decoder(nn.Module):
    """Turns latents [batch, latent_dim, frames] into audio [batch, 1, samples]."""

    def __init__(self, config: DacConfig) -> None:
        super().__init__()
        width = config.decoder_dim
        layers: list[nn.Module] = [_conv(config.latent_width(), width, 7)]
        for stride in config.decoder_rates:
            up = nn.ConvTranspose1d(width, width // 2, 2 * stride, stride, math.ceil(stride / 2))
            layers.append(Block(Snake(width), NormedConv(up), *_residual_units(width // 2)))
            width //= 2
        self.model = Sequential(*layers, Snake(width), _conv(width, 1, 7), nn.Tanh())

    def forward(self, latents: Tensor) -> Tensor:
        return self.model(latents)


_LOCAL_LAYERS = Encoder, Decoder, Block, Sequential, Residual, NormedConv, Snake, nn.Tanh


def residual_unit(width: int, dilation: int) -> Residual:
    """Returns a dilated convolution and a pointwise one, each after a Snake, plus their input."""
    dilated, pointwise = _conv(width, width, 7, dilation), _conv(width, width, 1)
    return Residual(Snake(width), dilated, Snake(width), pointwise)


def _residual_units(width: int) -> list[Residual]:
    return [residual_unit(width, dilation) for dilation in (1, 3, 9)]


def _conv(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> NormedConv:
    """Returns a convolution that keeps the length."""
    return NormedConv(nn.Conv1d(inputs, outputs, kernel, 1, kernel // 2 * dilation, dilation))

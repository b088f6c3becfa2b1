"""The settings of the convolutional codec: those of its layers, and those of each bottleneck."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from hvdac.models.conv.attention import HEAD_WIDTH
from hvdac.util.settings import Repeats, SampleRate, Width, check_parameters

Strides = Annotated[
    tuple[Annotated[int, Field(ge=2, le=1024)], ...], Field(min_length=1, max_length=16)
]
CodebookSize = Annotated[int, Field(ge=2, le=65536)]

_LONGEST_FRAME = 1 << 17  # samples


@dataclass(frozen=True)
class ConvConfig:
    """The encoder and the decoder. The defaults are the layers of DAC at 44.1 kHz."""

    sample_rate: SampleRate = 44100
    output_rate: SampleRate | None = None  # the decoder's, if it is a multiple of `sample_rate`
    audio_channels: Literal[1, 2] = 1
    channelwise: bool = False  # whether one mono encoder and decoder take left and right in turn
    encoder_dim: Width = 64
    encoder_rates: Strides = (2, 4, 8, 8)
    encoder_widths: tuple[Width, ...] = ()  # after each stride; by default each doubles the last
    decoder_dim: Width = 1536
    decoder_rates: Strides = (8, 8, 4, 2)
    decoder_widths: tuple[Width, ...] = ()  # after each stride; by default each halves the last
    causal: bool = False
    depthwise: bool = False
    noise: bool = False
    attention_window: Width | None = None  # in frames
    activation: Literal["snake", "snake_beta"] = "snake"
    encoder_head: Literal["dac", "snac", "voxcpm"] = "dac"
    decoder_head: Literal["tanh", "linear"] = "tanh"
    output_padding: bool = True  # without it, each odd stride of the decoder loses a sample

    def __post_init__(self) -> None:
        if (self.output_rate or 0) % self.sample_rate:
            raise ValueError(f"output_rate must be a multiple of sample_rate, {self.sample_rate}")
        if math.prod(self.decoder_rates) != math.prod(self.encoder_rates) * self.upsampling():
            more = [self.upsampling()] if self.upsampling() > 1 else []
            wanted = [*self.encoder_rates[::-1], *more]
            raise ValueError(f"decoder_rates must undo encoder_rates, as {wanted}")
        for side, widths, rates in (
            ("encoder", self.encoder_widths, self.encoder_rates),
            ("decoder", self.decoder_widths, self.decoder_rates),
        ):
            if widths and len(widths) != len(rates):
                raise ValueError(f"give one of {side}_widths for each of the {side}_rates")
        if not self.decoder_channels()[-1]:
            raise ValueError("decoder_dim is too small to be halved at each stride")
        if self.channelwise and self.audio_channels != 2:
            raise ValueError("channelwise is for stereo. Set audio_channels to 2, or leave it out")
        self._check_size()
        if self.attention_window and self.causal:
            raise ValueError("attention looks ahead in its window. Set attention_window to null")
        attended = self.encoder_channels()[-1], self.decoder_dim
        if self.attention_window and any(width % HEAD_WIDTH for width in attended):
            raise ValueError(
                f"attention_window needs decoder_dim and the encoder's last width to be multiples "
                f"of {HEAD_WIDTH}"
            )

    def _check_size(self) -> None:
        if math.prod(self.decoder_rates) > _LONGEST_FRAME:
            raise ValueError(
                f"the strides make a frame longer than the limit of {_LONGEST_FRAME:,}"
            )
        estimate, units = 0, 3 if self.depthwise else 24
        for widths, strides in (
            (self.encoder_channels(), self.encoder_rates),
            (self.decoder_channels(), self.decoder_rates),
        ):
            for (a, b), stride in zip(itertools.pairwise(widths), strides, strict=True):
                estimate += 2 * stride * a * b + units * min(a, b) ** 2
        check_parameters(estimate)

    def _check_latents(self, width: int) -> None:
        if self.channelwise and width % 2:
            raise ValueError(
                f"channelwise gives half of the latent dimensions to each channel, and there are "
                f"{width}. Make their number even"
            )

    def upsampling(self) -> int:
        """Returns how many samples the decoder writes for each that the encoder reads."""
        return (self.output_rate or self.sample_rate) // self.sample_rate

    def encoder_channels(self) -> Sequence[int]:
        """Returns the encoder's width before its first stride, and after each."""
        doubled = [self.encoder_dim * 2 ** (i + 1) for i in range(len(self.encoder_rates))]
        return [self.encoder_dim, *(self.encoder_widths or doubled)]

    def decoder_channels(self) -> Sequence[int]:
        """Returns the decoder's width before its first stride, and after each."""
        halved = [self.decoder_dim // 2 ** (i + 1) for i in range(len(self.decoder_rates))]
        return [self.decoder_dim, *(self.decoder_widths or halved)]


@dataclass(frozen=True)
class RvqConfig(ConvConfig):
    """With a residual vector quantizer."""

    latent_dim: Width | None = None  # by default, the encoder's last width
    n_codebooks: Repeats = 9
    codebook_size: CodebookSize = 1024
    codebook_dim: Width = 8
    codebook_strides: tuple[Repeats, ...] = ()  # the frames that share each codebook's code
    split_quantizer: bool = False  # whether the first codebook stands beside the residual ones

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.codebook_strides and len(self.codebook_strides) != self.n_codebooks:
            raise ValueError(
                f"give one of codebook_strides for each codebook, or set n_codebooks to "
                f"{len(self.codebook_strides)}"
            )
        self._check_latents(self.latent_width())
        rows = self.codebook_size + 2 * self.latent_width()
        check_parameters(self.n_codebooks * rows * self.codebook_dim)

    def latent_width(self) -> int:
        return self.latent_dim or self.encoder_channels()[-1]


@dataclass(frozen=True)
class FsqConfig(ConvConfig):
    """With finite scalar quantization."""

    n_codebooks: Repeats = 8
    levels: Strides = (8, 5, 5, 5)  # of each dimension of one codebook

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_latents(len(self.levels) * self.n_codebooks)
        if math.prod(self.levels) > 65536:
            raise ValueError("the product of levels is above 65,536. Raise n_codebooks instead")


@dataclass(frozen=True)
class VaeConfig(ConvConfig):
    """With the Gaussian posterior of a VAE."""

    latent_dim: Width = 64
    scale: Literal["log_variance", "softplus"] = "log_variance"  # what the encoder predicts

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_latents(self.latent_dim)

"""The source-filter decoder for the codes of another codec, which is called its original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from hvdac.models.conv.config import CodebookSize
from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.models.spectral.source_filter import DecoderSizes, SourceFilterCodec, SourceFilterDecoder
from hvdac.util.errors import UserError
from hvdac.util.settings import Count, Repeats, SampleRate, Whole, Width, check_parameters

TYPE = "new-decoder"
ONLY_FROM_CODES = "A new decoder learns only from stored codes. Use the preset decoder-new."
PLACE = "original_source", "original_step"  # settings that may change when the original moves
_HOP_SECONDS = 0.008


@dataclass(frozen=True)
class Original:
    """What the decoder knows of the codec whose codes it takes. `--init` fills this in."""

    encoder: str = ""  # its `encoder_digest`
    hop_length: Annotated[int, Field(ge=1, le=65536)] = 480
    frame_multiple: Repeats = 1
    codebook_sizes: tuple[CodebookSize, ...] = ()
    codebook_strides: tuple[Repeats, ...] = ()
    scalable: bool = False
    latent_dim: Width = 64  # of a code's vector, or of a VAE's frame
    has_codebooks: bool = True  # whether those vectors are its own, or else are learned
    latency: Count | None = None  # of its encoder, if that is causal


@dataclass(frozen=True)
class NewDecoderConfig(DecoderSizes):
    sample_rate: SampleRate = 24000
    output_rate: SampleRate | None = None
    audio_channels: Literal[1, 2] = 1
    original: Original = Original()
    original_source: str = ""  # its hub name or its path
    original_step: Whole | None = None  # if that is a run's folder
    n_codebooks: Whole = 0  # the first so many of the original's, which the decoder takes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameters(
            sum(self.original.codebook_sizes[: self.n_codebooks]) * self.original.latent_dim
        )


class NewDecoder(SourceFilterCodec):
    """The `vectors` of the original's codes, an `embed` layer, and a source-filter `decoder`."""

    Config = NewDecoderConfig
    replayable = True
    first_rows: Tensor  # [codebooks, 1]: where each codebook starts among the `vectors`

    def __init__(self, config: NewDecoderConfig) -> None:
        super().__init__(config)
        own, sizes = config.original, config.original.codebook_sizes[: config.n_codebooks]
        self.hop_length, self.frame_multiple = own.hop_length, own.frame_multiple
        self.codebook_sizes, self.codebook_strides = sizes, own.codebook_strides[: len(sizes)]
        self.latent_dim, vars(self)["scalable"] = own.latent_dim, own.scalable
        if sizes:
            self.vectors = nn.Embedding(sum(sizes), own.latent_dim)
            self.register_buffer(
                "first_rows", torch.tensor([0, *sizes[:-1]]).cumsum(0)[:, None], False
            )
        self.embed = nn.Linear(own.latent_dim, config.width)
        frame = own.hop_length * self.output_rate // self.sample_rate
        hops = (hop for hop in range(1, frame + 1) if not frame % hop)
        hop = min(hops, key=lambda one: abs(one - _HOP_SECONDS * self.output_rate))
        self.decoder = SourceFilterDecoder(
            config, self.output_rate, hop, frame // hop, self.audio_channels
        )
        self._original: list[Codec] = []  # in a list, so that it is no part of this module

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        raise UserError(ONLY_FROM_CODES)

    def encode(self, audio: Tensor) -> Tensor:
        if not (original := self.original()):
            raise UserError(
                "A new decoder has no encoder. Use `encode` of what hvdac.load returns."
            )
        return original.encode(audio)[:, : self.code_width()]

    def original(self) -> Codec | None:
        """Returns the codec that encodes for this one, once it has been loaded."""
        return self._original[0] if self._original else None

    def set_original(self, codec: Codec) -> None:
        self._original = [codec]

    def to_latents(self, codes: Tensor, kept: Tensor | None = None) -> Tensor:
        if not self.codebook_sizes:
            latents: Tensor = self.embed(codes.mT).mT
            return latents
        codes = codes[:, : len(self.codebook_sizes)]  # the original may have given more
        parts = self.vectors(codes + self.first_rows[: codes.shape[1]])
        if kept is not None:
            used = torch.arange(codes.shape[1], device=codes.device) < kept[:, None]
            parts = parts * used[:, :, None, None]
        latents = self.embed(parts.sum(1)).mT
        return latents

    def decoder_parts(self) -> Sequence[str]:
        is_learned = self.codebook_sizes and not self.config.original.has_codebooks
        return ["decoder", "embed", *(["vectors"] if is_learned else [])]

    def latency(self) -> int | None:
        latency: int | None = self.config.original.latency
        return latency

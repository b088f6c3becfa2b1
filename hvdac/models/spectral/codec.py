"""The spectral codec that sees both ways.

The encoder reads log-mel frames, the quantizer is DAC's, and the decoder predicts a short-time
spectrum for an inverse STFT, as Vocos does (Siuzdak, 2023).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from hvdac.models.conv.config import CodebookSize
from hvdac.models.interfaces import Batch, Codec, CodecOutput, CodeWindow
from hvdac.models.quantizer import ResidualQuantizer
from hvdac.models.spectral.networks import (
    KERNEL,
    SpectralEncoder,
    blocks_of,
    mel_features,
    spectral_losses,
)
from hvdac.torchkit.device import autocast
from hvdac.torchkit.spectra import InvertibleStft
from hvdac.util.errors import UserError
from hvdac.util.settings import Repeats, SampleRate, Whole, Width, check_parameters

_OVERLAP = 4  # windows that cover each sample
_LARGEST_LOG_MAGNITUDE = 7  # more than audio within full scale has


@dataclass(frozen=True)
class SpectralSizes:
    """The settings of both spectral codecs. The defaults are the full-size model at 24 kHz."""

    sample_rate: SampleRate = 24000
    stft_hop: Annotated[int, Field(ge=64, le=16384, multiple_of=2)] = 240  # a quarter of a window
    stride: Repeats = 2  # STFT frames in one frame of codes
    mel_bands: Width = 160
    width: Width = 512
    encoder_blocks: Repeats = 8
    decoder_blocks: Repeats = 12
    n_codebooks: Repeats = 8
    codebook_size: CodebookSize = 1024
    codebook_dim: Width = 8
    split_quantizer: bool = False  # whether the first codebook stands beside the residual ones
    output_rate: SampleRate | None = None  # the decoder's, if it is a multiple of `sample_rate`

    def __post_init__(self) -> None:
        if (self.output_rate or 0) % self.sample_rate:
            raise ValueError("output_rate must be a multiple of sample_rate")
        layers = 4 * (self.encoder_blocks + self.decoder_blocks) + 2 * self.stride
        check_parameters(layers * self.width * max(self.width, self.mel_bands))
        check_parameters(self.n_codebooks * self.codebook_size * self.codebook_dim)

    def quantizer(self) -> ResidualQuantizer:
        sizes = self.n_codebooks, self.codebook_size, self.codebook_dim
        return ResidualQuantizer(self.width, *sizes, split=self.split_quantizer)

    def check_rates_agree(self) -> None:
        """Refuses to train the whole codec at two rates: its losses need the higher's original."""
        if self.output_rate not in (None, self.sample_rate):
            raise UserError(
                "A spectral decoder with a higher rate learns only from stored codes. Train the "
                "codec without model.output_rate, and then give from_codes.output_rate."
            )


@dataclass(frozen=True)
class SpectralConfig(SpectralSizes):
    # The iterations that find the phase. With 0, the decoder predicts it.
    griffin_lim: Annotated[Whole, Field(le=1024)] = 0


class SpectralCodec(Codec):
    """A spectral `encoder`, a residual `quantizer`, and a `decoder` with an inverse STFT."""

    Config = SpectralConfig
    loss_weights: ClassVar = {
        "commitment": 0.25,
        "codebook": 1.0,
        "magnitude": 50.0,
        "envelope": 20.0,
    }
    scalable = True
    replayable = True

    def __init__(self, config: SpectralConfig) -> None:
        super().__init__(config)
        self.hop_length = config.stft_hop * config.stride
        self.codebook_sizes = (config.codebook_size,) * config.n_codebooks
        self.upsampling = self.output_rate // self.sample_rate
        self.stft = InvertibleStft(config.stft_hop, _OVERLAP)
        self.output_stft = InvertibleStft(config.stft_hop * self.upsampling, _OVERLAP)
        inputs = config.stride * config.mel_bands
        self.encoder = SpectralEncoder(inputs, config.width, config.encoder_blocks)
        self.latent_dim = config.width
        self.quantizer = config.quantizer()
        self.decoder = SpectralDecoder(config, self.output_stft.bins)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        self.config.check_rates_agree()
        spectrum = self.stft(audio[:, 0])
        real = spectrum.abs()
        quantized = self.quantizer(self._latents(real), draws.get("codebooks"))
        log_magnitude, phase = self.decoder(quantized.latents)
        stand_in = spectrum if self.training else None
        reconstruction = self._synthesise(log_magnitude, phase, stand_in)
        return quantized.output(
            reconstruction, spectral_losses(log_magnitude, real, self.output_rate)
        )

    def forward_from_codes(self, batch: Batch, window: CodeWindow) -> CodecOutput:
        if type(self) is not SpectralCodec:
            return super().forward_from_codes(batch, window)
        latents = self.quantizer.decode(window.codes, batch.draws["codebooks"])
        log_magnitude, phase = self.decoder(latents)
        own = window.excerpts(log_magnitude.mT, self.config.stride).mT
        per_frame, stft = self.hop_length * self.upsampling, self.output_stft
        missing = window.frames * per_frame - batch.audio.shape[2]
        spectrum = stft(nn.functional.pad(batch.audio[:, 0], (0, missing)))
        if phase is None:
            audio = self._synthesise(own, None, spectrum)
        else:
            audio = window.excerpts(self._synthesise(log_magnitude, phase), per_frame)
        # The windows at either end of the original reach past the excerpt, into zeros.
        inner = slice(_OVERLAP // 2, batch.audio.shape[2] // stft.hop - _OVERLAP // 2)
        losses = spectral_losses(own[:, inner], spectrum[:, inner].abs(), self.output_rate)
        return CodecOutput(audio, window.excerpts(window.codes), losses, window.excerpts(latents))

    def encode(self, audio: Tensor) -> Tensor:
        return self.quantizer.encode(self._latents(self.stft(audio[:, 0]).abs()))

    def decode(self, codes: Tensor) -> Tensor:
        return self._synthesise(*self.decoder(self.quantizer.decode(codes)))

    def codebooks(self) -> Sequence[Tensor]:
        return [stage.codebook.weight for stage in self.quantizer.stages()]

    def receptive_field(self) -> int | None:
        if type(self) is not SpectralCodec:
            return None
        config = self.config
        frames = KERNEL // 2 * max(config.encoder_blocks, config.decoder_blocks) + 1
        return int(frames * self.hop_length + (config.griffin_lim + 1) * self.stft.size)

    def decoder_reach(self) -> tuple[int | None, int | None]:
        frames = KERNEL // 2 * self.config.decoder_blocks + _OVERLAP
        return (frames, frames) if type(self) is SpectralCodec else (None, None)

    def latency(self) -> int | None:
        if type(self) is not SpectralCodec:
            return None
        config = self.config
        frames = 1 + KERNEL // 2 * (config.encoder_blocks + config.decoder_blocks)
        return int(
            frames * self.hop_length + (config.griffin_lim + 1) * (_OVERLAP - 1) * self.stft.hop
        )

    def _latents(self, magnitude: Tensor) -> Tensor:
        latents: Tensor = self.encoder(
            mel_features(magnitude, self.sample_rate, self.config.mel_bands)
        )
        return latents

    def _synthesise(
        self, log_magnitude: Tensor, phase: Tensor | None, original: Tensor | None = None
    ) -> Tensor:
        magnitude = log_magnitude.exp()
        if phase is None and original is not None:
            # In training, Griffin-Lim would take longer than the rest of the step, and pass on no
            # useful gradient. The original spectrum's phase stands in for the one that it finds.
            return self.output_stft.inverse(magnitude * original.sgn())[:, None]
        if phase is None:
            return self.output_stft.griffin_lim(magnitude, self.config.griffin_lim)[:, None]
        spectrum = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
        return self.output_stft.inverse(spectrum)[:, None]


class SpectralDecoder(nn.Module):
    """Turns latents into log magnitudes and any phases, each fp32 [batch, STFT frames, bins]."""

    def __init__(self, config: SpectralConfig, bins: int) -> None:
        super().__init__()
        self.blocks = blocks_of(config.width, config.decoder_blocks)
        self.upsample = nn.Linear(config.width, config.stride * config.width)
        self.norm = nn.LayerNorm(config.width)
        self.log_magnitude = nn.Linear(config.width, bins)
        self.phase = None if config.griffin_lim else nn.Linear(config.width, bins)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor | None]:
        x = self.upsample(self.blocks(latents.mT)).reshape(latents.shape[0], -1, latents.shape[1])
        with autocast(x.device, torch.float32):
            x = self.norm(x.float())
            log_magnitude = (self.log_magnitude(x) - 1).clamp(max=_LARGEST_LOG_MAGNITUDE)
            return log_magnitude, None if self.phase is None else self.phase(x)

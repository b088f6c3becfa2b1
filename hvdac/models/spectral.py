"""A codec that works on spectra, and so runs all of its layers at the frame rate.

The encoder reads log-mel frames, the quantizer is DAC's, and the decoder predicts a short-time
spectrum for an inverse STFT, as Vocos does (Siuzdak, 2023). The layers are ConvNeXt blocks.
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
from hvdac.torchkit.device import autocast
from hvdac.torchkit.spectra import InvertibleStft, mel_filters
from hvdac.util.errors import UserError
from hvdac.util.settings import Repeats, SampleRate, Whole, Width, check_parameters

_KERNEL = 7  # frames
_OVERLAP = 4  # windows that cover each sample
_FLOOR = 1e-5  # of a magnitude, before its logarithm
_LARGEST_LOG_MAGNITUDE = 7  # more than audio within full scale has
_COMPRESSION = 0.3  # the power of a magnitude that is about proportional to its loudness
_ENVELOPE_BANDS = 10, 40, 100


@dataclass(frozen=True)
class SpectralConfig:
    """The defaults are the full-size model at 24 kHz."""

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
    # The iterations that find the phase. With 0, the decoder predicts it.
    griffin_lim: Annotated[Whole, Field(le=1024)] = 0
    output_rate: SampleRate | None = None  # the decoder's, if it is a multiple of `sample_rate`

    def __post_init__(self) -> None:
        if (self.output_rate or 0) % self.sample_rate:
            raise ValueError("output_rate must be a multiple of sample_rate")
        layers = 4 * (self.encoder_blocks + self.decoder_blocks) + 2 * self.stride
        check_parameters(layers * self.width * max(self.width, self.mel_bands))
        check_parameters(self.n_codebooks * self.codebook_size * self.codebook_dim)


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
        self.encoder = SpectralEncoder(config)
        self.latent_dim = config.width
        sizes = config.n_codebooks, config.codebook_size, config.codebook_dim
        self.quantizer = ResidualQuantizer(config.width, *sizes, split=config.split_quantizer)
        self.decoder = SpectralDecoder(config, self.output_stft.bins)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        if self.upsampling > 1:  # its own losses need the original at the higher rate
            raise UserError(
                "A spectral decoder with a higher rate learns only from stored codes. Train the "
                "codec without model.output_rate, and then give from_codes.output_rate."
            )
        spectrum = self.stft(audio[:, 0])
        real = spectrum.abs()
        quantized = self.quantizer(self._latents(real), draws.get("codebooks"))
        log_magnitude, phase = self.decoder(quantized.latents)
        stand_in = spectrum if self.training else None
        reconstruction = self._synthesise(log_magnitude, phase, stand_in)
        losses = {"commitment": quantized.commitment_loss, "codebook": quantized.codebook_loss}
        return CodecOutput(
            audio=reconstruction,
            codes=quantized.codes,
            losses=losses | self._spectral_losses(log_magnitude, real),
            latents=quantized.latents,
            queries=quantized.queries,
            first_latents=quantized.first_latents,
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
        losses = self._spectral_losses(own[:, inner], spectrum[:, inner].abs())
        return CodecOutput(audio, window.excerpts(window.codes), losses, window.excerpts(latents))

    def encode(self, audio: Tensor) -> Tensor:
        codes: Tensor = self.quantizer(self._latents(self.stft(audio[:, 0]).abs())).codes
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        return self._synthesise(*self.decoder(self.quantizer.decode(codes)))

    def codebooks(self) -> Sequence[Tensor]:
        return [stage.codebook.weight for stage in self.quantizer.stages()]

    def receptive_field(self) -> int | None:
        if type(self) is not SpectralCodec:
            return None
        config = self.config
        frames = _KERNEL // 2 * max(config.encoder_blocks, config.decoder_blocks) + 1
        return int(frames * self.hop_length + (config.griffin_lim + 1) * self.stft.size)

    def decoder_reach(self) -> tuple[int | None, int | None]:
        frames = _KERNEL // 2 * self.config.decoder_blocks + _OVERLAP
        return (frames, frames) if type(self) is SpectralCodec else (None, None)

    def _latents(self, magnitude: Tensor) -> Tensor:
        latents: Tensor = self.encoder(_log_mel(magnitude, self.sample_rate, self.config.mel_bands))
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

    def _spectral_losses(self, log_magnitude: Tensor, real: Tensor) -> dict[str, Tensor]:
        """Returns `magnitude`, which attends to loud harmonics, and `envelope`, to all bands."""
        compressed_error = (_COMPRESSION * log_magnitude).exp() - real**_COMPRESSION
        magnitude, rate = log_magnitude.exp(), self.output_rate
        errors = [log_magnitude - real.clamp(_FLOOR).log()]
        errors += [_log_mel(magnitude, rate, n) - _log_mel(real, rate, n) for n in _ENVELOPE_BANDS]
        return {
            "magnitude": compressed_error.square().mean((1, 2)),
            "envelope": torch.stack([error.abs().mean((1, 2)) for error in errors]).mean(0),
        }


def _log_mel(magnitude: Tensor, rate: int, bands: int) -> Tensor:
    filters = mel_filters(rate, 2 * (magnitude.shape[2] - 1), bands, magnitude.device)
    with autocast(magnitude.device, torch.float32):
        return (magnitude @ filters).clamp(_FLOOR).log()


class SpectralEncoder(nn.Module):
    """Turns log-mel frames [batch, STFT frames, bands] into latents [batch, width, frames]."""

    def __init__(self, config: SpectralConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(config.stride * config.mel_bands, config.width)
        self.blocks = _blocks(config.width, config.encoder_blocks)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, log_mel: Tensor) -> Tensor:
        scaled = (log_mel + 4) / 2  # so that speech has about zero mean and unit variance
        x = self.embed(scaled.reshape(len(scaled), -1, self.embed.in_features))
        latents: Tensor = self.norm(self.blocks(x)).mT
        return latents


class SpectralDecoder(nn.Module):
    """Turns latents into log magnitudes and any phases, each fp32 [batch, STFT frames, bins]."""

    def __init__(self, config: SpectralConfig, bins: int) -> None:
        super().__init__()
        self.blocks = _blocks(config.width, config.decoder_blocks)
        self.upsample = nn.Linear(config.width, config.stride * config.width)
        self.norm = nn.LayerNorm(config.width)
        self.log_magnitude = nn.Linear(config.width, bins)
        self.phase = None if config.griffin_lim else nn.Linear(config.width, bins)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor | None]:
        x = self.upsample(self.blocks(latents.mT)).reshape(len(latents), -1, latents.shape[1])
        with autocast(x.device, torch.float32):
            x = self.norm(x.float())
            log_magnitude = (self.log_magnitude(x) - 1).clamp(max=_LARGEST_LOG_MAGNITUDE)
            return log_magnitude, None if self.phase is None else self.phase(x)


class ConvNeXtBlock(nn.Module):
    """A depthwise convolution and a small MLP, added to the input [batch, frames, width]."""

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        # As a 2-D convolution it takes channels-last input as it is, which is much quicker.
        self.depthwise = nn.Conv2d(width, width, (1, _KERNEL), padding="same", groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.scale = nn.Parameter(torch.full([width], scale))

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.depthwise(x.mT[:, :, None])[:, :, 0].mT
        result: Tensor = x + self.scale * self.mlp(mixed)
        return result


def _blocks(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(ConvNeXtBlock(width, 1 / count) for _ in range(count)))

"""The spectral codec that streams. Its latency is one frame, since no window looks ahead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hvdac.models.interfaces import CodecOutput
from hvdac.models.spectral import pitch
from hvdac.models.spectral.codec import SpectralCodec, SpectralSizes
from hvdac.models.spectral.networks import SpectralEncoder, mel_features
from hvdac.models.spectral.source_filter import DecoderSizes, SourceFilterCodec, SourceFilterDecoder
from hvdac.torchkit.device import autocast
from hvdac.torchkit.past import with_past
from hvdac.torchkit.spectra import cached_constant

_SHORT_BANDS = 24
_PITCH_PERIODS = 4 * 0.6 ** np.arange(6)  # octaves


@dataclass(frozen=True)
class CausalConfig(SpectralSizes, DecoderSizes):
    def __post_init__(self) -> None:
        SpectralSizes.__post_init__(self)
        DecoderSizes.__post_init__(self)
        if self.stft_hop > self.sample_rate * pitch.WINDOW_SECONDS / 3:
            raise ValueError("stft_hop must last at most 16 ms. Raise stride for longer frames")


class CausalSpectralCodec(SourceFilterCodec):
    """A causal spectral `encoder`, a residual `quantizer`, and a source-filter `decoder`."""

    Config = CausalConfig
    loss_weights: ClassVar = {**SpectralCodec.loss_weights, **SourceFilterCodec.loss_weights}
    scalable = True
    replayable = True

    def __init__(self, config: CausalConfig) -> None:
        super().__init__(config)
        self.hop_length, self.latent_dim = config.stft_hop * config.stride, config.width
        self.codebook_sizes = (config.codebook_size,) * config.n_codebooks
        inputs = config.stride * (config.mel_bands + _SHORT_BANDS + 2 + 2 * len(_PITCH_PERIODS))
        self.encoder = SpectralEncoder(inputs, config.width, config.encoder_blocks, causal=True)
        self.quantizer = config.quantizer()
        hop = config.stft_hop * self.output_rate // self.sample_rate
        self.decoder = SourceFilterDecoder(config, self.output_rate, hop, config.stride)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        self.config.check_rates_agree()
        quantized = self.quantizer(self.encoder(self._features(audio)), draws.get("codebooks"))
        decoded = self.decoder(quantized.latents)
        return quantized.output(decoded.audio, self.decoder.losses(decoded, audio))

    def encode(self, audio: Tensor) -> Tensor:
        return self.quantizer.encode(self.encoder(self._features(audio)))

    def to_latents(self, codes: Tensor, kept: Tensor | None = None) -> Tensor:
        return self.quantizer.decode(codes, kept)

    def codebooks(self) -> Sequence[Tensor]:
        return [stage.codebook.weight for stage in self.quantizer.stages()]

    def latency(self) -> int | None:
        return self.hop_length if self.is_unmodified() else None

    def _features(self, audio: Tensor) -> Tensor:
        """Returns [batch, hops, features], from two windows that end where each hop does.

        The long one gives the harmonics and the pitch, and the short one the latest changes.
        """
        rate, hop = self.sample_rate, self.config.stft_hop
        long_window, short_window, pitch_code = _constants(rate, audio.device)
        size = len(long_window)
        windows = with_past(audio[:, 0], size - hop).unfold(1, size, hop)
        with autocast(audio.device, torch.float32):
            long = torch.fft.rfft(windows * long_window, pitch.fft_size(size)).abs()
            short = torch.fft.rfft(windows[:, :, -len(short_window) :] * short_window).abs()
            probabilities, voiced = pitch.estimate_pitch(long, rate)
            mels = (
                mel_features(long, rate, self.config.mel_bands),
                mel_features(short, rate, _SHORT_BANDS),
            )
            return torch.cat([*mels, 4 * voiced - 2, voiced * (probabilities @ pitch_code)], 2)


@cached_constant
def _constants(rate: int, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the two windows, and each pitch as the encoder sees it: as itself and as waves."""
    size = 6 * round(pitch.WINDOW_SECONDS * rate / 6)
    angles = 2 * np.pi * pitch.PITCHES[:, None] / _PITCH_PERIODS
    code = 3 * np.hstack([2 * pitch.PITCHES[:, None] - 3.4, np.sin(angles), np.cos(angles)])
    arrays = _late_window(size), _late_window(size // 3), code
    return tuple(torch.tensor(one, dtype=torch.float32, device=device) for one in arrays)


def _late_window(size: int) -> np.ndarray:
    """Returns a window that rises slowly and falls quickly, so that the newest samples count."""
    fall = size // 6
    rising = np.sin(np.pi / 2 * np.arange(size - fall) / (size - fall)) ** 2
    return np.concatenate([rising, np.cos(np.pi / 2 * np.arange(fall) / fall)])

"""A codec and a loss of your own, as plain torch modules. fsq_codec.yaml names them.

hvdac train examples/fsq_codec.yaml --train corpus --valid corpus-valid --out run
hvdac evaluate run corpus-valid --trust examples/fsq_codec.yaml
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import hvdac


class FsqCodec(hvdac.Codec):
    """Convolutions around finite scalar quantization (Mentzer et al., 2023).

    Each of a frame's `dimensions` is rounded to one of a few `levels`, and the digits that result
    are read as one number: the frame's code.
    """

    replayable = True  # nothing here reads from the device, so a GPU may use CUDA graphs

    @dataclass(frozen=True)
    class Config:
        sample_rate: int = 16000
        width: int = 32
        strides: tuple[int, ...] = (4, 4, 4, 2)  # each is even
        dimensions: int = 5
        levels: int = 7

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.hop_length = math.prod(config.strides)
        self.codebook_sizes = [config.levels**config.dimensions]
        width = config.width
        self.encoder = nn.Sequential(nn.Conv1d(1, width, 7, padding=3))
        self.decoder = nn.Sequential(nn.Conv1d(config.dimensions, width, 3, padding=1))
        for down, up in zip(config.strides, reversed(config.strides), strict=True):
            self.encoder.extend([nn.ELU(), nn.Conv1d(width, width, 2 * down, down, down // 2)])
            self.decoder.extend([nn.ELU(), nn.ConvTranspose1d(width, width, 2 * up, up, up // 2)])
        self.encoder.extend([nn.ELU(), nn.Conv1d(width, config.dimensions, 3, padding=1)])
        self.decoder.extend([nn.ELU(), nn.Conv1d(width, 1, 7, padding=3)])
        for layer in self.modules():  # so that the signal neither fades nor drowns in biases
            if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
                nn.init.xavier_normal_(layer.weight, gain=1.5)
                nn.init.zeros_(layer.bias)
        powers = config.levels ** torch.arange(config.dimensions)[:, None]
        self.register_buffer("place_values", powers, persistent=False)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> hvdac.CodecOutput:
        digits = self.to_digits(audio)
        return hvdac.CodecOutput(audio=self.to_audio(digits), codes=self.to_codes(digits))

    def encode(self, audio: Tensor) -> Tensor:
        return self.to_codes(self.to_digits(audio))

    def decode(self, codes: Tensor) -> Tensor:
        return self.to_audio((codes // self.place_values % self.config.levels).float())

    def receptive_field(self) -> int:
        return 5 * self.hop_length

    def to_digits(self, audio: Tensor) -> Tensor:
        """Turns audio [batch, 1, samples] into whole numbers [batch, dimensions, frames]."""
        exact = (self.encoder(audio).float().tanh() + 1) / 2 * (self.config.levels - 1)
        return exact.round().detach() + (exact - exact.detach())  # a straight-through gradient

    def to_codes(self, digits: Tensor) -> Tensor:
        """Turns digits into codes [batch, 1, frames]."""
        return (digits.long() * self.place_values).sum(1, keepdim=True)

    def to_audio(self, digits: Tensor) -> Tensor:
        return self.decoder(2 * digits / (self.config.levels - 1) - 1)


class EnvelopeLoss(hvdac.Loss):
    """The L1 distance between the two signals' short-time RMS levels."""

    replayable = True

    @dataclass(frozen=True)
    class Config:
        milliseconds: float = 10

    def forward(self, output: hvdac.CodecOutput, batch: hvdac.Batch) -> Tensor:
        window = round(self.config.milliseconds * self.sample_rate / 1000)
        fake, real = (
            (nn.functional.avg_pool1d(audio.square(), window) + 1e-8).sqrt()
            for audio in (output.audio, batch.audio)
        )
        return (fake - real).abs().mean((1, 2))  # one value for each example

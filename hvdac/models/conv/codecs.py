"""The convolutional codec, with a class for each bottleneck: residual VQ, FSQ and a VAE."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.conv.attention import WindowedAttention
from hvdac.models.conv.config import ConvConfig, FsqConfig, RvqConfig, VaeConfig
from hvdac.models.conv.networks import Decoder, Encoder, NoiseInjection, last_inputs, reach_of
from hvdac.models.interfaces import Batch, Codec, CodecOutput, CodeWindow
from hvdac.models.quantizer import ResidualQuantizer, ScalarQuantizer, Stage
from hvdac.sampling.mix import rng_for
from hvdac.torchkit.blocks import Block, Residual, Sequential
from hvdac.torchkit.layers import NormedConv, Snake, SnakeBeta
from hvdac.torchkit.past import recall, remember
from hvdac.torchkit.spectra import cached_constant

_LOG_VARIANCES = -30, 20  # the range in which their exponentials are safe
_LEAST_DEVIATION = 1e-4  # added to a softplus
_NOISE_FRAMES = 1024  # after which a decoder's noise repeats, so that an ONNX graph can hold it
_KNOWN_LAYERS = {
    *(Encoder, Decoder, Block, Sequential, Residual, NormedConv, Snake, SnakeBeta, nn.Tanh),
    *(NoiseInjection, WindowedAttention, nn.LayerNorm, nn.Linear),
    *(ResidualQuantizer, nn.ModuleList, Stage, nn.Embedding, ScalarQuantizer),
}


@cached_constant
def _noise_table(size: int) -> Tensor:
    rows = [rng_for(0, "noise", n).standard_normal(size, np.float32) for n in range(_NOISE_FRAMES)]
    return torch.from_numpy(np.stack(rows))


class ConvCodec(Codec):
    """An `encoder` and a `decoder` around a bottleneck, which a subclass defines.

    Any layer of those two may be replaced with a torch module that takes and returns [batch,
    channels, time].
    """

    encoder: Encoder
    decoder: Decoder

    def __init__(self, config: Any, architecture: ConvConfig) -> None:
        super().__init__(config)
        self.architecture = architecture
        self.hop_length = math.prod(architecture.encoder_rates)
        self.frame_multiple = architecture.attention_window or 1

    def to_codes(self, encoded: Tensor) -> Tensor:
        """Turns the encoder's output into codes [batch, codebooks, frames]."""
        raise NotImplementedError

    def to_latents(self, codes: Tensor) -> Tensor:
        """Turns codes into the decoder's input."""
        raise NotImplementedError

    def encode(self, audio: Tensor) -> Tensor:
        return self.to_codes(self.encoder(audio))

    def decode(self, codes: Tensor) -> Tensor:
        return self.synthesise(self.to_latents(codes), {})

    def decode_from(self, codes: Tensor, first_frame: int) -> Tensor:
        if not self.architecture.noise or type(self).decode is not ConvCodec.decode:
            return self.decode(codes)
        noise = self.decoding_noise(first_frame, codes.shape[2])
        return self.synthesise(self.to_latents(codes), {"noise": noise.to(codes.device)})

    def forward_from_codes(self, batch: Batch, window: CodeWindow) -> CodecOutput:
        if not self.is_unmodified():
            return super().forward_from_codes(batch, window)
        if isinstance(self, RvqCodec):
            latents = self.quantizer.decode(window.codes, batch.draws["codebooks"])
        else:
            latents = self.to_latents(window.codes)
        if self.architecture.noise:
            self.decoder.set_noise(batch.draws["noise"])
        audio = self.decoder.excerpts(latents, window.offsets, window.frames)
        return CodecOutput(audio, window.excerpts(window.codes), latents=window.excerpts(latents))

    def decoder_reach(self) -> tuple[int | None, int | None]:
        if not self.is_unmodified():
            return None, None
        hop = math.prod(self.architecture.decoder_rates)
        frames = math.ceil(reach_of(self.decoder, hop) / hop)
        return frames, 0 if self.architecture.causal else frames

    def decoding_noise(self, first_frame: int | Tensor, frames: int) -> Tensor:
        """Returns [batch, frames, values], keyed by the frame, so chunks decode as one pass does.

        `first_frame` is a number for all examples, or [batch, 1].
        """
        table = _noise_table(sum(self.decoder.noise_per_frame))
        numbers = torch.as_tensor(first_frame).long().cpu() + torch.arange(frames)[None]
        return F.embedding(numbers % _NOISE_FRAMES, table)

    def draw(self, random: np.random.Generator, frames: int) -> Mapping[str, np.ndarray]:
        if not self.architecture.noise:
            return {}
        shape = frames, sum(self.decoder.noise_per_frame)
        return {"noise": random.standard_normal(shape, np.float32)}

    def padded_length(self, samples: int) -> int:
        """Returns a length at which any samples that odd strides lose lie in the padding."""
        config, lost = self.architecture, 0
        if not (config.output_padding or config.causal):
            for stride in config.decoder_rates:
                lost = lost * stride + stride % 2
        return super().padded_length(samples + math.ceil(lost / config.upsampling()))

    def is_unmodified(self) -> bool:
        """Tells whether `encode` and `decode` run only the code and the layers of this package."""
        methods = "encode", "decode", "to_codes", "to_latents", "synthesise"
        has_own_code = any(getattr(self, name).__module__ != __name__ for name in methods)
        layers = (layer for layer in self.modules() if layer is not self)
        has_own_parts = self._modules.keys() - {"encoder", "quantizer", "decoder"}
        return not (has_own_code or has_own_parts) and set(map(type, layers)) <= _KNOWN_LAYERS

    def receptive_field(self) -> int | None:
        """Adds up the reach of the layers, or returns None if a subclass has changes."""
        if not self.is_unmodified():
            return None
        upsampling = self.architecture.upsampling()
        decoding = reach_of(self.decoder, self.hop_length * upsampling) / upsampling
        pooling = (self.frame_multiple - 1) * self.hop_length  # by attention or a codebook's stride
        return max(reach_of(self.encoder, 1), math.ceil(decoding)) + pooling

    def latency(self) -> int | None:
        if not self.is_unmodified():
            return None
        upsampling, pooled = self.architecture.upsampling(), max(self.codebook_strides, default=1)
        outputs = np.arange(self.frame_multiple * self.hop_length * upsampling)
        frames = last_inputs(self.decoder, outputs) // pooled * pooled + pooled - 1
        return int((last_inputs(self.encoder, frames) - outputs // upsampling).max()) + 1

    def synthesise(self, latents: Tensor, draws: Mapping[str, Tensor]) -> Tensor:
        """Runs the decoder. Any last few samples that an odd stride loses are zeros."""
        frames = latents.shape[2]
        if self.architecture.noise:
            if (noise := draws.get("noise")) is None:
                first = recall(latents, 1)
                remember((first + frames) % _NOISE_FRAMES)
                noise = self.decoding_noise(first, frames)
            self.decoder.set_noise(noise.to(latents.device))
        audio = self.decoder(latents)
        missing = frames * self.hop_length * self.architecture.upsampling() - audio.shape[2]
        return F.pad(audio, (0, missing)) if missing else audio

    def _convolutions(self) -> list[NormedConv]:
        return [one for one in self.modules() if isinstance(one, NormedConv) and not one.transposed]

    def _zero_biases(self) -> None:
        """At random, the biases would drown a quiet signal."""
        for layer in self._convolutions():
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class RvqCodec(ConvCodec):
    """With DAC's residual vector `quantizer`, whose codebooks may each have a stride."""

    Config: ClassVar[Any] = RvqConfig
    loss_weights: ClassVar = {"commitment": 0.25, "codebook": 1.0}
    scalable = True
    replayable = True

    def __init__(self, config: Any, architecture: RvqConfig | None = None) -> None:
        own: RvqConfig = architecture or config
        super().__init__(config, own)
        self.codebook_sizes = (own.codebook_size,) * own.n_codebooks
        self.codebook_strides = own.codebook_strides
        self.frame_multiple = math.lcm(self.frame_multiple, *own.codebook_strides)
        self.latent_dim = width = own.latent_width()
        self.encoder = Encoder(own, width)
        sizes = own.n_codebooks, own.codebook_size, own.codebook_dim
        self.quantizer = ResidualQuantizer(width, *sizes, own.codebook_strides, own.split_quantizer)
        self.decoder = Decoder(own, width)
        self._zero_biases()

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        quantized = self.quantizer(self.encoder(audio), draws.get("codebooks"))
        return quantized.output(self.synthesise(quantized.latents, draws), {})

    def to_codes(self, encoded: Tensor) -> Tensor:
        if type(self.quantizer) is ResidualQuantizer:
            return self.quantizer.encode(encoded)
        codes: Tensor = self.quantizer(encoded).codes  # a subclass has replaced it
        return codes

    def to_latents(self, codes: Tensor) -> Tensor:
        return self.quantizer.decode(codes)

    def codebooks(self) -> Sequence[Tensor]:
        return [stage.codebook.weight for stage in self.quantizer.stages()]


class FsqCodec(ConvCodec):
    """With a finite scalar `quantizer`, which has no weights and no losses."""

    Config = FsqConfig
    replayable = True

    def __init__(self, config: FsqConfig) -> None:
        super().__init__(config, config)
        self.codebook_sizes = (math.prod(config.levels),) * config.n_codebooks
        self.latent_dim = width = len(config.levels) * config.n_codebooks
        self.encoder = Encoder(config, width)
        self.quantizer = ScalarQuantizer(config.levels)
        self.decoder = Decoder(config, width)
        self._zero_biases()

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        latents, codes = self.quantizer(self.encoder(audio))
        own = len(self.config.levels)  # the dimensions of one codebook
        first = F.pad(latents[:, :own], (0, 0, 0, self.latent_dim - own))
        audio = self.synthesise(latents, draws)
        return CodecOutput(audio, codes, latents=latents, first_latents=first)

    def to_codes(self, encoded: Tensor) -> Tensor:
        codes: Tensor = self.quantizer(encoded)[1]
        return codes

    def to_latents(self, codes: Tensor) -> Tensor:
        return self.quantizer.decode(codes)


class Vae(ConvCodec):
    """A VAE. Training decodes a sample of the posterior, and its codes are the posterior's mean."""

    Config = VaeConfig
    loss_weights: ClassVar = {"kl": 1e-4}
    replayable = True

    def __init__(self, config: VaeConfig) -> None:
        super().__init__(config, config)
        self.codebook_sizes, self.latent_dim = (), config.latent_dim
        self.encoder = Encoder(config, 2 * config.latent_dim)  # the means, and then the scales
        self.decoder = Decoder(config, config.latent_dim)
        self._zero_biases()

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        mean, scale = self.encoder(audio).float().chunk(2, 1)
        if self.config.scale == "softplus":
            log_deviation = (F.softplus(scale) + _LEAST_DEVIATION).log()
        else:
            log_deviation = scale.clamp(*_LOG_VARIANCES) / 2
        deviation = log_deviation.exp()
        latents = mean + deviation * draws["posterior"] if "posterior" in draws else mean
        # The KL divergence from a standard normal, in nats for each frame.
        kl = ((mean.square() + deviation.square() - 1) / 2 - log_deviation).sum(1).mean(1)
        return CodecOutput(self.synthesise(latents, draws), mean, {"kl": kl}, latents)

    def draw(self, random: np.random.Generator, frames: int) -> Mapping[str, np.ndarray]:
        posterior = random.standard_normal((self.config.latent_dim, frames), np.float32)
        return {"posterior": posterior, **super().draw(random, frames)}

    def to_codes(self, encoded: Tensor) -> Tensor:
        return encoded[:, : self.latent_dim].float()

    def to_latents(self, codes: Tensor) -> Tensor:
        return codes

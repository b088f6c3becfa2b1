"""One adapter for transformers' codecs other than DAC. Only their decoders can be trained."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.audio.signals import resample
from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.util.errors import UserError
from hvdac.util.hub import import_transformers

TYPE = f"{__name__}:HubCodec"
ONLY_DECODER = (
    "Of transformers' codecs, hvdac trains only the decoder. Use the preset decoder-tune."
)


class Kind(NamedTuple):
    """What the adapter has to know of one `model_type`. The functions take its config."""

    decoder: tuple[str, ...]  # the submodules that only decoding uses, in any release
    hop: Callable[[Any], int]
    codebooks: Callable[[Any], Sequence[int]] = lambda config: ()  # their sizes
    latent_dim: str = ""  # the config's name for it, if there is no codebook
    scalable: bool = False


def _residual(config: Any) -> Sequence[int]:
    return [config.codebook_size] * config.num_quantizers


def _scalar(config: Any) -> Sequence[int]:
    return [math.prod(config.quantization_levels)] * getattr(config, "num_codebooks", 1)


_XCODEC = Kind(("fc2", "acoustic_decoder"), lambda x: x.hop_length, _residual, scalable=True)
_XCODEC2 = Kind(("acoustic_decoder",), lambda x: x.hop_length, _scalar)
KINDS = {
    "mimi": Kind(
        ("decoder", "decoder_transformer", "upsample"),
        lambda x: round(x.sampling_rate / x.frame_rate),
        _residual,
        scalable=True,
    ),
    "encodec": Kind(("decoder",), lambda x: x.hop_length, _residual, scalable=True),
    "xcodec": _XCODEC,
    "higgs_audio_v2_tokenizer": _XCODEC,
    "xcodec2": _XCODEC2,
    "neucodec": _XCODEC2,
    "wavtokenizer": Kind(("backbone", "head"), lambda x: x.hop_length, lambda x: [x.codebook_size]),
    "liquid_codec": Kind(
        ("decoder",),
        lambda x: x.decoder_config.hop_length * x.decoder_config.upsampling_factor,
        _scalar,
    ),
    "pocket_tts_audio_tokenizer": Kind(
        ("latent_proj", "decoder"), lambda x: x.frame_size, latent_dim="latent_dim"
    ),
    "vibevoice_acoustic_tokenizer": Kind(
        ("decoder",), lambda x: x.hop_length, latent_dim="hidden_size"
    ),
}
_WITH_MEMORY = "mimi", "encodec"  # which code long audio in chunks, and pad it in their own ways


def decoder_prefixes(model_type: str) -> tuple[str, ...]:
    """Returns how the names of a `HubCodec`'s decoder's tensors begin."""
    return tuple(f"model.{part}." for part in KINDS[model_type].decoder)


class HubCodec(Codec):
    """Wraps the transformers model that `config.settings` describes."""

    @dataclass(frozen=True)
    class Config:
        sample_rate: int  # of the decoder's output
        settings: dict[str, Any]
        extractor: dict[str, Any] = field(default_factory=dict)  # its feature extractor's settings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        transformers = import_transformers()
        own = transformers.AutoConfig.for_model(**config.settings)
        self.model = transformers.AutoModel.from_config(own, dtype=torch.float32)
        self._type = own.model_type
        kind = KINDS[self._type]
        self.hop_length, self.codebook_sizes = int(kind.hop(own)), list(kind.codebooks(own))
        vars(self)["scalable"] = kind.scalable
        if kind.latent_dim:
            self.latent_dim = getattr(own, kind.latent_dim)
        self._takes = inspect.signature(self.model.encode).parameters
        if "input_features" in self._takes:
            name = f"{type(self.model).__name__.removesuffix('Model')}FeatureExtractor"
            self._extractor = getattr(transformers, name).from_dict(dict(config.extractor))
        # The widest convolutions lie beside the transformer or the LSTM, and run at its rate.
        sizes = config.settings
        self._step = math.prod(sizes.get("upsampling_ratios") or [self.hop_length])
        self._taps = max(sizes.get("kernel_size", 7), sizes.get("last_kernel_size", 7))
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Leaves dropout off. Only an LSTM needs the mode, since cuDNN has no other backward."""
        super().train(False)
        for layer in self.modules():
            layer.training = mode and (layer is self or isinstance(layer, nn.LSTM))
        return self

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        raise UserError(ONLY_DECODER)

    def encode(self, audio: Tensor) -> Tensor:
        frames = -(-audio.shape[2] // self.hop_length)
        if "input_features" in self._takes:
            codes = torch.cat([self._codes(self._features(one)) for one in audio])
        elif self._type in _WITH_MEMORY:
            codes = self._codes({"input_values": audio})
        else:
            padded = F.pad(audio, (0, -audio.shape[2] % self.hop_length))
            codes = self._codes({"input_values": padded})
        # Some give a frame more or less than the audio fills.
        return codes[:, :, torch.arange(frames).clamp(max=codes.shape[2] - 1)]

    def _features(self, audio: Tensor) -> dict[str, Tensor]:
        """Returns what the model's feature extractor makes of one example [1, samples]."""
        rate = self._extractor.sampling_rate
        samples = np.asarray(resample(audio[0].cpu().numpy(), self.sample_rate, rate))
        inputs = self._extractor(samples, sampling_rate=rate, return_tensors="pt")
        return {key: x.to(audio.device) for key, x in inputs.items() if key in self._takes}

    def _codes(self, inputs: dict[str, Any]) -> Tensor:
        if "bandwidth" in self._takes:
            inputs["bandwidth"] = max(self.model.config.target_bandwidths)
        if "sample" in self._takes:  # a VAE's codes are the posterior's mean
            inputs["sample"] = False
        output = self.model.encode(**inputs)
        if not self.codebook_sizes:
            return torch.as_tensor(output.latents).mT
        # EnCodec's codes have one more axis, for chunks.
        return output.audio_codes[0] if self._type == "encodec" else output.audio_codes

    def decode(self, codes: Tensor) -> Tensor:
        given = codes if self.codebook_sizes else codes.mT
        output = self.model.decode(*((given[None], [None]) if self._type == "encodec" else [given]))
        audio = output["audio_values" if "audio_values" in output else "audio"]
        audio = audio.reshape(len(codes), 1, -1)
        return F.pad(audio, (0, codes.shape[2] * self.hop_length - audio.shape[2]))

    def decoder_parts(self) -> Sequence[str]:
        own = dict(self.model.named_children())
        return [f"model.{part}" for part in KINDS[self._type].decoder if part in own]

    def decoder_reach(self) -> tuple[int | None, int | None]:
        is_causal = getattr(self.model.config, "use_causal_conv", False)
        return None, 0 if is_causal and self._type != "wavtokenizer" else None

    def latency(self) -> int | None:
        is_causal = self._type in _WITH_MEMORY and self.decoder_reach()[1] == 0
        return self.hop_length if is_causal else None

    def padded_length(self, samples: int) -> int:
        return samples  # `encode` pads as the model's own library does

    def receptive_field(self) -> int | None:
        """Returns twice the reach of the convolutions to one side of what `Memory` carries."""
        return (self._taps + 4) * self._step if self._type in _WITH_MEMORY else None

    def new_memory(self) -> "Memory":
        return Memory(self.model, self.hop_length // self._step)


class Memory:
    """Carries the state of Mimi's transformer, or EnCodec's LSTM, through overlapping windows.

    That layer may remember all of a recording. So it is shown each step once, and its outputs are
    kept for the next window's margin. The convolutions around it then give what one pass gives.
    """

    def __init__(self, model: nn.Module, steps_per_frame: int) -> None:
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.LSTM) or type(layer).__name__ == "MimiTransformerModel"
        ]
        self._ratio, self._state = steps_per_frame, None
        self._outputs, self._first = torch.zeros(0), 0  # [steps, 1, width], from that step on

    @contextmanager
    def carried(self, first_frame: int, frames: int | None) -> Iterator[None]:
        """Runs the block on a window whose first `frames` are right. The last window's all are."""
        stop = frames and frames * self._ratio
        for layer in self._layers:  # of which the encoder has one, and the decoder one
            call = functools.partial(self._call, layer, first_frame * self._ratio, stop)
            vars(layer)["forward"] = call
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward

    def _call(self, layer: Any, first: int, stop: int | None, x: Tensor, **_: Any) -> Any:
        forward, is_lstm = type(layer).forward, isinstance(layer, nn.LSTM)
        x = x if is_lstm else x.transpose(0, 1)  # [steps, 1, width]
        known = self._outputs[first - self._first :].to(x.device)
        unseen = x[len(known) : stop]
        if is_lstm:
            new, self._state = forward(layer, unseen, self._state)
        else:
            key = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
            result = forward(layer, unseen.transpose(0, 1), use_cache=True, **{key: self._state})
            new, self._state = result.last_hidden_state.transpose(0, 1), result[key]
        self._outputs, self._first = torch.cat([known, new]), first
        outputs = F.pad(self._outputs, (0, 0, 0, 0, 0, len(x) - len(self._outputs)))
        if is_lstm:
            return outputs, self._state
        result.last_hidden_state = outputs.transpose(0, 1)
        return result

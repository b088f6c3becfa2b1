"""transformers' codecs other than DAC, such as Mimi and EnCodec, for coding but not training."""

import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.util.errors import UserError
from hvdac.util.hub import import_transformers

TYPE = f"{__name__}:HubCodec"


class HubCodec(Codec):
    """Wraps the transformers model that `config.settings` describes."""

    scalable = True

    @dataclass(frozen=True)
    class Config:
        sample_rate: int
        settings: dict[str, Any]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        transformers = import_transformers()
        own = transformers.AutoConfig.for_model(**config.settings)
        self.model = transformers.AutoModel.from_config(own)
        self._is_encodec = own.model_type == "encodec"
        self.hop_length = (
            own.hop_length if self._is_encodec else round(own.sampling_rate / own.frame_rate)
        )
        self.codebook_sizes = [own.codebook_size] * own.num_quantizers
        # The widest convolutions lie beside the transformer or the LSTM, and run at its rate.
        sizes = config.settings
        self._step = math.prod(sizes.get("upsampling_ratios", [self.hop_length]))
        self._taps = max(sizes.get("kernel_size", 7), sizes.get("last_kernel_size", 7))

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        raise UserError("hvdac does not train transformers' codecs. Give a DAC, or your own class.")

    def encode(self, audio: Tensor) -> Tensor:
        if self._is_encodec:  # its codes have one more axis, for chunks
            bandwidth = max(self.model.config.target_bandwidths)
            return self.model.encode(audio, bandwidth=bandwidth).audio_codes[0]
        return self.model.encode(audio).audio_codes

    def decode(self, codes: Tensor) -> Tensor:
        arguments = (codes[None], [None]) if self._is_encodec else (codes,)
        audio = self.model.decode(*arguments).audio_values
        return F.pad(audio, (0, codes.shape[2] * self.hop_length - audio.shape[2]))

    def padded_length(self, samples: int) -> int:
        return samples  # each layer pads its own input, which gives other codes than zeros would

    def receptive_field(self) -> int:
        """Returns twice the reach of the convolutions to one side of what `Memory` carries."""
        return (self._taps + 4) * self._step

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

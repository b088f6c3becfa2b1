"""Encodes and decodes audio as it arrives, with a causal codec."""

import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdac.audio.signals import MonoRule
from hvdac.codec import arrays, inference
from hvdac.formats.original import encoder_of
from hvdac.models.causality import can_stream
from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.conv.streaming import streamed
from hvdac.models.hub_codec import HubCodec
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import NewDecoder
from hvdac.models.spectral.source_filter import SourceFilterCodec
from hvdac.torchkit.layers import NormedConv
from hvdac.torchkit.past import Past
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError

# A codec's `encode` or `decode`, which carries on from its last call.
Continued = Callable[[Tensor], Tensor]


class CodecStream:
    """What `TrainedCodec.stream` returns: one recording, coded in chunks of any sizes.

    The chunks give the codes and the audio of one pass, up to rounding, in constant memory. Audio
    is at the codec's own rate, and is not levelled. Encoding and decoding are independent.
    """

    latency: int
    """The samples that must arrive before a code comes out. No output depends on later input."""

    def __init__(self, module: Codec, mono: MonoRule = "mix") -> None:
        if not can_stream(module):
            raise UserError(_why_it_cannot_stream(module))
        self._module, self._mono, self._device = module, mono, inference.device_of(module)
        encode, self._decode = _continued(module)
        self._encode = None if isinstance(module, NewDecoder) else encode
        self.latency = module.hop_length * module.frame_multiple
        self._samples = np.zeros((0, module.audio_channels), np.float32)  # of an unfinished frame
        self._codes: np.ndarray | None = None  # of an unfinished group of frames

    def encode(self, chunk: Any) -> np.ndarray:
        """Takes audio, [samples] or [channels, samples], and returns the frames that it completes.

        They are [frames, codebooks], of which there may be none.
        """
        module = self._module
        audio = arrays.as_audio(chunk, module.audio_channels, is_chunk=True, mono=self._mono)
        arrays.check_scale(audio, "The audio")
        encode = self._encode = self._encode or self._originals_encoder()
        held = np.concatenate([self._samples, np.atleast_2d(audio).T])
        ready, self._samples = np.split(held, [len(held) - len(held) % self.latency])
        if not len(ready):
            return np.zeros((0, module.code_width()), arrays.code_dtype(module))
        with default_settings(tf32=False), torch.inference_mode():
            codes = encode(torch.from_numpy(ready).to(self._device).T[None])
            return codes[0, : module.code_width()].T.cpu().numpy()

    def flush(self) -> np.ndarray:
        """Pads the end of the recording with zeros, and returns its last frames, if any."""
        missing = -len(self._samples) % self.latency
        return self.encode(np.zeros((self._module.audio_channels, missing), np.float32))

    def decode(self, codes: Any) -> np.ndarray:
        """Takes codes [frames, codebooks], and returns their audio at the decoder's rate."""
        module, held = self._module, arrays.as_codes(codes, self._module, is_chunk=True)
        if self._codes is not None and len(self._codes):
            held = np.concatenate([self._codes, held])
        ready, rest = np.split(held, [len(held) - len(held) % module.frame_multiple])
        arrays.check_strides(ready, module)
        self._codes = rest
        if not len(ready):
            return np.zeros((2, 0) if module.audio_channels == 2 else 0, np.float32)
        with default_settings(tf32=False), torch.inference_mode():
            audio = self._decode(torch.from_numpy(ready).to(self._device).T[None])
        return audio[0].squeeze(0).cpu().numpy()

    def _originals_encoder(self) -> Continued:
        with default_settings(tf32=False):
            if not can_stream(original := encoder_of(self._module)):
                raise UserError(
                    "Only this codec's decoder streams, since it encodes through its original. Use "
                    "`encode` on whole recordings."
                )
            return _continued(original)[0]


def _why_it_cannot_stream(module: Codec) -> str:
    is_causal = isinstance(module, ConvCodec) and module.architecture.causal
    if is_causal or isinstance(module, SourceFilterCodec):
        return (
            f"{type(module).__name__} has layers or methods of its own, which hvdac cannot "
            "stream. Use `encode` and `decode` on whole recordings."
        )
    cause = "is of transformers" if isinstance(module, HubCodec) else "looks ahead"
    return (
        f"This codec {cause}, so hvdac cannot stream it. Train one such as the preset tiny-stream, "
        "or give it a decoder that streams, with decoder-new."
    )


@torch.no_grad()
def _continued(module: Codec) -> tuple[Continued, Continued]:
    """Returns an `encode` and a `decode` for one recording, with their weights prepared once."""
    if isinstance(module, ConvCodec):
        return _continued_convolutions(module)
    if any(isinstance(layer, NormedConv) for layer in module.modules()):
        module = copy.deepcopy(module)
        for layer in module.modules():
            if isinstance(layer, NormedConv):
                layer.shared_weight = functools.cache(layer.normalised)
    return Past().continuing(module.encode), Past().continuing(module.decode)


def _continued_convolutions(module: ConvCodec) -> tuple[Continued, Continued]:
    noise: deque[Tensor] = deque()
    encoder, decoder, decoded = streamed(module.encoder, noise), streamed(module.decoder, noise), 0

    def decode(codes: Tensor) -> Tensor:
        nonlocal decoded
        if module.architecture.noise:
            values = module.decoding_noise(decoded, codes.shape[2])
            noise.extend(module.decoder.split_noise(values.to(codes.device)))
        decoded += codes.shape[2]
        return decoder(module.to_latents(codes)[0].T).T[None]

    return lambda audio: module.to_codes(encoder(audio[0].T).T[None]), decode

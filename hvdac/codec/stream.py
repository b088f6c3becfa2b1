"""Encodes and decodes audio as it arrives, with a causal codec."""

from collections import deque
from typing import Any

import numpy as np
import torch

from hvdac.audio.signals import MonoRule
from hvdac.codec import arrays, inference
from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.conv.streaming import streamed
from hvdac.models.interfaces import Codec
from hvdac.torchkit.layers import NormedConv
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError


class CodecStream:
    """What `TrainedCodec.stream` returns: one recording, coded in chunks of any sizes.

    The chunks give the codes and the audio of one pass, up to rounding, in constant memory. Audio
    is at the codec's own rate, and is not levelled. Encoding and decoding are independent.
    """

    latency: int
    """The samples that must arrive before a code comes out. No output depends on later input."""

    def __init__(self, module: Codec, mono: MonoRule = "mix") -> None:
        if not (isinstance(module, ConvCodec) and module.architecture.causal):
            raise UserError(
                "This codec looks ahead, so it cannot stream. Train one with model.causal, such as "
                "the presets tiny-causal and dac-24khz-causal."
            )
        layers = (one for one in module.modules() if isinstance(one, NormedConv))
        if not module.is_unmodified() or any(one.padding[0] and not one.causal for one in layers):
            raise UserError(
                f"{type(module).__name__} has layers or methods of its own, which hvdac cannot "
                "stream. Use `encode` and `decode` on whole recordings."
            )
        self._module, self._mono, self._device = module, mono, inference.device_of(module)
        self._noise: deque[torch.Tensor] = deque()
        self._encoder = streamed(module.encoder, self._noise)
        self._decoder = streamed(module.decoder, self._noise)
        self.latency = module.hop_length * module.frame_multiple
        self._samples = np.zeros((0, module.audio_channels), np.float32)  # of an unfinished frame
        self._codes: np.ndarray | None = None  # of an unfinished group of frames
        self._decoded_frames = 0

    def encode(self, chunk: Any) -> np.ndarray:
        """Takes audio, [samples] or [channels, samples], and returns the frames that it completes.

        They are [frames, codebooks], of which there may be none.
        """
        module = self._module
        audio = arrays.as_audio(chunk, module.audio_channels, is_chunk=True, mono=self._mono)
        arrays.check_scale(audio, "The audio")
        held = np.concatenate([self._samples, np.atleast_2d(audio).T])
        ready, self._samples = np.split(held, [len(held) - len(held) % self.latency])
        if not len(ready):
            return np.zeros((0, module.code_width()), arrays.code_dtype(module))
        with default_settings(tf32=False), torch.inference_mode():
            encoded = self._encoder(torch.from_numpy(ready).to(self._device))
            return module.to_codes(encoded.T[None])[0].T.cpu().numpy()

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
            if module.architecture.noise:
                noise = module.decoding_noise(self._decoded_frames, len(ready))
                self._noise.extend(module.decoder.split_noise(noise.to(self._device)))
            latents = module.to_latents(torch.from_numpy(ready).to(self._device).T[None])
            audio = self._decoder(latents[0].T)
        self._decoded_frames += len(ready)
        return audio.T.squeeze(0).cpu().numpy()

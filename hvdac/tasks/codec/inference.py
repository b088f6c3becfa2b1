"""Passes mono audio of any length through a codec, in chunks that bound the device's memory.

Everything here is at the codec's own sample rate, and is called within `evaluating`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.models.interfaces import Codec
from hvdac.tasks.codec import checks
from hvdac.torchkit.device import autocast
from hvdac.torchkit.weights import constant_weights
from hvdac.util.errors import UserError

Read = Callable[[int, int], np.ndarray]  # returns the samples [start:stop] of a recording

_CHUNK_SECONDS = 4


@contextmanager
def evaluating(codec: Codec, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Puts the codec in eval mode within the block, with no gradients."""
    modes = [(module, module.training) for module in codec.modules()]
    codec.eval()
    try:
        with torch.no_grad(), constant_weights(codec), autocast(device_of(codec), dtype):
            yield
    finally:
        for module, training in modes:
            module.training = training


def device_of(codec: Codec) -> torch.device:
    return next(codec.parameters()).device


def usual_codebooks(codec: Codec) -> list[int]:
    """Returns 1, 2, 4, ... and all of the codebooks, or only all if the codec needs them all."""
    most = len(codec.codebook_sizes)
    fewer = [1 << power for power in range((most - 1).bit_length())] if codec.scalable else []
    return [*fewer, most]


def check_codebooks(codec: Codec, count: int) -> None:
    """Refuses a number of codebooks that the codec cannot decode from."""
    most = len(codec.codebook_sizes)
    if codec.scalable and not 1 <= count <= most:
        raise UserError(f"The model has {most} codebooks, not {count}. Give 1 to {most} of them.")
    if not codec.scalable and count != most:
        raise UserError(
            f"This codec decodes only from all of its codebooks: give {most}, not {count}."
        )


def at_bitrates(
    codec: Codec, samples: np.ndarray, codebooks: Iterable[int]
) -> tuple[dict[int, Tensor], Tensor]:
    """Returns the reconstruction [samples] with each number of codebooks, and all the codes."""
    codes = _encode(codec, samples, codec.padded_length(len(samples)))
    return {kept: _decode(codec, codes[:, :kept])[: len(samples)] for kept in codebooks}, codes


def codes_in_chunks(codec: Codec, read: Read, length: int) -> Iterator[np.ndarray]:
    """Yields the codes [frames, codebooks] of `length` samples, padded to whole frames."""
    hop = codec.hop_length
    for span, kept in _chunks(codec, -(-length // hop)):
        samples = read(span.start * hop, span.stop * hop)
        codes = _encode(codec, samples, (span.stop - span.start) * hop)
        yield codes[0, :, kept].T.long().cpu().numpy()


def audio_in_chunks(codec: Codec, codes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the audio [samples] of codes [frames, codebooks]."""
    for span, kept in _chunks(codec, len(codes)):
        chunk = torch.tensor(codes[span].T, dtype=torch.long, device=device_of(codec))
        by_frame = _decode(codec, chunk[None]).reshape(-1, codec.hop_length)
        yield by_frame[kept].flatten().cpu().numpy()


def round_trip(codec: Codec, samples: np.ndarray, codebooks: int | None = None) -> np.ndarray:
    """Encodes and decodes audio [samples]."""
    length = codec.padded_length(len(samples))
    codes = np.concatenate([*codes_in_chunks(codec, lambda a, b: samples[a:b], length)])
    return np.concatenate([*audio_in_chunks(codec, codes[:, :codebooks])])[: len(samples)]


def _chunks(codec: Codec, frames: int) -> Iterator[tuple[slice, slice]]:
    """Yields the frames to compute, and which of those equal the frames of one whole pass."""
    reach = codec.receptive_field()
    if reach is None:
        yield slice(0, frames), slice(None)
        return
    lengths = reach, int(_CHUNK_SECONDS * codec.sample_rate)
    margin, size = (-(-samples // codec.hop_length) for samples in lengths)
    for start in range(0, frames, size):
        first, stop = max(start - margin, 0), min(start + size + margin, frames)
        yield slice(first, stop), slice(start - first, start - first + size)


def _encode(codec: Codec, samples: np.ndarray, length: int) -> Tensor:
    audio = F.pad(torch.tensor(samples, device=device_of(codec)), (0, length - len(samples)))
    codes = codec.encode(audio[None, None])
    checks.check_codes(codec, "encode", audio[None, None], codes)
    checks.check_range(codec, "encode", codes)
    return codes


def _decode(codec: Codec, codes: Tensor) -> Tensor:
    audio = codec.decode(codes)
    checks.check_decoded(codec, codes, audio)
    return audio[0, 0].float()

"""Passes audio of any length through a codec, in chunks that bound the device's memory.

Audio is [samples] for a mono codec, and [2, samples] for a stereo one. Unless a function takes a
rate, it is at the codec's own rates. Everything here is called within `evaluating`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hvdac.data.signals import resample, with_length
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


def usual_codebooks(codec: Codec) -> Sequence[int | None]:
    """Returns 1, 2, 4, ... and all of the codebooks, or only all if the codec needs them all.

    A VAE has the one setting None.
    """
    if not (most := len(codec.codebook_sizes)):
        return [None]
    fewer = [1 << power for power in range((most - 1).bit_length())] if codec.scalable else []
    return [*fewer, most]


def check_codebooks(codec: Codec, count: int) -> None:
    """Refuses a number of codebooks that the codec cannot decode from."""
    if not (most := len(codec.codebook_sizes)):
        raise UserError("The model is a VAE, which has no codebooks. Leave their number out.")
    if codec.scalable and not 1 <= count <= most:
        raise UserError(f"The model has {most} codebooks, not {count}. Give 1 to {most} of them.")
    if not codec.scalable and count != most:
        raise UserError(
            f"This codec decodes only from all of its codebooks: give {most}, not {count}."
        )


def at_bitrates(
    codec: Codec, samples: np.ndarray, rate: int, codebooks: Iterable[int | None]
) -> tuple[dict[int | None, np.ndarray], Tensor]:
    """Returns audio like `samples` for each number of codebooks, and all the codes, in one pass."""
    given = resample(samples, rate, codec.sample_rate)
    codes = _encode(codec, given, codec.padded_length(given.shape[-1]))
    length, fakes = given.shape[-1] * codec.output_rate // codec.sample_rate, {}
    for kept in codebooks:
        decoded = _decode(codec, codes[:, :kept], 0)[..., :length]
        fakes[kept] = with_length(resample(decoded, codec.output_rate, rate), samples.shape[-1])
    return fakes, codes


def codes_in_chunks(codec: Codec, read: Read, length: int) -> Iterator[np.ndarray]:
    """Yields the codes [frames, codebooks] of `length` samples, padded to whole frames."""
    hop = codec.hop_length
    for span, kept in _chunks(codec, _frames_for(codec, length)):
        samples = read(span.start * hop, span.stop * hop)
        codes = _encode(codec, samples, (span.stop - span.start) * hop)[0, :, kept].T
        yield (codes.long() if codec.codebook_sizes else codes.float()).cpu().numpy()


def audio_in_chunks(codec: Codec, codes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the audio of int64 codes [frames, codebooks], or of a VAE's float32 ones."""
    hop = codec.hop_length * codec.output_rate // codec.sample_rate
    for span, kept in _chunks(codec, len(codes)):
        chunk = torch.tensor(codes[span].T, device=device_of(codec))
        yield _decode(codec, chunk[None], span.start)[..., kept.start * hop : kept.stop * hop]


def _frames_for(codec: Codec, samples: int) -> int:
    """Returns the frames that hold so many samples, in whole groups."""
    return -(-samples // (codec.hop_length * codec.frame_multiple)) * codec.frame_multiple


def _chunks(codec: Codec, frames: int) -> Iterator[tuple[slice, slice]]:
    """Yields the frames to compute, and which of those equal the frames of one whole pass."""
    reach = codec.receptive_field()
    if reach is None:
        yield slice(0, frames), slice(0, frames)
        return
    margin = _frames_for(codec, reach)
    size = _frames_for(codec, int(_CHUNK_SECONDS * codec.sample_rate))
    for start in range(0, frames, size):
        first, stop = max(start - margin, 0), min(start + size + margin, frames)
        yield slice(first, stop), slice(start - first, start - first + size)


def _encode(codec: Codec, samples: np.ndarray, length: int) -> Tensor:
    audio = torch.tensor(np.atleast_2d(with_length(samples, length)), device=device_of(codec))[None]
    codes = codec.encode(audio)
    checks.check_codes(codec, "encode", audio, codes)
    checks.check_range(codec, "encode", codes)
    return codes


def _decode(codec: Codec, codes: Tensor, first_frame: int) -> np.ndarray:
    audio = codec.decode_from(codes, first_frame)
    checks.check_decoded(codec, codes, audio)
    return audio[0].squeeze(0).float().cpu().numpy()

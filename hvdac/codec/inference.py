"""Passes audio of any length through a codec, in chunks that bound the device's memory.

Audio is [samples] for a mono codec, and [2, samples] for a stereo one. Unless a function takes a
rate, it is at the codec's own rates. Everything here is called within `evaluating`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdac.audio.signals import resample, with_length
from hvdac.formats.original import encoder_of
from hvdac.models import checks
from hvdac.models.hub_codec import HubCodec
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.source_filter import SourceFilterCodec
from hvdac.torchkit.device import autocast
from hvdac.torchkit.past import Past
from hvdac.torchkit.weights import constant_weights
from hvdac.util.errors import UserError

_CHUNK_SECONDS = 4


@contextmanager
def evaluating(codec: Codec) -> Iterator[None]:
    """Puts the codec in eval mode within the block, with no gradients or autocast."""
    modes = [(module, module.training) for module in codec.modules()]
    codec.eval()
    try:
        with torch.no_grad(), constant_weights(codec), autocast(device_of(codec), torch.float32):
            yield
    finally:
        for module, training in modes:
            module.training = training


def device_of(codec: Codec) -> torch.device:
    return next(codec.parameters()).device


def usual_codebooks(codec: Codec, most: int | None = None) -> Sequence[int | None]:
    """Returns 1, 2, 4, ... and all of the codebooks, or only all if the codec needs them all.

    All is the `most`, if that is given. A VAE has the one setting None.
    """
    if not (most := len(codec.codebook_sizes[:most])):
        return [None]
    fewer = [1 << power for power in range((most - 1).bit_length())] if codec.scalable else []
    return [*fewer, most]


def check_codebooks(codec: Codec, count: int) -> None:
    """Refuses a number of codebooks that the codec cannot decode from."""
    if not (most := len(codec.codebook_sizes)):
        raise UserError("The model is a VAE, which has no codebooks. Leave their number out.")
    if codec.scalable and not (isinstance(count, Integral) and 1 <= count <= most):
        raise UserError(f"The model has {most} codebooks, not {count!r}. Give 1 to {most} of them.")
    if not codec.scalable and count != most:
        raise UserError(
            f"This codec decodes only from all of its codebooks: give {most}, not {count}."
        )


def at_bitrates(
    codec: Codec,
    samples: np.ndarray,
    rate: int,
    codebooks: Iterable[int | None],
    codes: Tensor | None = None,
) -> tuple[dict[int | None, np.ndarray], Tensor]:
    """Returns audio like `samples` for each number of codebooks, and all the codes, in one pass.

    It encodes the samples, unless it is given their `codes`.
    """
    given = resample(samples, rate, codec.sample_rate)
    if codes is None:
        encoder = encoder_of(codec)
        codes = _encode(encoder, given, encoder.padded_length(given.shape[-1]))
        codes = codes[:, : codec.code_width()]
    sizes = given.shape[-1], rate, samples.shape[-1]
    return {
        k: as_original(codec, _decode(codec, codes[:, :k], 0), *sizes) for k in codebooks
    }, codes


def as_original(
    codec: Codec, decoded: np.ndarray, given: int, rate: int, length: int
) -> np.ndarray:
    """Cuts off the padding of so many `given` samples, and restores a `rate` and a `length`."""
    own = decoded[..., : given * codec.output_rate // codec.sample_rate]
    return with_length(resample(own, codec.output_rate, rate), length)


def codes_in_chunks(codec: Codec, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the codes [frames, codebooks] of audio that comes in blocks of any sizes."""
    width, codec = codec.code_width(), encoder_of(codec)
    for window in _windows(codec, blocks, codec.hop_length):
        length = input_length(codec, window.values.shape[-1])
        with window.context:
            codes = _encode(codec, window.values, length)[0, :width, window.kept].T
        yield (codes.long() if codec.codebook_sizes else codes.float()).cpu().numpy()


def audio_in_chunks(codec: Codec, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the audio of blocks of int64 codes [frames, codebooks], or of a VAE's float32 ones."""
    hop = codec.hop_length * codec.output_rate // codec.sample_rate
    for window in _windows(codec, (block.T for block in blocks), 1):
        codes = torch.tensor(window.values, device=device_of(codec))[None]
        with window.context:
            audio = _decode(codec, codes, window.first_frame)
        stop = window.kept.stop and window.kept.stop * hop
        yield audio[..., window.kept.start * hop : stop]


class _Window(NamedTuple):
    """A chunk of a recording, with the margins that the codec sees to each side of it."""

    values: np.ndarray  # [..., time]
    first_frame: int
    kept: slice  # the frames within it that equal those of one whole pass
    context: AbstractContextManager[None]  # to run the codec in


def _windows(codec: Codec, blocks: Iterable[np.ndarray], hop: int) -> Iterator[_Window]:
    """Regroups blocks [..., time], which have `hop` values for each frame, into windows."""
    reach = codec.receptive_field()
    if reach is None:
        yield _Window(np.concatenate([*blocks], -1), 0, slice(0, None), nullcontext())
        return
    margin = _frames_for(codec, reach)
    size = _frames_for(codec, int(_CHUNK_SECONDS * codec.sample_rate))
    memory = codec.new_memory() if isinstance(codec, HubCodec) else None
    past = Past().carried if isinstance(codec, SourceFilterCodec) else nullcontext
    held, first, start = None, 0, 0  # `held` begins at the frame `first`, and its chunk at `start`

    def window(values: np.ndarray, stop: int | None) -> _Window:
        frames = stop and stop + margin // 2  # that do not depend on where the window ends
        context = memory.carried(first, frames) if memory else past()
        return _Window(values, first, slice(start - first, stop), context)

    for block in blocks:
        held = block if held is None else np.concatenate([held, block], -1)
        while held.shape[-1] > (end := (start - first + size + margin) * hop):
            yield window(held[..., :end], start - first + size)
            start += size
            dropped = max(start - margin, 0) - first
            held, first = held[..., dropped * hop :], first + dropped
    assert held is not None
    yield window(held, None)


def input_length(codec: Codec, samples: int) -> int:
    """Returns the length to which audio is padded with zeros, before `encode` is given it."""
    if isinstance(codec, HubCodec):  # which pads the last frame in its own way
        return samples
    return _frames_for(codec, samples) * codec.hop_length


def _frames_for(codec: Codec, samples: int) -> int:
    """Returns the frames that hold so many samples, in whole groups."""
    return -(-samples // (codec.hop_length * codec.frame_multiple)) * codec.frame_multiple


def _encode(codec: Codec, samples: np.ndarray, length: int) -> Tensor:
    audio = torch.tensor(np.atleast_2d(with_length(samples, length)), device=device_of(codec))[None]
    return checked_codes(codec, audio)


def checked_codes(codec: Codec, audio: Tensor) -> Tensor:
    """Calls `encode`, and holds a user's class to its interface."""
    codes = codec.encode(audio)
    checks.check_codes(codec, "encode", audio, codes)
    checks.check_range(codec, "encode", codes)
    return codes


def _decode(codec: Codec, codes: Tensor, first_frame: int) -> np.ndarray:
    audio = codec.decode_from(codes, first_frame)
    checks.check_decoded(codec, codes, audio)
    return audio[0].squeeze(0).float().cpu().numpy()

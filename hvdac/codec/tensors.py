"""Codes padded batches that stay on their device. Everything here is called within `evaluating`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.codec import arrays
from hvdac.codec.batching import decode_padded, encode_padded
from hvdac.codec.inference import device_of
from hvdac.codec.latents import decode_latents, latents_of
from hvdac.models.interfaces import Codec
from hvdac.util.errors import UserError


def checked_audio(codec: Codec, audio: Any, lengths: Any) -> tuple[Tensor, list[int]]:
    """Returns a user's batch as float32, with zeros for its padding, and its lengths."""
    is_batch = isinstance(audio, Tensor) and audio.ndim == 3 and audio.numel()
    if not (is_batch and audio.is_floating_point() and audio.shape[1] == codec.audio_channels):
        raise UserError(
            f"The audio is {_described(audio)}. Give a tensor of floats, as [batch, "
            f"{codec.audio_channels}, samples]."
        )
    own = _checked_lengths(lengths, len(audio), audio.shape[2], "samples")
    return _cleared(audio.detach().float(), own), own


def encode(codec: Codec, audio: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns codes [batch, frames, codebooks] and their lengths, on the audio's device."""
    arrays.as_audio(peak := audio.abs().amax()[None])  # which refuses one that is not finite
    arrays.check_scale(peak.cpu().numpy(), "The audio")
    codes, frames = encode_padded(codec, audio.to(device_of(codec)), lengths)
    return _cleared(codes, frames).mT.to(audio.device), torch.tensor(frames, device=audio.device)


def decode(codec: Codec, given: Any, lengths: Any) -> Tensor:
    """Returns the audio of codes, or of latents, on their device."""
    values, frames = _checked_frames(codec, given, lengths)
    if values.is_floating_point():
        codes = values.new_zeros(1, codec.code_width(), 1)
        width = _latents(codec, codes.long() if codec.codebook_sizes else codes).shape[1]
        if values.shape[1] != width:
            raise UserError(
                f"The latents are {_described(given)}. Give floats [batch, frames, {width}], or "
                "codes as integers."
            )
        audio = decode_padded(codec, values, frames, lambda x: decode_latents(codec, x))
    else:
        audio = decode_padded(codec, values, frames)
    hop = codec.hop_length * codec.output_rate // codec.sample_rate
    audio = F.pad(audio, (0, given.shape[1] * hop - audio.shape[2]))
    return _cleared(audio, [count * hop for count in frames]).to(given.device)


def latents(codec: Codec, given: Any, lengths: Any) -> Tensor:
    """Returns the decoder's input [batch, frames, width], on the codes' device."""
    codes = _checked_frames(codec, given, lengths)[0]
    if codec.codebook_sizes and codes.is_floating_point():
        raise UserError(f"The codes are {_described(given)}. Give integers.")
    return _latents(codec, codes).mT.to(given.device)


def _latents(codec: Codec, codes: Tensor) -> Tensor:
    if (found := latents_of(codec, codes)) is None:
        raise UserError("This codec's `decoder` takes no latents. Give it codes, as integers.")
    return found


def _checked_frames(codec: Codec, given: Any, lengths: Any) -> tuple[Tensor, list[int]]:
    """Returns codes or latents as [batch, values, frames] on the codec's device, and lengths."""
    if not (isinstance(given, Tensor) and given.ndim == 3 and given.numel()):
        raise UserError(f"The codes are {_described(given)}. Give [batch, frames, codebooks].")
    frames = _checked_lengths(lengths, len(given), given.shape[1], "frames")
    if any(count % codec.frame_multiple for count in frames):
        raise UserError(f"This codec decodes groups of {codec.frame_multiple} frames. Give such.")
    given = given.float() if given.is_floating_point() else given.long()
    values = _cleared(given.mT, frames).to(device_of(codec))
    if given.is_floating_point():
        return values, frames
    for row, count in zip(given.cpu().numpy(), frames, strict=True):
        arrays.as_codes(row[:count], codec)  # a code out of range would end a GPU's process
    return values, frames


def _checked_lengths(lengths: Any, rows: int, most: int, unit: str) -> list[int]:
    if lengths is None:
        return [most] * rows
    own = torch.as_tensor(lengths)
    if own.shape != (rows,) or own.is_floating_point() or not ((own > 0) & (own <= most)).all():
        raise UserError(f"The lengths are {lengths}. Give {rows} integers, of 1 to {most} {unit}.")
    return list(own.tolist())


def _cleared(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns [batch, values, time] with zeros after each row's length."""
    ends = torch.tensor(lengths, device=x.device)[:, None, None]
    return x.masked_fill(torch.arange(x.shape[2], device=x.device) >= ends, 0)


def _described(given: Any) -> str:
    if isinstance(given, Tensor):
        return f"{given.dtype} {list(given.shape)}"
    return f"a {type(given).__name__}"

"""Checks the audio and the codes that a program gives to a trained codec."""

import warnings
from typing import Any

import numpy as np
import torch

from hvdac.data.signals import as_stereo
from hvdac.models.interfaces import Codec
from hvdac.tasks.codec.inference import check_codebooks
from hvdac.util.errors import UserError

_MOST_CHANNELS = 64


def as_audio(audio: Any, channels: int = 1, *, is_chunk: bool = False) -> np.ndarray:
    """Returns a user's audio as float32: [samples] for one channel, and [2, samples] for two.

    A stream's chunk may be empty, or have fewer samples than channels.
    """
    audio = _as_array(audio)
    if audio.dtype.kind != "f":
        raise UserError(f"The audio is {audio.dtype}. Give floating-point samples, from -1 to 1.")
    is_channels_first = audio.ndim == 2 and len(audio) <= min(audio.shape[1], _MOST_CHANNELS)
    is_channels_first |= audio.ndim == 2 and is_chunk and len(audio) == channels
    if not (audio.size or is_chunk) or not (audio.ndim == 1 or is_channels_first):
        raise UserError(
            f"The audio has the shape {list(audio.shape)}. Give an array of [samples] or "
            "[channels, samples]; soundfile's [samples, channels] needs a `.T`."
        )
    if not np.isfinite(audio).all():
        raise UserError("The audio has samples that are not finite. Remove or replace them.")
    rows = np.atleast_2d(audio).astype(np.float32)
    if channels == 2:
        return as_stereo(rows, "The audio")
    if len(rows) == 1:
        return rows[0]
    warnings.warn(
        f"The audio's {len(rows)} channels are averaged, as in a store. To code "
        "each row by itself, as for a batch, give list(audio).",
        stacklevel=4,
    )
    return np.ascontiguousarray(rows.T) @ np.full(len(rows), 1 / len(rows), np.float32)


def code_dtype(codec: Codec) -> type:
    return np.int64 if codec.codebook_sizes else np.float32


def as_codes(
    given: Any, codec: Codec, codebooks: int | None = None, *, is_chunk: bool = False
) -> np.ndarray:
    """Returns codes [frames, codebooks] that the codec can decode, with only so many `codebooks`.

    A stream's chunk may have any number of frames.
    """
    codes, sizes, width = _as_array(given), codec.codebook_sizes, codec.code_width()
    has_frames = codes.ndim == 2 and (len(codes) > 0 or is_chunk)
    if sizes:
        fits = has_frames and 0 < codes.shape[1] <= width and codes.dtype.kind in "iu"
        wanted = f"integers [frames, codebooks], with at least one frame and at most {width} "
        wanted += "codebooks"
    else:
        fits = has_frames and codes.shape[1] == width and codes.dtype.kind == "f"
        fits = fits and bool(np.isfinite(codes).all())
        wanted = f"this VAE's latents: finite floats [frames, {width}], with at least one frame"
    if not fits:
        raise UserError(f"The codes are {codes.dtype} {list(codes.shape)}. Give {wanted}.")
    if sizes or codebooks is not None:
        codes = _first_codebooks(codes, codec, codes.shape[1] if codebooks is None else codebooks)
    if not is_chunk:
        if len(codes) % codec.frame_multiple:
            raise UserError(
                f"The codes have {len(codes)} frames, but this codec decodes groups of "
                f"{codec.frame_multiple}. Give a multiple of that."
            )
        check_strides(codes, codec)
    return codes.astype(code_dtype(codec))


def check_strides(codes: np.ndarray, codec: Codec) -> None:
    """Refuses codes in which a coarse codebook's code does not last for its whole stride."""
    for book, (column, stride) in enumerate(zip(codes.T, codec.codebook_strides, strict=False)):
        if len(wrong := np.flatnonzero(column != column[::stride].repeat(stride))):
            raise UserError(
                f"Codebook {book} has one code for every {stride} frames, but its code changes at "
                f"frame {wrong[0]}. Repeat each of its codes {stride} times."
            )


def _first_codebooks(codes: np.ndarray, codec: Codec, count: int) -> np.ndarray:
    check_codebooks(codec, count)
    if count > codes.shape[1]:
        raise UserError(f"The codes have only {codes.shape[1]} codebooks. Ask for no more.")
    codes, sizes = codes[:, :count], codec.codebook_sizes
    if (outside := (codes < 0) | (codes >= sizes[:count])).any():
        frame, book = np.argwhere(outside)[0]
        raise UserError(
            f"Frame {frame} has the code {codes[frame, book]} in codebook {book}, which holds "
            f"0 to {sizes[book] - 1}. Remove any offsets and special tokens."
        )
    return codes


def _as_array(given: Any) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.is_floating_point() else given).detach().cpu().numpy()
    return np.asarray(given)

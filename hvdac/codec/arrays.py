"""Checks the audio and the codes that a program gives to a trained codec."""

import warnings
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from hvdac.audio.signals import MonoRule, as_stereo, channel_energies, chosen_channel, mean_of
from hvdac.codec.inference import check_codebooks
from hvdac.codec.usage import all_codebooks
from hvdac.models.interfaces import Codec
from hvdac.util.errors import UserError

Layout: TypeAlias = Literal["frames_first", "codebooks_first"]

_MOST_CHANNELS = 64
_LOUDEST = 16  # 24 dB over full scale. A larger sample is on the scale of integers
_LARGEST = 1e12  # as in a store: the squares of larger samples overflow float32
_AUDIO = (
    "floating-point samples as an array or a tensor, such as `soundfile.read(path)[0].T`, an "
    "AudioSignal's `audio_data` or a data set's `array`"
)
_CODES = (
    "`Tokens`, or codes as an array or a tensor, such as transformers' `audio_codes` or a "
    "DACFile's `codes`"
)


def as_rate(rate: Any, least: int = 1000) -> int:
    """Returns a user's sample rate as an integer."""
    rate = rate.item() if getattr(rate, "ndim", None) == 0 else rate  # as a DataLoader gives it
    if not (isinstance(rate, Real) and least <= float(rate) <= 768_000 and rate % 1 == 0):
        raise UserError(f"The sample rate is {rate!r}. Give it in Hz, from {least:,} to 768,000.")
    return int(float(rate))


def check_scale(audio: np.ndarray, name: object, is_levelled: bool = False) -> np.ndarray:
    """Returns audio that a model can take. Only audio that will be levelled may have any scale."""
    if (peak := float(np.abs(audio).max(initial=0))) > (_LARGEST if is_levelled else _LOUDEST):
        raise UserError(
            f"{name} has a peak of {peak:.5g}. Give samples from -1 to 1: divide those of 16 bits "
            "by 32768."
        )
    return audio


def is_batch(given: Any, dimensions: int) -> bool:
    """Tells several recordings from one, which as nested lists has so many `dimensions`."""
    if isinstance(given, list | tuple):
        return not given or dimensions_of(given) > dimensions
    return getattr(given, "ndim", 0) == 3


def dimensions_of(given: Any) -> int:
    """Counts the axes along the first items. Anything that is no number counts as a recording."""
    if isinstance(given, list | tuple):
        return 1 + (dimensions_of(given[0]) if given else 0)
    return 0 if isinstance(given, Real) else getattr(given, "ndim", 2)


def as_audio(
    audio: Any, channels: int = 1, *, is_chunk: bool = False, mono: MonoRule = "mix"
) -> np.ndarray:
    """Returns a user's audio as float32: [samples] for one channel, and [2, samples] for two.

    A stream's chunk may be empty, or have fewer samples than channels.
    """
    audio = _as_array(audio, "The audio is", _AUDIO)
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
    rows = np.atleast_2d(check_scale(audio, "The audio", is_levelled=True)).astype(np.float32)
    if channels == 2:
        return as_stereo(rows, "The audio")
    if len(rows) == 1:
        return rows[0]
    # A stream cannot change its channel from one chunk to the next.
    channel = None if is_chunk and mono == "mix" else chosen_channel(channel_energies(rows), mono)
    taken = "are averaged" if channel is None else f"give way to channel {channel}"
    warnings.warn(
        f"The audio's {len(rows)} channels {taken}, as in a store. To code each row by itself, as "
        "for a batch, give list(audio).",
        stacklevel=6,
    )
    return mean_of(rows) if channel is None else np.asarray(rows[channel])


def code_dtype(codec: Codec) -> type:
    return np.int64 if codec.codebook_sizes else np.float32


def from_levels(given: Any, codec: Codec) -> np.ndarray | None:
    """Returns SNAC's list of levels, each [frames] or [batch, frames], as [..., frames, levels].

    It returns None for anything else. Levels differ in length, which nothing else does.
    """
    if not (isinstance(given, list | tuple) and 1 < len(given) <= len(codec.codebook_strides)):
        return None
    if not all(isinstance(one, list | tuple | np.ndarray | torch.Tensor) for one in given):
        return None
    nested = [one for one in given if isinstance(one, list | tuple) and dimensions_of(one) > 1]
    if any(dimensions_of(one) > 2 or len({*map(np.size, one)}) > 1 for one in nested):
        return None  # a batch, of which each item is such a list
    levels = [_as_array(one, "A level is", _CODES) for one in given]
    if any(one.ndim not in (1, 2) for one in levels) or len({x.shape[-1] for x in levels}) == 1:
        return None
    repeated = [one.repeat(n, -1) for one, n in zip(levels, codec.codebook_strides, strict=False)]
    if len({one.shape for one in repeated}) == 1:
        return np.stack(repeated, -1)
    if levels[0].ndim == 2:  # a batch of recordings, with different numbers of codebooks
        return None
    raise UserError(
        f"The levels have {[len(one) for one in levels]} codes, but each code lasts for "
        f"{list(codec.codebook_strides)} frames. Give levels that cover the same frames."
    )


def frames_first(given: Any, codec: Codec, layout: Layout | None) -> np.ndarray:
    """Returns one recording's bare codes as [frames, codebooks], unless their layout is unclear."""
    codes, width = _as_array(given, "The codes are", _CODES), codec.code_width()
    if layout not in (None, "frames_first", "codebooks_first"):
        raise UserError(f"The layout is {layout!r}. Give 'frames_first' or 'codebooks_first'.")
    whole = len(all_codebooks(codec)[0]) or width
    if layout is None and codes.ndim == 2 and codes.shape[1] not in (width, whole):
        rows, columns = codes.shape
        if rows in (width, whole) or 0 < rows < min(columns, width):
            raise UserError(
                f"The codes have the shape {[rows, columns]}, whose axes look swapped: hvdac's are "
                "[frames, codebooks], and other libraries' [codebooks, frames]. Add "
                "layout='codebooks_first' for theirs, or layout='frames_first'."
            )
    return codes.T if layout == "codebooks_first" else codes


def as_codes(
    given: Any, codec: Codec, codebooks: int | None = None, *, is_chunk: bool = False
) -> np.ndarray:
    """Returns codes [frames, codebooks] that the codec can decode, with only so many `codebooks`.

    A stream's chunk may have any number of frames.
    """
    codes = _as_array(given, "The codes are", _CODES)
    sizes, width = codec.codebook_sizes, codec.code_width()
    if sizes and codes.ndim == 2 and codes.shape[1] <= len(all_codebooks(codec)[0]):
        codes = codes[:, :width]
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


def _as_array(given: Any, subject: str, wanted: str) -> np.ndarray:
    """Turns an array, a tensor or lists of those into an array of numbers."""

    def on_host(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return (part.float() if part.is_floating_point() else part).numpy(force=True)
        is_nested = isinstance(part, list | tuple) and part and not isinstance(part[0], Real)
        return [on_host(one) for one in part] if is_nested else part

    kind = type(given).__name__
    # NumPy would walk through anything that has items, such as an AudioSignal.
    if isinstance(given, list | tuple) or hasattr(given, "__array__"):
        try:
            if (array := np.asarray(on_host(given))).dtype.kind not in "OUS":
                return array
        except ValueError:
            kind += " whose parts differ in length"
    raise UserError(f"{subject} a {kind}. Give {wanted}.")

"""A trained codec for Python programs: audio in, tokens out, and back."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import numpy as np
import soxr
import torch

from hvdac.data.extract import as_stored
from hvdac.data.loudness import level, loudness
from hvdac.data.store import Store
from hvdac.models.interfaces import Codec
from hvdac.tasks.codec import inference
from hvdac.tasks.codec.codebooks import bits_per_frame
from hvdac.torchkit.device import cudnn_flag
from hvdac.util.errors import UserError

Array: TypeAlias = np.ndarray | torch.Tensor

_MOST_CHANNELS = 64
_READ = 1 << 22  # samples that are read at once, in search of a recording's peak


@dataclass(frozen=True, eq=False)
class Tokens:
    """The codes of one recording, with what `decode` needs to restore its length and level."""

    codes: np.ndarray
    """int64 [frames, codebooks]."""
    sample_rate: int
    """The recording's own sample rate."""
    shape: tuple[int, ...]
    """The shape that `decode` returns: [samples], or [1, samples]."""
    gain: float
    """The factor by which the audio was multiplied before it was encoded."""


class TrainedCodec:
    """What `hvdac.load` returns. It computes in fp32, and codes long audio in chunks."""

    module: Codec
    """The torch module, in eval mode."""
    loudness: float
    """The loudness that the codec was trained at, in LUFS. `encode` sets audio to it."""
    sample_rate: int
    """The codec's own sample rate, in Hz."""
    frame_rate: float
    """Frames in a second."""
    codebook_sizes: tuple[int, ...]
    """The number of codes in each codebook."""
    bitrate: float
    """Bits in a second, with all codebooks."""

    def __init__(self, module: Codec, loudness: float) -> None:
        self.module, self.loudness = module, loudness
        self.sample_rate = module.sample_rate
        self.frame_rate = module.sample_rate / module.hop_length
        self.codebook_sizes = tuple(module.codebook_sizes)
        self.bitrate = bits_per_frame(self.codebook_sizes) * self.frame_rate

    def __repr__(self) -> str:
        return (
            f"<{type(self.module).__name__}: {self.sample_rate} Hz, "
            f"{self.frame_rate:.4g} frames/s, {len(self.codebook_sizes)} codebooks, "
            f"{self.bitrate / 1000:.3g} kbit/s>"
        )

    @overload
    def encode(self, audio: Array, sample_rate: int, *, keep_level: bool = False) -> Any: ...

    @overload
    def encode(
        self, audio: Sequence[Array], sample_rate: int, *, keep_level: bool = False
    ) -> list[Tokens]: ...

    def encode(self, audio: Any, sample_rate: int, *, keep_level: bool = False) -> Any:
        """Turns floating-point audio, [samples] or [channels, samples], into `Tokens`.

        The audio is resampled and levelled exactly as for a token store, so the codes are that
        store's. With `keep_level` it is not levelled. Several channels are averaged, with a
        warning. A batch, which is a list of recordings or [batch, channels, samples], gives a list.
        """
        if not isinstance(sample_rate, int | np.integer) or not 1000 <= sample_rate <= 768_000:
            raise UserError(f"The sample rate is {sample_rate!r}. Give it in Hz, as an integer.")
        with full_precision(self.module):
            if isinstance(audio, Sequence) or np.ndim(audio) == 3:
                return [self._encode(one, int(sample_rate), keep_level) for one in audio]
            return self._encode(audio, int(sample_rate), keep_level)

    def decode(
        self, tokens: Tokens | Array | Sequence[Tokens | Array], *, codebooks: int | None = None
    ) -> Any:
        """Turns `Tokens` into float32 NumPy audio of the original's rate, length and level.

        Bare codes [frames, codebooks] give [samples] at the codec's own rate and loudness.
        `codebooks` keeps only the first so many, for a lower bitrate. A batch, which is a list or
        [batch, frames, codebooks], gives a list.
        """
        batch: Any = tokens
        if isinstance(tokens, Sequence):  # nested lists of numbers are one recording's codes
            is_batch = all(isinstance(one, Tokens) or np.ndim(one) > 1 for one in tokens)
        else:
            is_batch = not isinstance(tokens, Tokens) and tokens.ndim == 3
        with full_precision(self.module):
            if is_batch:
                return [self._decode(one, codebooks) for one in batch]
            return self._decode(tokens, codebooks)

    def _encode(self, audio: Any, rate: int, keep_level: bool) -> Tokens:
        mono = as_mono(audio)
        samples, measured = as_stored(mono, rate, self.sample_rate)
        peak = float(np.abs(samples).max(initial=0))
        gain = 1.0 if keep_level else gain_to(self.loudness, measured, peak)
        levelled = samples * np.float32(gain)
        length = max(len(levelled), 1)  # resampling may leave nothing of a sample or two
        chunks = inference.codes_in_chunks(self.module, lambda a, b: levelled[a:b], length)
        shape = (len(mono),) if np.ndim(audio) == 1 else (1, len(mono))
        return Tokens(np.concatenate([*chunks]), rate, shape, gain)

    def _decode(self, tokens: Any, codebooks: int | None) -> np.ndarray:
        codes = self._checked(tokens.codes if isinstance(tokens, Tokens) else tokens, codebooks)
        audio = np.concatenate([*inference.audio_in_chunks(self.module, codes)])
        if not isinstance(tokens, Tokens):
            return audio
        if tokens.sample_rate != self.sample_rate:
            audio = soxr.resample(audio, self.sample_rate, tokens.sample_rate)
        length = tokens.shape[-1]
        audio = np.pad(audio[:length], (0, max(length - len(audio), 0)))
        return (audio / np.float32(tokens.gain)).reshape(tokens.shape)

    def _checked(self, given: Any, codebooks: int | None) -> np.ndarray:
        codes = given.cpu().numpy() if isinstance(given, torch.Tensor) else np.asarray(given)
        most = len(self.codebook_sizes)
        if (
            codes.ndim != 2
            or not codes.size
            or codes.shape[1] > most
            or codes.dtype.kind not in "iu"
        ):
            raise UserError(
                f"The codes are {codes.dtype} {list(codes.shape)}. Give integers [frames, "
                f"codebooks], with at least one frame and at most {most} codebooks."
            )
        count = codes.shape[1] if codebooks is None else codebooks
        inference.check_codebooks(self.module, count)
        if count > codes.shape[1]:
            raise UserError(f"The codes have only {codes.shape[1]} codebooks. Ask for no more.")
        codes = codes[:, :count]
        if (outside := (codes < 0) | (codes >= self.codebook_sizes[:count])).any():
            frame, book = np.argwhere(outside)[0]
            raise UserError(
                f"Frame {frame} has the code {codes[frame, book]} in codebook {book}, which holds "
                f"0 to {self.codebook_sizes[book] - 1}. Remove any offsets and special tokens."
            )
        return codes


@contextmanager
def full_precision(codec: Codec) -> Iterator[None]:
    """Evaluates the codec without TF32, so that a GPU gives the codes of a CPU."""
    with inference.evaluating(codec), cudnn_flag("allow_tf32", False):
        yield


def gain_to(target: float, measured: float, peak: float) -> float:
    """Returns the gain from one loudness to another, or less where the peak would pass 1."""
    return float(np.float32(min(10 ** ((target - measured) / 20), 1 / (peak or 1))))


def stored_gain(store: Store, number: int, target: float) -> float:
    """Returns the gain that sets a stored recording to the loudness `target`."""
    starts = range(0, store.lengths[number], _READ)
    peak = max(float(np.abs(store.audio(number, at, at + _READ)).max()) for at in starts)
    return gain_to(target, store.recording(number).loudness, peak)


def reconstruct_recording(
    codec: TrainedCodec, audio: np.ndarray, rate: int, codebooks: int | None
) -> np.ndarray:
    """Codes each channel of [samples, channels], and keeps its rate, length and loudness."""
    result = np.zeros_like(audio)
    for channel, samples in enumerate(audio.T):
        if not (peak := float(np.abs(samples).max())):
            continue
        # At full scale, so that a very quiet recording is not under the loudness meter's gate.
        given = soxr.resample(np.pad(samples / peak, (0, rate // 100)), rate, codec.sample_rate)
        levelled = level(given, codec.sample_rate, codec.loudness)
        with full_precision(codec.module):
            decoded = inference.round_trip(codec.module, levelled, codebooks)
        decoded = soxr.resample(decoded, codec.sample_rate, rate)[: len(samples)]
        before, after = (loudness(x, rate) for x in (samples / peak, decoded))
        result[:, channel] = decoded * peak * 10 ** ((before - after) / 20)
    return result


def as_mono(audio: Any) -> np.ndarray:
    """Checks a user's audio, and returns it as float32 [samples]."""
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).detach().cpu().numpy()
    audio = np.asarray(audio)
    if audio.dtype.kind != "f":
        raise UserError(f"The audio is {audio.dtype}. Give floating-point samples, from -1 to 1.")
    is_channels_first = audio.ndim == 2 and len(audio) <= min(audio.shape[1], _MOST_CHANNELS)
    if not audio.size or not (audio.ndim == 1 or is_channels_first):
        raise UserError(
            f"The audio has the shape {list(audio.shape)}. Give an array of [samples] or "
            "[channels, samples]; soundfile's [samples, channels] needs a `.T`."
        )
    if not np.isfinite(audio).all():
        raise UserError("The audio has samples that are not finite. Remove or replace them.")
    channels = np.atleast_2d(audio).astype(np.float32)
    if len(channels) == 1:
        return channels[0]
    warnings.warn(
        f"The audio's {len(channels)} channels are averaged, as in a store. To code "
        "each row by itself, as for a batch, give list(audio).",
        stacklevel=4,
    )
    return np.ascontiguousarray(channels.T) @ np.full(len(channels), 1 / len(channels), np.float32)

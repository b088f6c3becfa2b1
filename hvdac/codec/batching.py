"""Codes many recordings, with the short ones sorted into batches of a bounded size.

Each gets what it would get alone, up to rounding. Everything here is called within `evaluating`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.audio.signals import with_length
from hvdac.codec import inference
from hvdac.codec.padding import can_pad, masked
from hvdac.extraction.tracks import Computed
from hvdac.formats.original import encoder_of
from hvdac.models import checks
from hvdac.models.interfaces import Codec
from hvdac.store.store import Store

T = TypeVar("T")

SHORT_SECONDS = 4  # a longer recording gains nothing from a batch, on any device
_BATCH_SECONDS = {"cpu": 3, "cuda": 32}  # with the padding. On a CPU, more falls out of the cache
_POOL_SECONDS = 120  # that are held to be sorted


def encode_clips(codec: Codec, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the codes [frames, codebooks] of each recording, at the codec's rate and level."""

    def together(own: list[np.ndarray]) -> Iterable[np.ndarray]:
        lengths = [clip.shape[-1] for clip in own]
        audio = np.stack([with_length(np.atleast_2d(clip), max(lengths)) for clip in own])
        codes, frames = encode_padded(codec, torch.from_numpy(audio).to(device), lengths)
        return (row[:, :n].T.copy() for row, n in zip(codes.cpu().numpy(), frames, strict=True))

    def alone(clip: np.ndarray) -> np.ndarray:
        return np.concatenate([*inference.codes_in_chunks(codec, [clip])])

    device, seconds = inference.device_of(codec), [x.shape[-1] / codec.sample_rate for x in clips]
    return in_batches(clips, seconds, device, together, alone)


def decode_clips(codec: Codec, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the audio of each recording's codes [frames, codebooks]."""

    def together(own: list[np.ndarray]) -> Iterable[np.ndarray]:
        if len({codes.shape[1] for codes in own}) > 1:
            return map(alone, own)
        frames = [*map(len, own)]
        padded = torch.from_numpy(np.stack([with_length(codes.T, max(frames)) for codes in own]))
        audio = decode_padded(codec, padded.to(device), frames).squeeze(1).float().cpu().numpy()
        hop = audio.shape[-1] // max(frames)
        return (row[..., : n * hop].copy() for row, n in zip(audio, frames, strict=True))

    def alone(codes: np.ndarray) -> np.ndarray:
        return np.concatenate([*inference.audio_in_chunks(codec, [codes])], -1)

    seconds = [len(codes) * codec.hop_length / codec.sample_rate for codes in clips]
    return in_batches(clips, seconds, device := inference.device_of(codec), together, alone)


def encode_padded(codec: Codec, audio: Tensor, lengths: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Turns audio [batch, channels, samples], with zeros after its `lengths`, into codes.

    Returns them as [batch, codebooks, frames], and the frames that each recording has.
    """
    width, codec = codec.code_width(), encoder_of(codec)
    lengths = [inference.input_length(codec, samples) for samples in lengths]
    frames = [-(-samples // codec.hop_length) for samples in lengths]

    def encode(rows: list[int]) -> Tensor:
        own = [lengths[row] for row in rows]
        length = own[0] if min(own) == max(own) else max(frames[x] for x in rows) * codec.hop_length
        given = F.pad(audio[rows], (0, length - audio.shape[2]))
        with masked(codec, True, own, length):
            return inference.checked_codes(codec, given)[:, :width]

    codes = _by_length(encode, lengths, can_pad(codec, is_encoder=True))
    return codes.long() if codec.codebook_sizes else codes.float(), frames


def decode_padded(
    codec: Codec,
    codes: Tensor,
    frames: Sequence[int],
    decode: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Turns codes [batch, codebooks, frames] into audio, of which each has its `frames`' worth."""

    def decoded(rows: list[int]) -> Tensor:
        own = [frames[row] for row in rows]
        given = codes[rows, :, : max(own)]
        with masked(codec, False, own, max(own)):
            audio = decode(given) if decode else codec.decode_from(given, 0)
        checks.check_decoded(codec, given, audio)
        return audio

    return _by_length(decoded, frames, can_pad(codec, is_encoder=False))


def _by_length(run: Callable[[list[int]], Tensor], lengths: Sequence[int], can_mix: bool) -> Tensor:
    """Runs all rows at once if lengths `can_mix`, and else those of each length by themselves."""
    if can_mix or min(lengths) == max(lengths):
        return run([*range(len(lengths))])
    order, results = sorted(range(len(lengths)), key=lengths.__getitem__), dict[int, Tensor]()
    for _, alike in itertools.groupby(order, lengths.__getitem__):
        results |= dict(zip(rows := [*alike], run(rows), strict=True))
    longest = results[order[-1]].shape[1]
    return torch.stack([F.pad(x, (0, longest - x.shape[1])) for _, x in sorted(results.items())])


def in_batches(
    items: Sequence[T],
    seconds: Sequence[float],
    device: torch.device,
    together: Callable[[list[T]], Iterable[np.ndarray]],
    alone: Callable[[T], np.ndarray],
) -> list[np.ndarray]:
    """Returns each item's result: from `together` with others of about its length, or `alone`."""
    results = dict[int, np.ndarray]()
    for batch in batches_of(seconds, device):
        own = [items[number] for number in batch]
        results |= dict(zip(batch, together(own) if own[1:] else [alone(*own)], strict=True))
    return [results[number] for number in range(len(items))]


def batches_of(seconds: Sequence[float], device: torch.device) -> list[list[int]]:
    """Returns batches of indices into `seconds`, of like lengths. A long recording is alone."""
    batches, budget = list[list[int]](), _BATCH_SECONDS.get(device.type, _BATCH_SECONDS["cpu"])
    for number in sorted(range(len(seconds)), key=seconds.__getitem__):
        own = seconds[number]
        if not batches or own > SHORT_SECONDS or (len(batches[-1]) + 1) * own > budget:
            batches.append([])
        batches[-1].append(number)
    return batches


def pools(items: Iterable[T], seconds: Callable[[T], float]) -> Iterator[list[T]]:
    """Divides recordings into runs that can be held in memory at once, to be sorted."""
    pool, held = [], 0.0
    for item in items:
        pool.append(item)
        if (held := held + seconds(item)) > _POOL_SECONDS:
            yield pool
            pool, held = [], 0.0
    if pool:
        yield pool


def for_recordings(
    store: Store,
    numbers: Iterable[int],
    prepared: Callable[[int], AbstractContextManager[Computed]],
    of_clips: Callable[[list[np.ndarray]], list[np.ndarray]],
    of_blocks: Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]],
) -> Iterator[Computed]:
    """Yields each recording's frames: a short one's from a batch, and a long one's in chunks.

    Use a recording's chunks before taking the next one.
    """

    def short_seconds(number: int) -> float:
        seconds = store.shape(number)[1] / store.sample_rate
        return seconds if seconds <= SHORT_SECONDS else 0

    for pool in pools(numbers, short_seconds):
        short, clips = {}, []
        for number in filter(short_seconds, pool):
            with prepared(number) as audio:
                short[number] = audio
                clips.append(np.concatenate([*audio.chunks], -1))
        frames = dict(zip(short, of_clips(clips), strict=True))
        for number in pool:
            if number in short:
                yield short[number]._replace(chunks=[frames[number]])
            else:
                with prepared(number) as audio:
                    yield audio._replace(chunks=of_blocks(audio.chunks))

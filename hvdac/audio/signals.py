"""Audio in memory, which is [samples] if it is mono and [channels, samples] if it is not."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import soxr

from hvdac.util.errors import UserError

# What a mono codec takes of several channels. Outside training, "random" is the first.
MonoRule = Literal["mix", "first", "random"]


def resample(audio: np.ndarray, source: int, target: int) -> np.ndarray:
    """Returns the audio at the rate `target`, with the nearest length and at least one sample."""
    if source == target:
        return audio
    length = max(round(audio.shape[-1] * target / source), 1)
    return with_length(soxr.resample(audio.T, source, target).T, length)


def with_length(audio: np.ndarray, length: int) -> np.ndarray:
    """Cuts the end of the audio, or pads it with zeros."""
    if (missing := length - audio.shape[-1]) <= 0:
        return audio[..., :length]
    return np.concatenate([audio, np.zeros((*audio.shape[:-1], missing), audio.dtype)], -1)


def first_samples(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Cuts audio that comes in blocks [samples, channels] to `length` samples."""
    for block in blocks:
        yield block[:length]
        length -= min(len(block), length)


def as_stereo(audio: np.ndarray, name: object) -> np.ndarray:
    """Returns [2, samples], in which mono audio is a source in the centre."""
    rows = np.atleast_2d(audio)
    if len(rows) > 2:
        raise UserError(f"{name} has {len(rows)} channels. Mix it down to stereo first.")
    return rows if len(rows) == 2 else rows.repeat(2, 0)


def as_mono(audio: np.ndarray) -> np.ndarray:
    """Returns the mean of the channels."""
    return audio if audio.ndim == 1 else np.asarray(audio.mean(0))


def mean_of(rows: np.ndarray) -> np.ndarray:
    """Returns the mean of float32 [channels, samples], rounded as extraction rounds it."""
    return np.ascontiguousarray(rows.T) @ np.full(len(rows), 1 / len(rows), np.float32)


def channel_energies(samples: np.ndarray) -> np.ndarray:
    """Returns the energy of the mean of samples [channels, samples], and then of each channel."""
    rows = np.vstack([samples.mean(0), samples])
    return np.asarray(np.einsum("ij,ij->i", rows, rows), np.float64)


def chosen_channel(energies: np.ndarray, rule: MonoRule = "mix") -> int | None:
    """Returns the channel to take, given their `channel_energies`, or None for their mean.

    Unrelated channels keep 1 / channels of their energy in the mean. Opposed ones keep far less,
    and then the loudest is taken.
    """
    if rule != "mix":
        return 0
    mean, own = energies[0], energies[1:]
    return int(own.argmax()) if mean < own.mean() / len(own) / 4 else None

"""Audio in memory, which is [samples] if it is mono and [channels, samples] if it is not."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from hvdac.util.errors import UserError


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

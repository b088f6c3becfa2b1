"""Levels a batch of excerpts and shifts their phase, on the device and with no read from it."""

import functools
import math

import numpy as np
import scipy.fft
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.audio.loudness import GATE, OFFSET, Weighting
from hvdac.torchkit.spectra import hann_window, stft


def finished(audio: Tensor, rate: int, targets: Tensor, turns: Tensor | None) -> Tensor:
    """Returns excerpts [batch, channels, samples] at the `targets` [batch], turned by `turns`.

    `target_of` and `turn_of` give those for one excerpt. All its channels get the same.
    """
    peaks = torch.linalg.vector_norm(audio, math.inf, (1, 2))
    factors = torch.maximum(_weighted_rms(audio, rate) / targets, peaks)  # so that none passes 1
    levelled = audio / factors[:, None, None]
    return levelled if turns is None else _shifted(levelled, rate, torch.view_as_complex(turns))


def target_of(loudness: float) -> np.ndarray:
    """Returns the K-weighted RMS that a loudness in LUFS stands for."""
    return np.array(10 ** ((loudness - OFFSET) / 20), np.float32)


def turn_of(angle: float) -> np.ndarray:
    return np.array([math.cos(angle), math.sin(angle)], np.float32)


def _weighted_rms(audio: Tensor, rate: int) -> Tensor:
    """Returns [batch]: what `audio.loudness.loudness` measures, before its logarithm."""
    length, window, hop = max(audio.shape[2], rate // 2), int(0.4 * rate), int(0.4 * rate * 0.25)
    size = scipy.fft.next_fast_len(audio.shape[2] + length, real=True)
    spectrum = torch.fft.rfft(audio, size) * _k_weighting(rate, length, size, audio.device)
    weighted = F.pad(torch.fft.irfft(spectrum, size)[..., :length], (0, -(length - window) % hop))
    powers = torch.linalg.vector_norm(weighted.unfold(2, window, hop), dim=(1, 3)).square()
    heard = F.threshold(powers, GATE, 0)  # [batch, windows]
    loud = heard * (heard > _mean_of_nonzero(heard)[:, None] / 10)
    return _mean_of_nonzero(loud).nan_to_num(GATE).sqrt()


def _mean_of_nonzero(values: Tensor) -> Tensor:
    return values.sum(1) / torch.linalg.vector_norm(values, 0, 1)


@functools.cache
def _k_weighting(rate: int, length: int, size: int, device: torch.device) -> Tensor:
    """Returns the filter's spectrum, scaled so that a window's sum of squares is its power."""
    impulse = np.zeros(length + -length % 256, np.float32)
    impulse[0] = 1
    response = Weighting(rate)(impulse)[:length].astype(float) / math.sqrt(int(0.4 * rate))
    return torch.from_numpy(np.fft.rfft(response, size).astype(np.complex64)).to(device)


def _shifted(audio: Tensor, rate: int, turns: Tensor) -> Tensor:
    """Multiplies an STFT of about 32 ms by complex `turns` [batch], as Descript's trainer does."""
    size = 2 ** math.ceil(math.log2(0.032 * rate))
    spectrum = stft(F.pad(audio, (size // 2, size // 2), "reflect"), size)
    frames = torch.fft.irfft(spectrum * turns[:, None, None, None]) * hann_window(
        size, audio.device
    )
    kept = slice(size // 2, size // 2 + audio.shape[2])
    return _overlap_add(frames)[..., kept] / _envelope(size, frames.shape[2], audio.device)[kept]


def _overlap_add(frames: Tensor) -> Tensor:
    """Adds up frames [..., count, size] at a quarter's hop, as the transpose of `unfold` does."""
    *others, count, size = frames.shape
    shape = [*others, (count + 3) * size // 4]
    total: Tensor = torch.ops.aten.unfold_backward(frames, shape, len(others), size, size // 4)
    return total


@functools.cache
def _envelope(size: int, count: int, device: torch.device) -> Tensor:
    return _overlap_add(hann_window(size, device).square().repeat(count, 1))

"""Turns a recording into a shard's blocks of 16-bit samples, and measures its loudness."""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hvdac.audio.loudness import Weighting, loudness_of_blocks
from hvdac.store.folder import BLOCK, SILENT_SCALE


class Blocks(NamedTuple):
    """Rows of a shard's datasets of these names. The channels take turns."""

    samples: np.ndarray
    scale: np.ndarray
    power: np.ndarray


class Packer:
    """Packs one recording, in the pieces that `regrouped` yields."""

    def __init__(self, rate: int, channels: int) -> None:
        self._weightings = [Weighting(rate) for _ in range(channels)]
        self._span = round(0.1 * rate / BLOCK)  # the blocks in one step of the loudness meter
        self._steps = array("f")

    def regrouped(self, pieces: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields [samples, channels] of whole steps with False, and then any rest with True."""
        size, held = 16 * self._span * BLOCK, np.empty((0, len(self._weightings)), np.float32)
        for piece in pieces:
            held = np.concatenate([held, piece]) if len(held) else piece
            while len(held) >= size:
                yield held[:size], False
                held = held[size:]
        yield held, True

    def pack(self, samples: np.ndarray) -> Blocks:
        blocks = [_rows(np.ascontiguousarray(one), BLOCK) for one in samples.T]
        weighted = [
            weighting(one.ravel()).reshape(-1, BLOCK)
            for weighting, one in zip(self._weightings, blocks, strict=True)
        ]
        power = _mean_squares(_in_turns(weighted))
        mono_power = power if len(blocks) == 1 else _mean_squares(np.mean(weighted, axis=0))
        self._steps.extend(_rows(mono_power, self._span).mean(axis=1))
        return Blocks(*_quantise(_in_turns(blocks)), power)

    def loudness(self) -> float:
        """Returns the loudness of the mean of the channels so far."""
        return loudness_of_blocks(np.asarray(self._steps), 10)


def _in_turns(channels: list[np.ndarray]) -> np.ndarray:
    """Interleaves each channel's blocks [blocks, BLOCK] into [blocks * channels, BLOCK]."""
    return channels[0] if len(channels) == 1 else np.stack(channels, axis=1).reshape(-1, BLOCK)


def _mean_squares(blocks: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", blocks, blocks) / BLOCK)


def _quantise(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int16 samples and a scale for each block, chosen to fit the block's own peak.

    Scales are powers of two, so 16-bit audio is stored exactly.
    """
    starts = np.arange(0, blocks.size, BLOCK)  # reduceat is quicker than max() over short rows
    high, low = (f.reduceat(blocks.ravel(), starts) for f in (np.maximum, np.minimum))
    peak = np.maximum(high / 32767, low / -32768)
    mantissa, exponent = np.frexp(np.maximum(peak, SILENT_SCALE))
    scale = np.ldexp(np.float32(1), exponent - (mantissa == 0.5))
    scaled = blocks * (1 / scale)[:, None]
    return np.rint(scaled, out=scaled).astype(np.int16).ravel(), scale


def _rows(values: np.ndarray, width: int) -> np.ndarray:
    """Pads `values` with zeros to a multiple of `width`, and returns them as [rows, width]."""
    if short := -len(values) % width:
        values = np.concatenate([values, np.zeros(short, values.dtype)])
    return values.reshape(-1, width)

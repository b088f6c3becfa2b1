"""Loudness in LUFS (ITU-R BS.1770), measured as Descript's trainer measures it."""

import functools
import math
from array import array
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

# A model's rule: the LUFS that its input is set to, or the range that it has heard if it is not.
LevelRule: TypeAlias = float | tuple[float, float]

UNLEVELLED = -36.0, -10.0  # the rule that is assumed of the families that level nothing
SILENCE = -70.0
OFFSET = -0.691  # dB, from a K-weighted power to LUFS
GATE = 10 ** ((SILENCE - OFFSET) / 10)  # the power of silence
_RUN = 64  # samples that one row of a matrix product filters


def _biquads(rate: int) -> list[np.ndarray]:
    """Returns a 4 dB shelf at 1.5 kHz and a 38 Hz high-pass, each [[b0, b1, b2], [1, a1, a2]]."""
    angle, gain = 2 * math.pi * min(1500 / rate, 0.25), 10 ** (4 / 40)
    cos, width = math.cos(angle), math.sqrt(2 * gain) * math.sin(angle)
    more, less = gain + 1, gain - 1
    shelf = [
        gain
        * np.array(
            [more + less * cos + width, -2 * (less + more * cos), more + less * cos - width]
        ),
        [more - less * cos + width, 2 * (less - more * cos), more - less * cos - width],
    ]
    cos, sin = math.cos(2 * math.pi * 38 / rate), math.sin(2 * math.pi * 38 / rate)
    high_pass = [(1 + cos) * np.array([0.5, -1, 0.5]), [1 + sin, -2 * cos, 1 - sin]]
    return [np.array(stage) / stage[1][0] for stage in (shelf, high_pass)]


@functools.cache
def _matrices(rate: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
    """Returns the filter as matrices that act on a run of samples and on its 4 values of state.

    They take samples to output, state to output, samples to state, and state to later states.
    """
    unit = np.eye(_RUN + 4)  # the filter is linear, so run it on each of those alone
    signal, state = unit[:_RUN], unit[_RUN:].reshape(2, 2, -1)
    for (b, a), held in zip(_biquads(rate), state, strict=True):
        for i, x in enumerate(signal):
            y = b[0] * x + held[0]
            held[:] = b[1] * x - a[1] * y + held[1], b[2] * x - a[2] * y
            signal[i] = y
    output, after = signal.T.astype(np.float32, order="C"), unit[_RUN:].T.copy()
    carries = [after[_RUN:]]  # the state's own decay over 1, 2, 4, ... runs, until it vanishes
    while abs(carries[-1]).max() > 1e-5:
        carries.append(carries[-1] @ carries[-1])
    return output[:_RUN], output[_RUN:], after[:_RUN].astype(np.float32), carries


class Weighting:
    """The K-weighting filter, over a recording that comes in pieces of a multiple of 64 samples.

    It uses matrix products, since filtering sample by sample would take a third of extraction's
    time.
    """

    def __init__(self, rate: int) -> None:
        self._matrices, self._state = _matrices(rate), np.zeros((1, 4))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        direct, from_state, to_state, carries = self._matrices
        runs = samples.astype(np.float32, copy=False).reshape(-1, _RUN)
        states = np.concatenate([self._state, runs @ to_state])
        for doubling, carry in enumerate(carries):  # a prefix sum
            states[2**doubling :] += states[: -(2**doubling)] @ carry
        self._state = states[-1:]
        weighted = runs @ direct
        weighted += states[:-1].astype(np.float32) @ from_state
        return np.asarray(weighted.ravel())


def loudness(samples: np.ndarray, rate: int) -> float:
    """Returns the loudness of audio [samples] or [channels, samples], whose powers are added.

    The audio is padded to half a second if it is shorter.
    """
    channels, length = np.atleast_2d(samples), max(samples.shape[-1], rate // 2)
    padded = np.zeros((len(channels), length + -length % _RUN), np.float32)
    padded[:, : channels.shape[1]] = channels
    weighted = [Weighting(rate)(channel)[:length] for channel in padded]
    window, hop = int(0.4 * rate), int(0.4 * rate * 0.25)
    spans = (slice(start, start + window) for start in _starts(length, window, hop))
    return _gated(sum(float(one[span] @ one[span]) for one in weighted) / window for span in spans)


class Meter:
    """Measures the loudness of audio that comes in blocks [samples, channels], in little memory."""

    def __init__(self, rate: int, channels: int) -> None:
        self._hop = int(0.1 * rate)
        self._weightings = [Weighting(rate) for _ in range(channels)]
        self._samples = np.zeros((0, channels), np.float32)  # that make no whole run yet
        self._squares = np.zeros(0)  # that make no whole hop yet
        self._powers = array("d")  # of each hop

    def add(self, block: np.ndarray) -> None:
        held = np.concatenate([self._samples, block])
        runs, self._samples = np.split(held, [len(held) - len(held) % _RUN])
        pairs = zip(self._weightings, runs.T, strict=True)
        new = sum(np.square(weighting(one), dtype=float) for weighting, one in pairs)
        squares = np.concatenate([self._squares, new])
        hops, self._squares = np.split(squares, [len(squares) - len(squares) % self._hop])
        self._powers.extend(hops.reshape(-1, self._hop).mean(1))

    def loudness(self, gain: float = 1) -> float:
        """Returns the loudness that the audio so far has at this gain."""
        rest = self._squares.sum() + np.square(self._samples, dtype=float).sum()
        powers = np.array([*self._powers, rest / self._hop] if rest else self._powers)
        return loudness_of_blocks(powers * gain**2, 10)


def loudness_of_blocks(power: np.ndarray, per_second: float) -> float:
    """Returns the loudness, to the nearest block, from the K-weighted mean squares of blocks."""
    window, hop = round(0.4 * per_second), round(0.1 * per_second)
    starts = _starts(max(len(power), window + hop), window, hop)
    return _gated(float(power[start : start + window].sum()) / window for start in starts)


def _starts(length: int, window: int, hop: int) -> range:
    return range(0, length - window + hop, hop)


def _gated(powers: Iterator[float]) -> float:
    """Averages the windows' powers in LUFS, after the standard's absolute and relative gates."""
    heard = array("d", (power for power in powers if power > GATE))  # compact, for long recordings
    if not heard:
        return SILENCE
    floor = sum(heard) / len(heard) / 10
    loud = array("d", (power for power in heard if power > floor))
    return OFFSET + 10 * math.log10(sum(loud) / len(loud))


def as_rule(saved: Any) -> LevelRule:
    """Reads a rule as JSON holds it. Raises `ValueError` or `TypeError` for anything else."""
    if isinstance(saved, list | tuple):
        low, high = map(float, saved)
        return low, high
    return float(saved)


def describe_rule(rule: LevelRule) -> str:
    return f"{rule[0]:g} to {rule[1]:g} LUFS" if isinstance(rule, tuple) else f"{rule:g} LUFS"


def level(samples: np.ndarray, rate: int, target: float) -> np.ndarray:
    """Scales all channels alike to `target` LUFS, or lower if its peak would pass 1."""
    gain = 10 ** ((target - loudness(samples, rate)) / 20)
    peak = float(np.abs(samples).max())
    return samples * np.float32(gain if gain * peak <= 1 else 1 / peak)

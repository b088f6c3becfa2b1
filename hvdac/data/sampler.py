"""The DAC recipe's excerpts, as a pure function of the seed and a position in the stream."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hvdac.data.loudness import level, loudness_of_blocks
from hvdac.data.spectra import shift_phase
from hvdac.data.store import BLOCK, Store
from hvdac.util.errors import UserError
from hvdac.util.settings import Count, Decibels, Positive, Weight

_MAX_CYCLE = 100_000  # turns; weights are met to one part in this many


@dataclass(frozen=True)
class Sampling:
    seconds: Positive = 0.38
    valid_seconds: Positive = 5.0
    valid_clips: Count = 250
    loudness: Decibels = -16.0
    min_loudness: Decibels = -40.0
    tries: Count = 8
    shift_phase: bool = True
    weights: dict[str, Weight] = field(default_factory=dict)


class Draw(NamedTuple):
    store: Store
    recording: int
    start: int
    angle: float

    def __str__(self) -> str:
        found = self.store.recording(self.recording)
        seconds = found.offset + self.start / self.store.sample_rate
        return f"{found.id} ({found.path} at {seconds:.2f} s)"


def keyed(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The random numbers for one purpose at one place in the run, whichever rank asks."""
    key = (int.from_bytes(purpose.encode(), "big"), *position)
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)))


class Mix:
    """Groups take turns by weight, and each deals out its recordings, shuffled anew each round.

    Groups of one name in several stores are one group.
    """

    def __init__(self, stores: Sequence[Store], weights: Mapping[str, float], seed: int) -> None:
        self._stores, self._seed = stores, seed
        self._offsets = np.cumsum([0, *map(len, stores)])
        members: dict[str, list[np.ndarray]] = {}
        stored: dict[str, float] = {}
        for store, offset in zip(stores, self._offsets, strict=False):
            for number, (name, weight) in enumerate(store.groups.items()):
                found = np.flatnonzero(store.group_numbers == number) + offset
                members.setdefault(name, []).append(found)
                if stored.setdefault(name, weight) != weight and name not in weights:
                    raise UserError(
                        f"The stores weigh the group {name} differently. Choose its weight with "
                        f"--set data.weights.{name}=W."
                    )
        if unknown := weights.keys() - stored.keys():
            raise UserError(
                f"data.weights names {min(unknown)}, but the groups are: {', '.join(stored)}."
            )
        self.weights = {name: weight for name, weight in (stored | dict(weights)).items() if weight}
        if not self.weights:
            raise UserError("data.weights leaves no group to draw from. Raise one above 0.")
        self.members = [np.concatenate(members[name]) for name in self.weights]
        self._turns = _turns(list(self.weights.values()))
        slots = [((i + 0.5) / n, g, i) for g, n in enumerate(self._turns) for i in range(n)]
        self._cycle = [(group, turn) for _, group, turn in sorted(slots)]
        self._order = functools.lru_cache(2 * len(self.members))(self._shuffled)

    def __getitem__(self, position: int) -> tuple[Store, int]:
        cycles, slot = divmod(position, len(self._cycle))
        group, turn = self._cycle[slot]
        rounds, place = divmod(cycles * self._turns[group] + turn, len(self.members[group]))
        return self.locate(self._order(group, rounds)[place])

    def locate(self, member: int) -> tuple[Store, int]:
        which = int(self._offsets.searchsorted(member, "right")) - 1
        return self._stores[which], int(member - self._offsets[which])

    def total_samples(self) -> int:
        lengths = np.concatenate([store.lengths for store in self._stores])
        return sum(int(lengths[members].sum()) for members in self.members)

    def _shuffled(self, group: int, rounds: int) -> np.ndarray:
        return keyed(self._seed, "order", group, rounds).permutation(self.members[group])


def _turns(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the weights' proportions."""
    shares = [Fraction(w / sum(weights)).limit_denominator(_MAX_CYCLE) for w in weights]
    cycle = min(math.lcm(*(share.denominator for share in shares)), _MAX_CYCLE)
    return [max(round(share * cycle), 1) for share in shares]


class Excerpts:
    """The training stream: `excerpts[position]` is float32 [length]."""

    def __init__(self, stores: Sequence[Store], sampling: Sampling, seed: int) -> None:
        self._sampling, self._seed = sampling, seed
        self.mix = Mix(stores, sampling.weights, seed)
        self.length = int(sampling.seconds * stores[0].sample_rate)

    def draw(self, position: int) -> Draw:
        store, recording = self.mix[position]
        random = keyed(self._seed, "excerpt", position)
        angle = random.uniform(-math.pi, math.pi)
        start = _loud_start(store, recording, self.length, self._sampling, random)
        return Draw(store, recording, start, angle)

    def __getitem__(self, position: int) -> np.ndarray:
        return self.read(self.draw(position))

    def read(self, draw: Draw) -> np.ndarray:
        """Returns a draw's samples, levelled and phase-shifted, as float32 [length]."""
        store, recording, start, angle = draw
        samples = _padded(store.audio(recording, start, start + self.length), self.length)
        samples = level(samples, store.sample_rate, self._sampling.loudness)
        if self._sampling.shift_phase:
            samples = shift_phase(samples, store.sample_rate, angle)
        return samples


class Clips:
    """The validation set: a levelled clip from each of some recordings, the same for any seed.

    Short recordings keep their length, down to `shortest`: silence would flatter the scores.
    """

    def __init__(self, store: Store, sampling: Sampling, shortest: int) -> None:
        self._store, self._sampling, self._shortest = store, sampling, shortest
        self._length = int(sampling.valid_seconds * store.sample_rate)
        groups = [
            keyed(0, "clips", number).permutation(members)[: sampling.valid_clips]
            for number, members in enumerate(Mix([store], {}, 0).members)
        ]
        turns = sorted((turn, int(r)) for members in groups for turn, r in enumerate(members))
        self.recordings = [recording for _, recording in turns[: sampling.valid_clips]]

    def __len__(self) -> int:
        return len(self.recordings)

    def __getitem__(self, number: int) -> np.ndarray:
        store, recording = self._store, self.recordings[number]
        random = keyed(0, "clip", recording)
        start = _loud_start(store, recording, self._length, self._sampling, random)
        samples = _padded(store.audio(recording, start, start + self._length), self._shortest)
        return level(samples, store.sample_rate, self._sampling.loudness)


def _loud_start(
    store: Store, recording: int, length: int, sampling: Sampling, random: np.random.Generator
) -> int:
    """Judges each try by the stored powers, and keeps the last if all are quiet."""
    room = int(store.lengths[recording]) - length
    if room <= 0:
        return 0
    *tries, last = random.integers(0, room, sampling.tries, endpoint=True).tolist()
    for start in tries:
        power = store.power(recording, start, start + length)
        if loudness_of_blocks(power, store.sample_rate / BLOCK) > sampling.min_loudness:
            return int(start)
    return int(last)


def _padded(samples: np.ndarray, length: int) -> np.ndarray:
    return samples if len(samples) >= length else np.pad(samples, (0, length - len(samples)))

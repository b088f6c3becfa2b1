"""Chooses the recording at each position of the training stream."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash

from hvdac.store import upgrade
from hvdac.store.store import PLACES_PER_CHUNK, Store, read_lengths
from hvdac.util.errors import UserError

By: TypeAlias = Literal["auto", "recording", "duration"]

MAX_SHUFFLE_TABLE = 1 << 22  # recordings; more are shuffled by a keyed permutation
_MAX_CYCLE = 100_000  # turns; weights are met to one part in this many
_FEISTEL_ROUNDS = 6
_RUN = PLACES_PER_CHUNK  # recordings whose total length is kept, for sampling by duration
# These three decide which examples a run with `by: auto` draws, so they can never change.
_LOPSIDED = 2  # see `Pool.is_lopsided`
_LEAST_SECONDS = 0.4  # about an excerpt: a shorter recording is drawn as if it were this long
_SURVEYED_RUNS = 4096


def rng_for(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Returns the random numbers for one purpose at one place in the run, whichever rank asks."""
    key = (int.from_bytes(purpose.encode(), "big"), *position)
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)))


def permuted(place: int, count: int, key: bytes) -> int:
    """Returns item `place` of a shuffle of `range(count)` that `key` chooses, with no table.

    A Feistel network permutes the numbers of an even count of bits. It is applied again until the
    result is under `count`, which takes fewer than four passes on average.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for number in range(_FEISTEL_ROUNDS):
            noise = xxhash.xxh3_64_intdigest(key + right.to_bytes(8), number)
            left, right = right, left ^ (noise & mask)
        place = left << bits | right
        if place < count:
            return place


def shuffles_without_table(stores: Sequence[Store]) -> bool:
    """Tells whether these stores' recordings are shuffled by `permuted`, and not by a table."""
    is_large = sum(map(len, stores)) > MAX_SHUFFLE_TABLE
    return is_large and not all(map(upgrade.needs_shuffle_table, stores))


class _Span(NamedTuple):
    """Consecutive recordings of one store."""

    store: Store
    first: int
    recordings: int
    samples: int


class Pool:
    """The recordings that have one group's name, in all the stores, numbered from 0."""

    def __init__(self, spans: list[_Span]) -> None:
        self._spans = spans
        self._firsts = [0, *itertools.accumulate(span.recordings for span in spans)]
        self.samples = sum(span.samples for span in spans)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, member: int) -> tuple[Store, int]:
        which = bisect.bisect(self._firsts, member) - 1
        return self._spans[which].store, self._spans[which].first + member - self._firsts[which]

    def at_sample(self, sample: int) -> tuple[Store, int]:
        """Returns the recording that holds this sample, if all were laid end to end."""
        members, starts = self._runs
        run = int(starts.searchsorted(sample, "right")) - 1
        store, first = self[int(members[run])]
        ends = read_lengths(store, first, first + int(members[run + 1] - members[run])).cumsum()
        return store, first + int(ends.searchsorted(sample - starts[run], "right"))

    def is_lopsided(self) -> bool:
        """Tells whether equal draws of each recording would misrepresent the group's audio.

        Short recordings are repeated too often if the mean length is over twice the harmonic mean.
        Long ones are starved if the recording around a random sample is on average over twice the
        mean length. Utterances of 2 to 20 seconds are neither. Past a million, a survey decides.
        """
        surveyed = []
        for member in range(0, len(self), max(_RUN, len(self) // _SURVEYED_RUNS)):
            for span, first in zip(self._spans, self._firsts, strict=False):
                start, stop = max(member - first, 0), min(member + _RUN - first, span.recordings)
                if start < stop:
                    own = read_lengths(span.store, span.first + start, span.first + stop)
                    surveyed.append(own.clip(_LEAST_SECONDS * span.store.sample_rate))
        lengths = np.concatenate(surveyed)
        repeated = (1 / lengths).mean() * self.samples / len(self)
        return bool(max(repeated, (lengths**2).mean() / lengths.mean() ** 2) > _LOPSIDED)

    @functools.cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first member and the first sample of each short run of recordings, and the ends."""
        members, totals = [], [np.zeros(1, np.int64)]
        for span, member in zip(self._spans, self._firsts, strict=False):
            for done in range(0, span.recordings, 1024 * _RUN):
                stop = min(done + 1024 * _RUN, span.recordings)
                lengths = read_lengths(span.store, span.first + done, span.first + stop)
                cuts = np.arange(0, len(lengths), _RUN)
                members.append(member + done + cuts)
                totals.append(np.add.reduceat(lengths, cuts))
        return np.append(np.concatenate(members), len(self)), np.concatenate(totals).cumsum()


class Mix:
    """`mix[position]` is a store and the number of a recording in it.

    Groups take turns in proportion to their weights. By "recording", a group deals out each of its
    recordings once in a round, in a new order each round. By "duration", it draws a recording with
    a chance in proportion to its length. "auto" is by duration for a lopsided group, and else by
    recording. Groups of one name in several stores are one group.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        weights: Mapping[str, float],
        seed: int,
        by: By = "recording",
    ) -> None:
        self._seed, self._has_tables = seed, not shuffles_without_table(stores)
        spans: dict[str, list[_Span]] = {}
        stored: dict[str, float] = {}
        for store in stores:
            for name, weight in store.groups.items():
                if stored.setdefault(name, weight) != weight and name not in weights:
                    raise UserError(
                        f"The stores weigh the group {name} differently. Choose its weight with "
                        f"--set data.weights.{name}=W."
                    )
            names = list(store.groups)
            for group, *facts in store.header["spans"]:
                spans.setdefault(names[group], []).append(_Span(store, *facts))
        if unknown := weights.keys() - stored.keys():
            raise UserError(
                f"data.weights names {min(unknown)}, but the groups are: {', '.join(stored)}."
            )
        self.weights = {name: weight for name, weight in (stored | dict(weights)).items() if weight}
        if not self.weights:
            raise UserError("data.weights leaves no group to draw from. Raise one above 0.")
        self.groups = [Pool(spans[name]) for name in self.weights]
        self.by_duration = [
            group.is_lopsided() if by == "auto" else by == "duration" for group in self.groups
        ]
        self._turns = _turns(list(self.weights.values()))
        slots = [((i + 0.5) / n, g, i) for g, n in enumerate(self._turns) for i in range(n)]
        self._cycle = [(group, turn) for _, group, turn in sorted(slots)]
        self._table = functools.lru_cache(2 * len(self.groups))(self._shuffled)

    def __getitem__(self, position: int) -> tuple[Store, int]:
        cycles, slot = divmod(position, len(self._cycle))
        number, turn = self._cycle[slot]
        group = self.groups[number]
        if self.by_duration[number]:
            sample = rng_for(self._seed, "duration", position).integers(group.samples)
            return group.at_sample(int(sample))
        rounds, place = divmod(cycles * self._turns[number] + turn, len(group))
        if self._has_tables:
            return group[int(self._table(number, rounds)[place])]
        return group[permuted(place, len(group), f"{self._seed} {number} {rounds} ".encode())]

    def total_samples(self) -> int:
        """Returns the length of all the recordings that can be drawn."""
        return sum(group.samples for group in self.groups)

    def _shuffled(self, number: int, rounds: int) -> np.ndarray:
        return rng_for(self._seed, "order", number, rounds).permutation(len(self.groups[number]))


def _turns(weights: Sequence[float]) -> list[int]:
    """Returns the smallest whole numbers in the weights' proportions."""
    shares = [Fraction(w / sum(weights)).limit_denominator(_MAX_CYCLE) for w in weights]
    cycle = min(math.lcm(*(share.denominator for share in shares)), _MAX_CYCLE)
    return [max(round(share * cycle), 1) for share in shares]

"""Training excerpts and validation clips, as pure functions of the seed and a position."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from hvdac.audio.loudness import LevelRule, level, loudness_of_blocks
from hvdac.audio.signals import MonoRule, as_stereo, channel_energies, chosen_channel, with_length
from hvdac.sampling.mix import By, Mix, rng_for
from hvdac.sampling.tracks import Alignment, Frames
from hvdac.store.folder import BLOCK
from hvdac.store.store import Store
from hvdac.util import host
from hvdac.util.settings import Count, Decibels, Repeats, Seconds, Weight

SCORING_LOUDNESS = -16.0  # in LUFS; the spectral distances depend on the level

_READERS = 16  # threads, which mostly wait for the file system
_SLOW_READ_SECONDS = 0.001  # of waiting, for one excerpt
_THREADED_SECONDS = 0.5  # after which reading without threads is tried again


@dataclass(frozen=True)
class Sampling:
    """How excerpts are drawn: a config's `data` section. The defaults are the paper's settings."""

    seconds: Seconds = 0.38  # the length of a training excerpt
    valid_seconds: Seconds = 5.0  # the greatest length of a validation clip
    valid_clips: Count = 250  # the greatest number of validation clips
    loudness: Decibels = -16.0  # every excerpt is set to this, in LUFS
    loudness_range: tuple[Decibels, Decibels] | None = None  # or else to a random level in this
    min_loudness: Decibels = -40.0  # a quieter excerpt is drawn again
    tries: Repeats = 8  # the most draws for one excerpt
    shift_phase: bool = True  # whether each excerpt gets a random phase shift
    weights: dict[str, Weight] = field(default_factory=dict)  # replace the groups' stored weights
    by: By = "auto"  # what has an equal chance within a group
    # "recording" takes one clip from each, and scores it at the level that it is coded at.
    valid_by: Literal["duration", "recording"] = "duration"
    mono: MonoRule = "mix"  # what to take where a store keeps channels
    tracks: tuple[str, ...] = ()  # of the training stores, whose frames each batch is to have

    def __post_init__(self) -> None:
        if self.loudness_range and self.loudness_range[0] >= self.loudness_range[1]:
            raise ValueError("give loudness_range as [quietest, loudest], such as [-36, -10]")

    def level_rule(self) -> LevelRule:
        return self.loudness_range or self.loudness

    def draw_loudness(self, seed: int, position: int) -> float:
        if self.loudness_range is None:
            return self.loudness
        return rng_for(seed, "loudness", position).uniform(*self.loudness_range)


class Draw(NamedTuple):
    """Where an excerpt lies, and the random choices that were made for it."""

    store: Store
    recording: int
    start: int  # in samples
    channel: int | None = None  # None means all of the recording's channels, or their mean
    angle: float = 0  # of the phase shift
    loudness: float = Sampling.loudness  # to which it is set
    frames: Frames | None = None  # of the run's tracks

    def __str__(self) -> str:
        found = self.store.recording(self.recording)
        seconds = found.offset + self.start / self.store.sample_rate
        return f"{found.id} ({found.path} at {seconds:.2f} s)"


class Excerpts:
    """The training stream: `batch` gives the excerpts at any positions.

    They are as they were recorded. Each one's `Draw` has the loudness and the phase shift that the
    step then gives it, for the whole batch at once.

    With tracks, excerpts start on their frames. A track may have been computed from the audio at
    one level and phase. The excerpts are then `exact`: each gets its recording's gain and channel
    here, and nothing more later. `margins` names more tracks, as for `Alignment`.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        sampling: Sampling,
        seed: int,
        stereo: bool = False,
        margins: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        self._sampling, self._seed, self._stereo = sampling, seed, stereo
        self.mix = Mix(stores, sampling.weights, seed, sampling.by)
        self.length = int(sampling.seconds * stores[0].sample_rate)
        names = [*(margins or ()), *sampling.tracks]
        self.alignments = {x: Alignment(x, names, self.length, margins) for x in stores if names}
        self.are_exact = any(one.is_exact for one in self.alignments.values())
        self._readers = ThreadPoolExecutor(_READERS, "read")  # its threads start on first use
        self._threads_until = -math.inf
        host.undo_later(self._readers.shutdown)

    def draw(self, position: int) -> Draw:
        """Chooses the excerpt at a position, without reading its samples."""
        return self._draw_in(*self.mix[position], position)

    def batch(self, positions: Iterable[int]) -> tuple[list[Draw], np.ndarray]:
        """Returns the draws at these positions, and their samples as [batch, channels, length].

        Where reads are slow, threads wait for them side by side.
        """
        places = [(position, *self.mix[position]) for position in positions]
        draws, audio = [], np.zeros((len(places), 1 + self._stereo, self.length), np.float32)
        for row, (draw, samples) in enumerate(self._fetched(places)):
            draws.append(draw)
            audio[row, :, : samples.shape[-1]] = samples
            if draw.frames and draw.frames.place:
                audio[row] *= np.float32(draw.frames.place.gain)
        return draws, audio

    def _fetched(self, places: list[tuple[int, Store, int]]) -> Iterator[tuple[Draw, np.ndarray]]:
        """Threads add a quarter to the CPU time, so they are used only after a read has waited."""
        done = 0
        while done < len(places) and time.monotonic() > self._threads_until:
            began, cpu_began = time.monotonic(), time.thread_time()
            fetched = self._fetch(places[done])
            if time.monotonic() - began - (time.thread_time() - cpu_began) > _SLOW_READ_SECONDS:
                self._threads_until = time.monotonic() + _THREADED_SECONDS
            done += 1
            yield fetched
        yield from self._readers.map(self._fetch, places[done:])

    def _fetch(self, place: tuple[int, Store, int]) -> tuple[Draw, np.ndarray]:
        position, store, recording = place
        draw = self._draw_in(store, recording, position)
        return draw, _samples(draw, self.length, self._stereo)

    def _draw_in(self, store: Store, recording: int, position: int) -> Draw:
        random = rng_for(self._seed, "excerpt", position)
        angle = random.uniform(-math.pi, math.pi)
        alignment, sampling = self.alignments.get(store), self._sampling
        grid = alignment.grid if alignment else 1
        draw = _loud_draw(store, recording, self.length, sampling, self._stereo, random, grid=grid)
        if alignment:
            frames = alignment.read(recording, draw.start)
            channel = frames.place.channel if frames.place else draw.channel
            draw = draw._replace(frames=frames, channel=channel)
        return draw._replace(angle=angle, loudness=sampling.draw_loudness(self._seed, position))


class _Part(NamedTuple):
    """One of the equal parts of a recording, each of which has room for a validation clip."""

    recording: int
    number: int
    parts: int


class Clips:
    """The validation set: `clips[number]` is a levelled excerpt, the same for any seed.

    The groups take turns, so that each is heard. Within one, a recording has a chance for each
    clip that it has room for. A short recording is padded only up to `shortest`, since silence
    would flatter the scores.
    """

    def __init__(
        self,
        store: Store,
        sampling: Sampling,
        shortest: int,
        stereo: bool = False,
        keep_level: bool = False,
    ) -> None:
        self._store, self._sampling, self._shortest = store, sampling, shortest
        self._stereo, self._keep_level = stereo, keep_level
        self._length = int(sampling.valid_seconds * store.sample_rate)
        groups = [number for number, weight in enumerate(store.groups.values()) if weight]
        chosen = [self._choose_parts(group, seed) for seed, group in enumerate(groups)]
        turns = [(turn, part) for parts in chosen for turn, part in enumerate(parts)]
        self._parts = [part for _, part in sorted(turns)[: sampling.valid_clips]]
        self.recordings = [part.recording for part in self._parts]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, number: int) -> np.ndarray:
        draw = self._draw(self._parts[number])
        samples = _samples(draw, self._length, self._stereo)
        samples = with_length(samples, max(samples.shape[-1], self._shortest))
        return (
            samples if self._keep_level else level(samples, self._store.sample_rate, draw.loudness)
        )

    def place(self, number: int) -> tuple[int, int]:
        """Returns a clip's recording, and the sample at which it starts."""
        draw = self._draw(self._parts[number])
        return draw.recording, draw.start

    def scoring_gain(self, clip: np.ndarray) -> float:
        """Returns the factor that sets a clip to the level at which every codec is scored."""
        is_there = self._sampling.level_rule() == SCORING_LOUDNESS or not clip.any()
        if is_there or self._sampling.valid_by == "recording":
            return 1.0
        levelled = level(clip, self._store.sample_rate, SCORING_LOUDNESS)
        return float(np.abs(levelled).max() / np.abs(clip).max())

    def _choose_parts(self, group: int, seed: int) -> list[_Part]:
        """Returns up to `valid_clips` parts of a group's recordings, in a random order."""
        store, most = self._store, self._sampling.valid_clips
        recordings = np.flatnonzero(store.group_numbers == group)
        counts = np.maximum(store.lengths[recordings] // self._length, 1)
        if self._sampling.valid_by == "recording":
            counts[:] = 1
        ends = counts.cumsum()
        drawn = rng_for(0, "clips", seed).permutation(ends[-1])[: most * self._sampling.tries]
        owners = ends.searchsorted(drawn, "right")
        facts = recordings[owners], drawn - (ends - counts)[owners], counts[owners]
        parts = [_Part(*one) for one in np.stack(facts, 1).tolist()]
        return list(itertools.islice(filter(self._has_sound, parts), most)) or parts[:most]

    def _has_sound(self, part: _Part) -> bool:
        """Tells a part from a pause in a long recording, of which levelling would make noise."""
        least = self._sampling.min_loudness
        if part.parts == 1 or self._store.recording(part.recording).loudness <= least:
            return True
        return _is_loud(self._draw(part), self._length, least)

    def _draw(self, part: _Part) -> Draw:
        """Chooses a clip's start within its part, and its loudness."""
        store, sampling = self._store, self._sampling
        # A first part is keyed by its recording alone, as the clips of earlier runs are.
        position = part.recording + part.number * len(store)
        samples = store.shape(part.recording)[1]
        span = range(samples * part.number // part.parts, samples * (part.number + 1) // part.parts)
        random = rng_for(0, "clip", position)
        draw = _loud_draw(store, part.recording, self._length, sampling, self._stereo, random, span)
        return draw._replace(loudness=sampling.draw_loudness(0, position))


def _loud_draw(
    store: Store,
    recording: int,
    length: int,
    sampling: Sampling,
    stereo: bool,
    random: np.random.Generator,
    span: range | None = None,
    grid: Fraction | int = 1,
) -> Draw:
    """Tries random starts in a recording or a `span` of it. If all are quiet, it keeps the last.

    Each start is a multiple of `grid`, to the nearest sample.
    """
    channels, samples = store.shape(recording)
    channel, span = None, span or range(samples)
    if channels > 1 and sampling.mono != "mix" and not stereo:
        channel = int(random.integers(channels)) if sampling.mono == "random" else 0
    if len(span) <= length:
        return Draw(store, recording, span.start, channel)
    steps = random.integers(span.start, (span.stop - length) // grid, sampling.tries, endpoint=True)
    *tries, last = (Draw(store, recording, round(n * grid), channel) for n in steps.tolist())
    return next((one for one in tries if _is_loud(one, length, sampling.min_loudness)), last)


def _is_loud(draw: Draw, length: int, least: float) -> bool:
    """Judges an excerpt by the stored powers, without reading its samples."""
    store, is_mixed = draw.store, draw.channel is None
    power = store.power(draw.recording, draw.start, draw.start + length, mono=is_mixed)
    power = power if is_mixed else power[draw.channel]
    return loudness_of_blocks(power, store.sample_rate / BLOCK) > least


def _samples(draw: Draw, length: int, stereo: bool) -> np.ndarray:
    samples = draw.store.audio(draw.recording, draw.start, draw.start + length, mono=False)
    if stereo:
        return as_stereo(samples, draw)
    channel = 0 if len(samples) == 1 else draw.channel
    if channel is None and not (draw.frames and draw.frames.place):
        channel = chosen_channel(channel_energies(samples))
    return np.asarray(samples.mean(axis=0) if channel is None else samples[channel])

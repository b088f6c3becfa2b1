"""Adds a track to a store, in parts that any rank may write and that outlast a kill."""

import itertools
import math
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdac.extraction.jobs import ShardJob
from hvdac.store import tracks
from hvdac.store.folder import UNFINISHED, file_problem
from hvdac.store.store import Store, covered_by, digests_of
from hvdac.store.writer import Column, new_hdf5
from hvdac.util.errors import UserError, explaining_memory
from hvdac.util.files import fingerprint, remove_partials, write_json, writing

_JOBS = 64  # the least number, so that a small corpus spreads over ranks too
_JOB_SECONDS = 20, 1800  # the shortest and longest; a kill costs each rank one job's work
_CHUNK_BYTES = 1 << 14
_SLACK_SECONDS = 0.1  # by which a model's windows may make its frames more or fewer


class Computed(NamedTuple):
    """One recording's frames, and the audio that they were computed from."""

    chunks: Iterable[np.ndarray]  # each [frames, ...]
    length: int  # in samples, at the rate at which it was read
    gain: float = 1.0
    channel: int | None = None


# Takes some recordings' numbers and scratch space, and yields each one's frames in turn.
Compute = Callable[[range, Path], Generator[Computed, None, None]]


@dataclass(frozen=True)
class RangeJob(ShardJob):
    """Computes the frames of some of a store's recordings."""

    recordings: range
    request: str

    def key(self) -> str:
        return fingerprint([self.request, self.recordings.start, self.recordings.stop])


class _PartJob(RangeJob):
    @property
    def path(self) -> Path:
        return self.store / f"part-{self.number:05}.h5"


def ranges_of(source: Store, first: int = 0) -> list[range]:
    """Divides the recordings from `first` on into jobs of about equal duration."""
    seconds = source.lengths[first:] / source.sample_rate
    size = np.clip(seconds.sum() / _JOBS, *_JOB_SECONDS)
    cuts = first + np.unique((seconds.cumsum() - seconds) // size, return_index=True)[1]
    return list(itertools.starmap(range, itertools.pairwise([*cuts.tolist(), len(source)])))


def rows_of(
    source: Store, recordings: range, columns: Iterable[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each recording's number and its row of the index, with the group by its name."""
    span, groups = slice(recordings.start, recordings.stop), list(source.groups)
    index = {name: source.column(name, span).tolist() for name in columns}
    for place, number in enumerate(recordings):
        row = {name: values[place] for name, values in index.items()}
        yield number, row | {"group": groups[row["group"]]}


def sources_digest(source: Store) -> str:
    """Returns a digest of the audio and the labels that follow into a store made from `source`."""
    names = ["id", "metadata"] if source.header["columns"] else ["id"]
    labels = [value for name in names for value in source.column(name).tolist()]
    return fingerprint([source.header["digest"], fingerprint(labels)])


def track_folder(store: Store, name: str) -> Path:
    """Returns the folder of a track that is to be written or removed."""
    if not tracks.NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a track. Use lower-case letters, digits, - and _.")
    if name in tracks.in_shards(store.header):
        raise UserError(f"The track {name} lies in the shards of {store.path}. Use another name.")
    return store.path / tracks.TRACKS / name


class _Another(UserError):
    """A track of that name exists, and only --overwrite may replace it."""


class TrackBuild:
    """A track in the making. One process uses it, holding the lock of the track's folder.

    `made` has all that decides the frames, and `about` what else the header is to say. Parts that
    an earlier call has left are kept only if they have the same `version` too.
    """

    def __init__(
        self, source: Store, name: str, made: dict[str, Any], about: dict[str, Any], version: str
    ) -> None:
        self.store, self._source = track_folder(source, name), source
        self._made, self._about, self._version = made, about, version
        self._old: dict[str, Any] | None = None  # the header that stands until `finish`
        self._covered = 0  # the recordings whose frames are kept
        self.jobs: list[Any] = []

    def is_finished(self, overwrite: bool) -> bool:
        """Tells whether the track is complete. Refuses another of its name, unless `overwrite`."""
        try:
            if old := tracks.read_track_header(self.store):
                self._old, covered = old, covered_by(self._source, old)
                self._check(old, covered, thorough=overwrite)
                self._covered = 0 if overwrite and self._version else covered
        except (_Another, tracks.DamagedTrack):
            if not overwrite:
                raise
        return self._covered == len(self._source)

    def _check(self, old: dict[str, Any], covered: int, thorough: bool) -> None:
        """Refuses to keep a track that was made in another way, or that is damaged."""
        before, now = old["made"], self._made
        if changed := [key for key in now | before if before.get(key) != now.get(key)]:
            problem = f"was made with another {' and '.join(changed)}"
        elif self._version and covered in (0, len(self._source)):
            problem = "exists"  # and nothing tells whether a user's function is still the same
        else:
            for name, expected in old["files"].items():
                if damage := file_problem(self.store, name, expected, thorough):
                    raise tracks.damaged_track(self.store, damage)
            return
        raise _Another(
            f"The track {self.store.name} of {self._source.path} {problem}. Choose another name, "
            "or add --overwrite to replace it."
        )

    def begin(self, retry_skipped: bool = False) -> list[Any]:
        """Clears away all but the old track and finished parts, and returns the remaining jobs."""
        kept = set(self._old["files"] if self._old else ())
        first_free = 1 + max((int(name[5:-3]) for name in kept), default=-1)
        request = fingerprint([self._made, self._source.header["digest"], self._version])
        spans = enumerate(ranges_of(self._source, self._covered), first_free)
        self.jobs = [_PartJob(self.store, number, span, request) for number, span in spans]
        todo = [job for job in self.jobs if not job.is_done()]
        with writing(self.store) as folder:
            (folder / UNFINISHED).mkdir(exist_ok=True)
            for job in todo:
                job.receipt.unlink(missing_ok=True)
        self._remove_parts_but(kept | {job.path.name for job in set(self.jobs) - set(todo)})
        return todo

    def finish(self) -> None:
        """Writes the header, in one step, which makes the new parts the track's."""
        files = dict(self._old["files"]) if self._old and self._covered else {}
        for job in self.jobs:
            files[job.path.name] = job.summary()["file"] | {"first": job.recordings.start}
        # A run knows a track by its id, which stays the same as the track grows.
        contents = [file["checksum"] for file in files.values()] if self._version else None
        known = self._old and self._covered and self._old["id"]
        header = {"format": tracks.TRACK_FORMAT, "id": known or fingerprint([self._made, contents])}
        header |= {"made": self._made, **self._about, "digests": digests_of(self._source)}
        header |= {"recordings": len(self._source), "files": files}
        write_json(self.store / tracks.TRACK_HEADER, header)
        self._remove_parts_but(set(files))
        with writing(self.store) as folder:
            shutil.rmtree(folder / UNFINISHED, ignore_errors=True)

    def _remove_parts_but(self, kept: set[str]) -> None:
        with writing(self.store) as folder:
            remove_partials(folder)
            for path in folder.iterdir():
                if tracks.PART.fullmatch(path.name) and path.name not in kept:
                    path.unlink()


def write_part(source: Store, made: dict[str, Any], compute: Compute, job: RangeJob) -> None:
    """Writes one part of a track."""
    dtype, shape, hop = np.dtype(made["dtype"]), made["shape"], Fraction(*made["hop"])
    slack = 1 + made["group"] + _SLACK_SECONDS * source.sample_rate / hop
    rows = 2 * max(_CHUNK_BYTES // (2 * dtype.itemsize * math.prod(shape)), 1)  # of whole words
    with new_hdf5(job.path) as file, closing(compute(job.recordings, job.receipt.parent)) as each:
        frames = Column(file, "frames", dtype, min(rows, 512), *shape)
        places = Column(file, "places", np.float64, 64, 4)
        for number in job.recordings:
            first, name = frames.length, f"{source.recording(number).id} in {source.path}"
            with explaining_memory(name):
                for chunk in (computed := next(each)).chunks:
                    frames.append(chunk)
            count, wanted = frames.length - first, source.shape(number)[1] / hop
            if not count or abs(count - wanted) > slack:
                raise UserError(
                    f"{name} got {count:,} frames, but at a hop of {float(hop):g} samples it has "
                    f"{float(wanted):,.1f}. Give its frames as [frames, ...], or correct the hop."
                )
            channel = -1 if computed.channel is None else computed.channel
            places.append([[first, count, computed.gain, channel]])
        frames.flush()
        places.flush()
    job.write_receipt([])


def remove_folder(folder: Path) -> None:
    """Removes a track, its header first, so that a kill leaves no track with missing parts."""
    with writing(folder) as held:
        (held / tracks.TRACK_HEADER).unlink(missing_ok=True)
        for path in held.glob("part-*.h5"):
            path.unlink()
    shutil.rmtree(folder, ignore_errors=True)  # NFS keeps the open lock file for a while
    with suppress(OSError):
        folder.parent.rmdir()

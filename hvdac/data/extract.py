"""Turns a corpus's entries into shards: decode once, make mono, resample."""

import io
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import soxr

from hvdac.data.build import Job, StoreBuild, strict_error
from hvdac.data.corpus import Entry, list_corpus
from hvdac.data.decode import AudioFile, Undecodable
from hvdac.data.recipe import Recipe
from hvdac.data.store import BLOCK, HEADER
from hvdac.data.writer import AudioWriter, new_hdf5
from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint

_MAX_ENTRIES = 20_000  # in a shard
_MAX_SAMPLE = 1e12  # squares of larger values overflow float32


@dataclass(frozen=True)
class ShardJob(Job):
    recipe: Recipe
    entries: Sequence[Entry]

    def key(self) -> str:
        recipe = self.recipe
        return fingerprint([recipe.sample_rate, recipe.channels, recipe.mel, self.entries])


def extract_here(store: Path, recipe: Recipe, root: Path) -> Path:
    """Makes a small store in this process."""
    build = plan_store(store, recipe, list_corpus(recipe, root))
    for job in build.begin():
        write_shard(job, strict=False)
    build.finish()
    return store


def plan_store(store: Path, recipe: Recipe, entries: Sequence[Entry]) -> StoreBuild:
    """Cuts by the sources' sizes alone, so the store is the same whoever builds it."""
    sharing = Counter(entry.path for entry in entries)
    sizes = [max(entry.size, 0) / sharing[entry.path] for entry in entries]
    # About 32 shards, so that a small corpus spreads over cores, of 1 to 512 MiB of source each.
    target = 2 ** min(max(math.ceil(math.log2(sum(sizes) / 32 + 1)), 20), 29)
    shards: list[list[Entry]] = []
    held = math.inf
    for entry, size in zip(entries, sizes, strict=True):
        if held >= target or len(shards[-1]) == _MAX_ENTRIES:
            shards.append([])
            held = 0
        shards[-1].append(entry)
        held += size
    settings = "sample_rate", "channels", "mel", "valid_fraction", "limit"
    request = {name: getattr(recipe, name) for name in settings} | {
        "codes": None,
        "groups": {name: group.weight for name, group in recipe.groups.items()},
        "sources": fingerprint([fingerprint(part) for part in shards]),
    }
    jobs = [ShardJob(store, number, recipe, part) for number, part in enumerate(shards)]
    return StoreBuild(store, request, jobs)


def write_shard(job: ShardJob, strict: bool) -> None:
    with new_hdf5(job.path) as file:
        shard = _Shard(job.recipe, AudioWriter(file, job.recipe.sample_rate, job.recipe.mel))
        try:
            for entry in job.entries:
                shard.add(entry)
                if strict and shard.skipped:
                    raise strict_error(*shard.skipped[0])
        finally:
            shard.close()
        shard.writer.flush()
    notes = {name: getattr(shard, name) for name in ("skipped", "warnings", "not_audio")}
    job.write_receipt(shard.rows, mel_sums=shard.writer.mel_sums.tolist(), **notes)


def check_sources(builds: Sequence[StoreBuild]) -> None:
    """Refuses a source that gave no recording to any of the stores, before any is finished."""
    jobs = [job for build in builds for job in build.jobs]
    if any((build.store / HEADER).exists() for build in builds):  # so this check has passed
        return
    usable, reasons = set(), {}
    for job in jobs:
        receipt = json.loads(job.receipt.read_bytes())
        usable |= {row["source"] for row in receipt["rows"]}
        skipped = dict(receipt["skipped"])
        for entry in job.entries:
            if entry.path in skipped or entry.source not in reasons:
                reasons[entry.source] = entry.path, skipped.get(entry.path, "it is not audio")
    for source, (path, reason) in reasons.items():
        if source not in usable:
            raise UserError(
                f"{source} has no usable audio ({path}: {reason}). Mend it or leave it out, and "
                "run the command again with --overwrite."
            )


@dataclass
class _Shard:
    recipe: Recipe
    writer: AudioWriter
    rows: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    not_audio: int = 0
    # By channel, and kept open: so a file's segments cost one pass for each, in any format.
    _readers: dict[int, AudioFile] = field(default_factory=dict)

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def add(self, entry: Entry) -> None:
        mark = self.writer.mark()
        try:
            audio = self._open(entry, 0)
            split = self.recipe.channels == "split" and audio.channels > 1
            channels = range(audio.channels) if split else [None]
            rows = [self._add_channel(entry, channel) for channel in channels]
        except Undecodable as error:
            self.writer.undo(mark)
            if entry.claimed or self._readers:
                segment = "" if entry.offset is None else f"segment {entry.id}: "
                self.skipped.append((entry.path, f"{segment}{error}"))
            else:
                self.not_audio += 1
            self.close()
            return
        self.rows += rows
        seconds = rows[0]["length"] / self.recipe.sample_rate
        if audio.damage:
            self._warn(entry, f"truncated: {audio.damage}; what decodes is kept")
        elif seconds < 0.99 * (entry.duration or 0) - 0.1:
            self._warn(entry, f"truncated: {seconds:.2f} s of the {entry.duration:.2f} s listed")

    def _open(self, entry: Entry, channel: int) -> AudioFile:
        if self._readers and self._readers[0].path != entry.path:
            self.close()
        if entry.size < 0:
            raise Undecodable("there is no such file")
        if channel not in self._readers:
            self._readers[channel] = AudioFile(entry.path)
        return self._readers[channel]

    def _warn(self, entry: Entry, reason: str) -> None:
        if (entry.path, reason) not in self.warnings[-1:]:
            self.warnings.append((entry.path, reason))

    def _add_channel(self, entry: Entry, channel: int | None) -> dict[str, Any]:
        audio = self._open(entry, channel or 0)
        mono = self._mono(entry, audio, channel)
        row = self.writer.add(resampled(mono, audio.rate, self.recipe.sample_rate))
        if not row["length"]:
            raise Undecodable("it starts past the file's end" if entry.offset else "it is empty")
        return row | {
            "id": entry.id if channel is None else f"{entry.id}#{channel}",
            "path": entry.path,
            "text": entry.text,
            "group": entry.group,
            "source": entry.source,
            "offset": entry.offset or 0.0,
            "channel": -1 if channel is None else channel,
            "source_rate": audio.rate,
            "source_channels": audio.channels,
        }

    def _mono(self, entry: Entry, audio: AudioFile, channel: int | None) -> Iterator[np.ndarray]:
        start, stop = round((entry.offset or 0) * audio.rate), None
        if entry.offset is not None and entry.duration is not None:
            stop = start + round(entry.duration * audio.rate)
        mix = np.full(audio.channels, 1 / audio.channels, np.float32)
        before = after = 0.0
        for block in audio.blocks(start, stop):
            if not -_MAX_SAMPLE < block.min() <= block.max() < _MAX_SAMPLE:
                raise Undecodable("it holds samples that are not finite, or absurdly large")
            if channel is not None or audio.channels == 1:
                yield np.ascontiguousarray(block[:, channel or 0])
            else:
                mono = block @ mix
                before += float(np.vdot(block, block)) / audio.channels
                after += float(mono @ mono)
                yield mono
        # Unrelated channels keep 1 / channels of their power; opposed ones keep far less.
        if after < before / audio.channels / 4:
            self._warn(entry, "mixing its channels cancels the signal; use --channels split")


def resampled(pieces: Iterator[np.ndarray], source: int, target: int) -> Iterator[np.ndarray]:
    if source == target:
        yield from pieces
        return
    stream = soxr.ResampleStream(source, target, 1, "float32")
    for piece in pieces:
        yield stream.resample_chunk(piece)
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def as_stored(samples: np.ndarray, source_rate: int, rate: int) -> tuple[np.ndarray, float]:
    """Returns mono audio [samples] as a store at `rate` would give it back, and its loudness."""
    with h5py.File(io.BytesIO(), "w") as file:
        writer = AudioWriter(file, rate, None)
        row = writer.add(resampled(iter([samples]), source_rate, rate))
        writer.flush()
        blocks = file["samples"][:].reshape(-1, BLOCK) * file["scale"][:][:, None]
    return blocks.ravel()[: row["length"]], float(np.float32(row["loudness"]))

"""Writes one shard: decodes its entries, mixes or splits their channels, and resamples them."""

import functools
import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from hvdac.audio.decode import AudioFile, resampled
from hvdac.audio.ffmpeg import Undecodable
from hvdac.audio.loudness import SILENCE
from hvdac.audio.signals import chosen_channel
from hvdac.corpus.entries import Entry
from hvdac.corpus.listing import recordings_in
from hvdac.corpus.notes import Account
from hvdac.corpus.reading import Reading
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import Selection
from hvdac.corpus.sources.files import Unreadable
from hvdac.extraction.append import changed
from hvdac.extraction.build import check_strict
from hvdac.extraction.jobs import ShardJob
from hvdac.store.overlap import Copies
from hvdac.store.store import Store
from hvdac.store.writer import AudioWriter, new_hdf5
from hvdac.util.errors import explaining_memory
from hvdac.util.files import fingerprint

_MAX_SAMPLE = 1e12  # squares of larger values overflow float32
_ROUNDING = 0.1  # seconds by which a listed duration may differ from the file's


@dataclass(frozen=True)
class AudioJob(ShardJob):
    recipe: Recipe
    selection: Selection
    entries: Sequence[Entry]
    roots: Sequence[str]  # where a manifest's paths may start
    stored: Sequence[Path]  # the stores whose audio an append leaves out
    # Under --max-hours, a job has one group. These are the samples that the group may get, and
    # the number of its first job.
    room: float = math.inf
    first_of_group: int = 0

    def renumbered(self, offset: int) -> ShardJob:
        return replace(
            self, number=self.number + offset, first_of_group=self.first_of_group + offset
        )

    def key(self) -> str:
        recipe = self.recipe
        settings = recipe.sample_rate, recipe.channels, recipe.mel, recipe.columns, self.room
        return fingerprint(
            [settings, self.selection, self.entries, recipe.time_unit, len(self.stored)]
        )


def write_shard(job: AudioJob, strict: bool) -> None:
    is_needed = job.room == math.inf or not _is_group_full(job)
    # The rows wait in a file, so that memory does not grow with an archive.
    with tempfile.TemporaryFile("w+", dir=job.receipt.parent) as rows, ExitStack() as opened:
        stored = [Copies(opened.enter_context(Store(folder))) for folder in job.stored if is_needed]
        with new_hdf5(job.path) as file:
            writer = AudioWriter(file, job.recipe.sample_rate, job.recipe.mel)
            with closing(_Shard(job, writer, rows, stored, strict)) as shard:
                for entry in job.entries if is_needed else ():
                    shard.add(entry)
            writer.flush()
        rows.seek(0)
        job.write_receipt(
            map(json.loads, rows),
            mel_sums=writer.mel_sums.tolist(),
            provisional=not is_needed,  # it stands only as long as the earlier shards do
            samples=shard.samples,
            sources=shard.sources,
            **vars(shard.account),
        )


def _is_group_full(job: AudioJob) -> bool:
    """Tells whether the group's earlier shards, as far as they are finished, leave no room."""
    samples = 0
    for number in range(job.first_of_group, job.number):
        try:
            found = os.stat(ShardJob(job.store, number).receipt)
        except FileNotFoundError:
            continue
        samples += _samples_in(job.store, number, (found.st_ino, found.st_mtime_ns))
        if samples >= job.room:
            break
    return samples >= job.room


@functools.lru_cache(1 << 16)
def _samples_in(store: Path, number: int, stamp: object) -> int:
    return int(ShardJob(store, number).summary()["samples"])


class _Shard:
    def __init__(
        self,
        job: AudioJob,
        writer: AudioWriter,
        rows: IO[str],
        stored: Sequence[Copies],
        strict: bool,
    ) -> None:
        self._job, self._recipe, self._selection = job, job.recipe, job.selection
        self._writer, self._rows, self._stored, self._strict = writer, rows, stored, strict
        self.account, self.samples = Account(), 0
        self.sources: dict[str, bool] = {}  # whether each that was tried has any usable audio
        # By channel, and kept open, so that a file's segments cost one pass for each channel.
        self._readers: dict[int, AudioFile] = {}

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def add(self, entry: Entry) -> None:
        if self.samples >= self._job.room:
            self.account.counts["capped"] += 1
            return
        self.sources.setdefault(entry.source, False)
        noted = len(self.account.notes)
        with explaining_memory(entry.path):
            (self._add_archive if entry.is_archive else self._add_recording)(entry)
        check_strict(self.account.notes[noted:] if self._strict else ())

    def _add_archive(self, archive: Entry) -> None:
        # Both sides of a split open the archive, and one has to account for it.
        account = Account() if self._selection.is_valid else self.account
        reading = Reading(archive.group, archive.source, self._recipe, self._job.roots, account)
        with tempfile.TemporaryDirectory(dir=self._job.receipt.parent) as scratch:
            for entry in recordings_in([archive], reading, Path(scratch)):
                if self._selection.is_on_this_side(entry):
                    self.add(entry)
                else:
                    self.sources[entry.source] |= entry.claimed and not entry.problem

    def _add_recording(self, entry: Entry) -> None:
        selection, mark, counts = self._selection, self._writer.mark(), self.account.counts
        try:
            if entry.problem:
                raise Undecodable(entry.problem)
            rows = self._write(entry) if selection.passes(entry) else []
        except (Undecodable, Unreadable) as error:
            self._writer.undo(mark)
            if entry.is_stored:
                raise changed(entry) from error
            if entry.claimed or any(one.path == entry.path for one in self._readers.values()):
                segment = "" if entry.offset is None else f"segment {entry.id}: "
                self.account.note(entry.path, f"{segment}{error}")
            else:
                counts["not_audio"] += 1
            self.close()
            return
        self.sources[entry.source] = True
        if not rows or not selection.passes(entry, rows[0]["length"] / self._recipe.sample_rate):
            self._writer.undo(mark)
            counts["filtered" if entry.claimed or rows else "not_audio"] += 1
        elif not (new := [row for row in rows if not self._is_copy(row)]):
            self._writer.undo(mark)
            counts["copies"] += 1
        elif entry.is_stored:
            raise changed(entry)
        else:
            if len(new) < len(rows):  # some of its channels are stored
                self._writer.undo(mark)
                counts["copies"] += len(rows) - len(new)
                own = (entry._replace(id=row["id"], channel=row["channel"]) for row in new)
                rows = [row for one in own for row in self._write(one)]
            for row in rows:
                self.samples += row["length"]
                row |= {"file_key": entry.key, "file_stamp": entry.stamp}
                self._rows.write(json.dumps(row) + "\n")

    def _is_copy(self, row: dict[str, Any]) -> bool:
        read = functools.partial(self._writer.read, row)
        return any(
            True for one in self._stored for _ in one.of(read, row["length"], row["loudness"])
        )

    def _write(self, entry: Entry) -> list[dict[str, Any]]:
        """Writes an entry's audio, and returns its rows: one, or one for each channel."""
        audio, mark, note = self._open(entry, 0), self._writer.mark(), self.account.note
        if entry.is_clip:
            entry = entry._replace(offset=None)
            note(
                entry.source,
                "files that are already cut to their segment are kept whole",
                "changed",
            )
        channels: Sequence[int | None] = [entry.channel]
        if entry.channel is None and self._recipe.channels == "split" and audio.channels > 1:
            channels = range(audio.channels)
        elif (entry.channel or 0) >= audio.channels:
            raise Undecodable(f"it has no channel {entry.channel}, counting from 0")
        rows = [self._write_channel(entry, channel) for channel in channels]
        whole = math.inf if audio.frames is None else audio.frames / audio.rate
        if entry.offset and entry.offset > _ROUNDING >= abs(whole - (entry.duration or -1)):
            self._writer.undo(mark)
            return self._write(entry._replace(is_clip=True))
        seconds, listed = rows[0]["length"] / self._recipe.sample_rate, entry.duration or 0
        if not seconds:
            past = f"it starts at {entry.offset} seconds, which is past the file's end"
            raise Undecodable(past if entry.offset else "it is empty")
        if audio.findings.left_out:
            note(entry.path, f"left out: {audio.findings.left_out}", "left out")
        if audio.findings.conversion:
            note(entry.path, audio.findings.conversion, "changed")
        if damage := audio.findings.damage:
            note(entry.path, f"truncated: {damage}; what decodes is kept", "truncated")
        elif seconds < 0.99 * listed - (
            0.5 if listed % 1 == 0 else _ROUNDING
        ):  # which may be rounded
            note(
                entry.path, f"truncated: {seconds:.2f} s of the {listed:.2f} s listed", "truncated"
            )
        return rows

    def _open(self, entry: Entry, reader: int) -> AudioFile:
        if self._readers and self._readers[0].path != entry.path:
            self.close()
        if entry.size < 0:
            raise Undecodable("there is no such file")
        if reader not in self._readers:
            self._readers[reader] = AudioFile(entry.path, entry.file.data())
        return self._readers[reader]

    def _write_channel(self, entry: Entry, channel: int | None) -> dict[str, Any]:
        """Writes one channel as a recording, or with None, all of them."""
        audio = self._open(entry, channel or 0)
        blocks, kept, mark = self._segment(entry, audio), 1, self._writer.mark()
        energies = np.zeros(1 + audio.channels)  # of the channels' mean, and then of each one
        if channel is not None:
            blocks = (np.ascontiguousarray(block[:, channel : channel + 1]) for block in blocks)
        elif self._recipe.channels == "keep":
            kept = audio.channels
        elif audio.channels > 1:
            blocks = _mixed(blocks, energies)
        row = self._writer.add(resampled(blocks, audio.rate, self._recipe.sample_rate), kept)
        if (loudest := chosen_channel(energies)) is not None:
            self._writer.undo(mark)
            reason = "its channels cancel each other, so only the loudest is kept"
            self.account.note(entry.path, reason, "changed")
            return self._write_channel(entry._replace(channel=loudest), loudest)
        return row | {
            "id": entry.id if channel == entry.channel else f"{entry.id}#{channel}",
            "path": entry.path,
            "text": entry.text,
            "metadata": entry.metadata,
            "group": entry.group,
            "offset": entry.offset or 0.0,
            "channel": -1 if channel is None else channel,
            "source_rate": audio.rate,
            "source_channels": audio.channels,
            "file_digest": audio.digest if row["loudness"] > SILENCE else 0,  # silence is no copy
        }

    def _segment(self, entry: Entry, audio: AudioFile) -> Iterator[np.ndarray]:
        """Yields the entry's part of the file, as [frames, channels]."""
        start, stop = round((entry.offset or 0) * audio.rate), None
        if entry.duration and (entry.offset is not None or entry.ends_at_duration):
            stop = start + round(entry.duration * audio.rate)
        blocks = audio.blocks(start, stop)
        if entry.ends_at_duration and stop is not None:
            blocks = itertools.chain(blocks, self._rounded_off(entry, audio, stop))
        for block in blocks:
            if not -_MAX_SAMPLE < block.min() <= block.max() < _MAX_SAMPLE:
                raise Undecodable("it holds samples that are not finite, or absurdly large")
            yield block

    def _rounded_off(self, entry: Entry, audio: AudioFile, stop: int) -> Iterator[np.ndarray]:
        """Yields the rest of a file if it is so short that the listed duration was only rounded."""
        most = round(_ROUNDING * audio.rate)
        rest = list(audio.blocks(stop, stop + most + 1))
        if sum(map(len, rest)) <= most:
            yield from rest
        else:
            reason = "files longer than their `duration` are cut to it"
            self.account.note(entry.source, reason, "changed")


def _mixed(blocks: Iterator[np.ndarray], energies: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the mean of the channels, and adds its energy and then theirs to `energies`."""
    weights = np.full(len(energies) - 1, 1 / (len(energies) - 1), np.float32)
    for block in blocks:
        mono = block @ weights
        energies += [one @ one for one in (mono, *block.T)]
        yield mono[:, None]

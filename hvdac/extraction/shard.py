"""Writes one shard: decodes its entries, mixes or splits their channels, and resamples them."""

import functools
import itertools
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from hvdac.audio.decode import AudioFile, resampled
from hvdac.audio.ffmpeg import Undecodable
from hvdac.audio.signals import chosen_channel
from hvdac.corpus.archives import Part, Unreadable, Untrustworthy
from hvdac.corpus.columns import Columns
from hvdac.corpus.entries import Entry
from hvdac.corpus.members import Members
from hvdac.corpus.parquet import NoAudio
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.selection import Selection
from hvdac.extraction.build import check_strict
from hvdac.extraction.jobs import ShardJob
from hvdac.store.index import Note
from hvdac.store.writer import AudioWriter, new_hdf5
from hvdac.util.errors import UserError, explaining_memory
from hvdac.util.files import fingerprint

_MAX_SAMPLE = 1e12  # squares of larger values overflow float32
_ROUNDING = 0.1  # seconds by which a listed duration may differ from the file's


@dataclass(frozen=True)
class AudioJob(ShardJob):
    recipe: Recipe
    selection: Selection
    entries: Sequence[Entry]
    stamps: dict[int, int]  # of the entries' files, by their keys
    part: Part | None = None  # of its only entry, an archive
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
        return fingerprint([settings, self.selection, self.entries, self.stamps, self.part])


def write_shard(job: AudioJob, strict: bool) -> None:
    is_needed = job.room == math.inf or not _is_group_full(job)
    # The rows wait in a file, so that memory does not grow with an archive.
    with tempfile.TemporaryFile("w+", dir=job.receipt.parent) as rows:
        with new_hdf5(job.path) as file:
            writer = AudioWriter(file, job.recipe.sample_rate, job.recipe.mel)
            with closing(_Shard(job, writer, rows, strict)) as shard:
                for entry in job.entries if is_needed else ():
                    shard.add(entry)
            writer.flush()
            rows.flush()
        job.write_receipt(
            shard.rows(),
            mel_sums=writer.mel_sums.tolist(),
            provisional=not is_needed,  # it stands only as long as the earlier shards do
            skipped=shard.skipped,
            warnings=shard.warnings,
            **shard.counts,
            sources=shard.sources,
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
    def __init__(self, job: AudioJob, writer: AudioWriter, rows: IO[str], strict: bool) -> None:
        self._job, self._recipe, self._selection = job, job.recipe, job.selection
        self._writer, self._rows, self._strict = writer, rows, strict
        self.skipped: list[Note] = []
        self.warnings: list[Note] = []
        self.counts = Counter(not_audio=0, filtered=0, samples=0)
        self.sources: dict[str, bool] = {}  # whether each that was tried has any usable audio
        # By channel, and kept open, so that a file's segments cost one pass for each channel.
        self._readers: dict[int, AudioFile] = {}

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def rows(self) -> Iterator[dict[str, Any]]:
        self._rows.seek(0)
        return map(json.loads, self._rows)

    def add(self, entry: Entry) -> None:
        if self.counts["samples"] >= self._job.room:
            return
        self.sources.setdefault(entry.source, False)
        with explaining_memory(entry.path):
            if entry.is_archive:
                self._add_archive(entry)
            else:
                self._add_recording(entry, entry.key, None)
        self._check()

    def _check(self) -> None:
        if self._strict:
            check_strict([*self.skipped, *self.warnings[-3:]])

    def _add_archive(self, archive: Entry) -> None:
        members = Members(archive, Columns(self._recipe.columns), self._job.part)
        mark, first_row, samples = self._writer.mark(), self._rows.tell(), self.counts["samples"]
        taken, key, was_usable = 0, archive.key, self.sources[archive.source]
        try:
            with closing(iter(members)) as found:
                for entry, read in found:
                    with explaining_memory(entry.path):
                        self._add_recording(entry, key, read)
                    self.close()  # the next member may have the same name
                    self._check()
                    taken += self._selection.passes(entry)
                    if taken == archive.take or self.counts["samples"] >= self._job.room:
                        break
        except Untrustworthy as error:
            self._writer.undo(mark)
            self._rows.truncate(self._rows.seek(first_row))
            self.counts["samples"], self.sources[archive.source] = samples, was_usable
            self.skipped.append(Note(archive.path, f"{error}, so any of its audio may be wrong"))
        except Unreadable as error:
            if isinstance(error, NoAudio) and archive.path != archive.source:
                self.counts["not_audio"] += 1
            elif members.last_name is None:
                self.skipped.append(Note(archive.path, f"it cannot be read: {error}"))
            else:
                reason = f"what follows {members.last_name} cannot be read: {error}"
                self.skipped.append(Note(archive.path, f"{reason}; what precedes is kept"))
        if members.absent and not self._selection.is_valid:  # one store has to report it
            reason = f"{len(members.absent):,} listed recordings are not in it"
            self.skipped.append(Note(archive.path, f"{reason}, such as {members.absent[0]}"))
        if members.has_late_labels():
            self._add_late_labels(members, archive, first_row)
        self.warnings += [Note(archive.path, reason, "changed") for reason in members.warnings]

    def _add_late_labels(self, members: Members, archive: Entry, first_row: int) -> None:
        """Rewrites the archive's rows with the labels that came after their audio."""
        deciding = {one.column for one in self._selection.conditions} | {self._selection.split_by}
        if late := members.late_columns().intersection(deciding):
            raise UserError(
                f"{archive.path} has the {min(late)} of some recordings after their audio, which "
                "is too late for --where or --split-by. Unpack the archive, and give its folder."
            )
        with tempfile.TemporaryFile("w+", dir=self._job.receipt.parent) as labelled:
            self._rows.seek(first_row)
            rows = map(json.loads, iter(self._rows.readline, ""))
            for path, channels in itertools.groupby(rows, lambda row: row["path"]):
                text, more = members.late_labels(path)
                for row in channels:
                    metadata = json.dumps(json.loads(row["metadata"]) | more, ensure_ascii=False)
                    row |= {"text": row["text"] or text, "metadata": metadata}
                    labelled.write(json.dumps(row) + "\n")
            self._rows.truncate(self._rows.seek(first_row))
            labelled.seek(0)
            self._rows.writelines(labelled)

    def _add_recording(self, entry: Entry, key: int, read: Callable[[], bytes] | None) -> None:
        """Adds a file or segment, or the member of an archive that `read` gives."""
        selection, mark = self._selection, self._writer.mark()
        if not selection.is_on_this_side(entry):
            self.sources[entry.source] |= bool(read) and entry.claimed
            return
        try:
            if entry.problem:
                raise Undecodable(entry.problem)
            rows = self._write(entry, read and read()) if selection.passes(entry) else []
        except (Undecodable, Unreadable) as error:
            self._writer.undo(mark)
            if entry.claimed or self._readers:
                segment = "" if entry.offset is None else f"segment {entry.id}: "
                self.skipped.append(Note(entry.path, f"{segment}{error}"))
            else:
                self.counts["not_audio"] += 1
            self.close()
            return
        self.sources[entry.source] = True
        if not rows or not selection.passes(entry, rows[0]["length"] / self._recipe.sample_rate):
            self._writer.undo(mark)
            self.counts["filtered"] += entry.claimed or bool(rows)
            return
        for row in rows:
            self.counts["samples"] += row["length"]
            row |= {"file_key": key, "file_stamp": self._job.stamps[key]}
            self._rows.write(json.dumps(row) + "\n")

    def _write(self, entry: Entry, data: bytes | None) -> list[dict[str, Any]]:
        """Writes an entry's audio, and returns its rows: one, or one for each channel."""
        audio, mark = self._open(entry, data, 0), self._writer.mark()
        channels: Sequence[int | None] = [entry.channel]
        if entry.channel is None and self._recipe.channels == "split" and audio.channels > 1:
            channels = range(audio.channels)
        elif (entry.channel or 0) >= audio.channels:
            raise Undecodable(f"it has no channel {entry.channel}, counting from 0")
        rows = [self._write_channel(entry, data, channel) for channel in channels]
        whole = math.inf if audio.frames is None else audio.frames / audio.rate
        if entry.offset and entry.offset > _ROUNDING >= abs(whole - (entry.duration or -1)):
            # As in MLS, where the times are those of the clip within the book that it is from.
            self._writer.undo(mark)
            rows = [self._write_channel(entry._replace(offset=None), data, c) for c in channels]
            self._warn(entry.source, "files that are already cut to their segment are kept whole")
        seconds = rows[0]["length"] / self._recipe.sample_rate
        if not seconds:
            past = f"it starts at {entry.offset} seconds, which is past the file's end"
            raise Undecodable(past if entry.offset else "it is empty")
        if audio.findings.left_out:
            self._warn(entry.path, f"left out: {audio.findings.left_out}", "left out")
        if audio.findings.conversion:
            self._warn(entry.path, audio.findings.conversion)
        if audio.findings.damage:
            self._warn(
                entry.path, f"truncated: {audio.findings.damage}; what decodes is kept", "truncated"
            )
        elif seconds < 0.99 * (entry.duration or 0) - _ROUNDING:
            listed = f"{seconds:.2f} s of the {entry.duration:.2f} s listed"
            self._warn(entry.path, f"truncated: {listed}", "truncated")
        return rows

    def _open(self, entry: Entry, data: bytes | None, reader: int) -> AudioFile:
        if self._readers and self._readers[0].path != entry.path:
            self.close()
        if entry.size < 0:
            raise Undecodable("there is no such file")
        if reader not in self._readers:
            self._readers[reader] = AudioFile(entry.path, data)
        return self._readers[reader]

    def _warn(self, path: str, reason: str, kind: Any = "changed") -> None:
        if Note(path, reason, kind) not in self.warnings[-3:]:
            self.warnings.append(Note(path, reason, kind))

    def _write_channel(
        self, entry: Entry, data: bytes | None, channel: int | None
    ) -> dict[str, Any]:
        """Writes one channel as a recording, or with None, all of them."""
        audio = self._open(entry, data, channel or 0)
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
            self._warn(entry.path, "its channels cancel each other, so only the loudest is kept")
            return self._write_channel(entry._replace(channel=loudest), data, loudest)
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
        }

    def _segment(self, entry: Entry, audio: AudioFile) -> Iterator[np.ndarray]:
        """Yields the entry's part of the file, as [frames, channels]."""
        start, stop = round((entry.offset or 0) * audio.rate), None
        if entry.duration and (entry.offset is not None or entry.is_nemo):
            stop = start + round(entry.duration * audio.rate)
        blocks = audio.blocks(start, stop)
        if entry.is_nemo and stop is not None:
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
            self._warn(entry.source, "files longer than their `duration` are cut to it, as in NeMo")


def _mixed(blocks: Iterator[np.ndarray], energies: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the mean of the channels, and adds its energy and then theirs to `energies`."""
    weights = np.full(len(energies) - 1, 1 / (len(energies) - 1), np.float32)
    for block in blocks:
        mono = block @ weights
        energies += [mono @ mono, *(block.T @ block).diagonal()]
        yield mono[:, None]

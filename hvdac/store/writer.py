"""Writes a store's HDF5 files in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hvdac.audio.spectra import LogMel
from hvdac.store.chunks import write_chunk_map
from hvdac.store.folder import BLOCK, FORMAT
from hvdac.store.packing import Packer
from hvdac.store.store import unpacked
from hvdac.util.files import atomic

_BUFFER_BYTES = 1 << 20


class _DeferringErrors:
    """A file that hides a failed write from HDF5, which would crash when it closes after one."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b", buffering=0)
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: memoryview) -> int:
        rest = memoryview(data)
        try:
            while len(rest) and not self.error:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """Yields an empty file. When the block ends, it gets a chunk map and is moved to `path`."""
    with atomic(path) as temporary:
        target = _DeferringErrors(temporary)
        try:
            # Without a chunk cache, chunks reach the disk in order, so the chunk map stays short.
            with h5py.File(target, "w", libver=("v110", "v110"), rdcc_nbytes=0) as file:
                file.attrs["format"] = FORMAT
                yield file
                write_chunk_map(file)
        finally:
            target.close()
            if target.error:
                raise target.error


class Column:
    """A dataset that grows by rows. Each chunk of numbers gets a Fletcher-32 checksum."""

    def __init__(self, file: h5py.File, name: str, dtype: Any, chunk: int, *width: int) -> None:
        self._data = file.create_dataset(
            name,
            (0, *width),
            dtype,
            maxshape=(None, *width),
            chunks=(chunk, *width),
            fletcher32=np.dtype(dtype) != object,
        )
        self._dtype = self._data.dtype
        self._held: list[np.ndarray] = []
        self._held_bytes = self._written = self.length = 0

    def append(self, rows: Any) -> None:
        self._held.append(np.asarray(rows, self._dtype))
        self.length += len(rows)
        self._held_bytes += self._held[-1].nbytes
        if self._dtype.hasobject:  # text, whose size `nbytes` does not count
            self.flush()
        elif self._held_bytes > _BUFFER_BYTES:
            self._write(self.length - self.length % self._data.chunks[0])

    def flush(self) -> None:
        self._write(self.length)

    def _write(self, stop: int) -> None:
        """Writes the buffered rows before row `stop`."""
        if stop > self._written:
            rows, rest = np.split(np.concatenate(self._held), [stop - self._written])
            self._data.resize(stop, axis=0)
            self._data[self._written :] = rows
            self._held, self._held_bytes, self._written = [rest.copy()], rest.nbytes, stop

    def read(self, start: int, stop: int) -> np.ndarray:
        self.flush()
        return np.asarray(self._data[start:stop])

    def truncate(self, length: int) -> None:
        """Drops the rows from `length` on."""
        if length < self._written:
            self._data.resize(length, axis=0)
            self._held, self._held_bytes, self._written = [], 0, length
        elif length < self.length:
            self._held = [np.concatenate(self._held)[: length - self._written]]
            self._held_bytes = self._held[0].nbytes
        self.length = min(length, self.length)


class AudioWriter:
    """Appends recordings, and the features computed from them, to a shard."""

    def __init__(self, file: h5py.File, rate: int, mel: int | None) -> None:
        self._rate, self._bands = rate, mel
        self._columns = {
            "samples": Column(file, "samples", np.int16, 32 * BLOCK),
            "scale": Column(file, "scale", np.float32, 512),
            "power": Column(file, "power", np.float32, 512),
        }
        if mel:
            self._columns["mel"] = Column(file, "mel", np.float16, 128, mel)
        self.mel_sums = np.zeros((2, mel or 0))  # of the frames, and of their squares

    def mark(self) -> tuple[list[int], np.ndarray]:
        """Returns the present state, to which `undo` can go back."""
        return [column.length for column in self._columns.values()], self.mel_sums.copy()

    def undo(self, mark: tuple[list[int], np.ndarray]) -> None:
        lengths, self.mel_sums = mark
        for column, length in zip(self._columns.values(), lengths, strict=True):
            column.truncate(length)

    def flush(self) -> None:
        for column in self._columns.values():
            column.flush()

    def read(self, row: dict[str, Any], start: int, stop: int) -> np.ndarray:
        """Reads back the samples of a recording that has been added, as `samples_of` does."""
        return samples_of(lambda name, *rows: self._columns[name].read(*rows), row, start, stop)

    def add(self, pieces: Iterable[np.ndarray], channels: int = 1) -> dict[str, Any]:
        """Writes a recording that comes in pieces [samples, channels], and returns its row.

        The mel frames and the loudness are those of the mean of the channels.
        """
        row: dict[str, Any] = {"start": self._columns["samples"].length, "length": 0}
        packer, digest = Packer(self._rate, channels), xxhash.xxh3_64()
        log_mel = LogMel(self._rate, self._bands) if self._bands else None
        mel_start = self._columns["mel"].length if log_mel else 0
        for samples, last in packer.regrouped(pieces):
            row["length"] += len(samples)
            if log_mel:
                self._add_mel(log_mel(samples.mean(axis=1), last))
            if not len(samples):
                continue
            blocks = packer.pack(samples)
            for name, values in blocks._asdict().items():
                self._columns[name].append(values)
            digest.update(blocks.samples.data)
            digest.update(blocks.scale.data)
        row["loudness"] = packer.loudness()
        row |= {"channels": channels, "digest": digest.intdigest()}
        if log_mel:
            row |= {"mel_start": mel_start, "mel_length": self._columns["mel"].length - mel_start}
        return row

    def _add_mel(self, frames: np.ndarray) -> None:
        stored = frames.astype(np.float16)
        self._columns["mel"].append(stored)
        self.mel_sums += mel_sums_of(stored)


def samples_of(
    read: Callable[[str, int, int], np.ndarray], row: dict[str, Any], start: int, stop: int
) -> np.ndarray:
    """Returns a row's [channels, start:stop], by a `read` of a shard's datasets.

    `start` is on a block.
    """
    blocks = start // BLOCK, -(-stop // BLOCK)
    first, last = (row["start"] // BLOCK + row["channels"] * number for number in blocks)
    integers, scale = read("samples", first * BLOCK, last * BLOCK), read("scale", first, last)
    return unpacked(integers, scale, row["channels"])[:, : stop - start]


def mel_sums_of(frames: np.ndarray) -> np.ndarray:
    """Returns each band's sum and sum of squares over frames [frames, bands], as [2, bands]."""
    exact = frames.astype(np.float64)
    return np.stack([exact.sum(axis=0), np.square(exact).sum(axis=0)])

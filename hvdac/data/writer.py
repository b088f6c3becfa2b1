"""Writes a store's HDF5 files in bounded memory."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hvdac.data.loudness import Weighting, loudness_of_blocks
from hvdac.data.spectra import LogMel
from hvdac.data.store import BLOCK, FORMAT
from hvdac.util.files import atomic

_BUFFER_BYTES = 1 << 20
_CHUNK_CACHE_BYTES = 1 << 18  # for each dataset: only its last chunk is written twice


class _Forgiving:
    """A file that keeps a failed write from HDF5, which would crash in closing after one."""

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
    with atomic(path) as aside:
        target = _Forgiving(aside)
        try:
            with h5py.File(
                target, "w", libver=("v110", "v110"), rdcc_nbytes=_CHUNK_CACHE_BYTES
            ) as file:
                file.attrs["format"] = FORMAT
                yield file
        finally:
            target.close()
            if target.error:
                raise target.error


class Column:
    """A dataset that grows by rows. Numbers carry checksums, so no read returns damaged ones."""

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
        if self._held_bytes > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.length > self._written:
            self._data.resize(self.length, axis=0)
            self._data[self._written :] = np.concatenate(self._held)
        self._held, self._held_bytes, self._written = [], 0, self.length

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.flush()
            self._data.resize(length, axis=0)
            self._written = self.length = length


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
        return [column.length for column in self._columns.values()], self.mel_sums.copy()

    def undo(self, mark: tuple[list[int], np.ndarray]) -> None:
        lengths, self.mel_sums = mark
        for column, length in zip(self._columns.values(), lengths, strict=True):
            column.truncate(length)

    def flush(self) -> None:
        for column in self._columns.values():
            column.flush()

    def add(self, pieces: Iterable[np.ndarray]) -> dict[str, Any]:
        """Writes one mono recording, and returns its row of the index."""
        row: dict[str, Any] = {"start": self._columns["samples"].length, "length": 0}
        weighting, digest = Weighting(self._rate), xxhash.xxh3_64()
        log_mel = LogMel(self._rate, self._bands) if self._bands else None
        mel_start = self._columns["mel"].length if log_mel else 0
        span = round(0.1 * self._rate / BLOCK)  # blocks in one step of the loudness meter
        steps = array("f")
        for samples, last in _regrouped(pieces, 16 * span * BLOCK):
            row["length"] += len(samples)
            if log_mel:
                self._add_mel(log_mel(samples, last))
            if not len(samples):
                continue
            blocks = _rows(samples, BLOCK)
            integers, scale = _quantise(blocks)
            weighted = weighting(blocks.ravel()).reshape(-1, BLOCK)
            power = np.einsum("ij,ij->i", weighted, weighted) / BLOCK
            for name, values in (("samples", integers), ("scale", scale), ("power", power)):
                self._columns[name].append(values)
            digest.update(integers.data)
            digest.update(scale.data)
            steps.extend(_rows(power, span).mean(axis=1))
        row["loudness"] = loudness_of_blocks(np.asarray(steps), 10)
        row["digest"] = digest.intdigest()
        if log_mel:
            row |= {"mel_start": mel_start, "mel_length": self._columns["mel"].length - mel_start}
        return row

    def _add_mel(self, frames: np.ndarray) -> None:
        stored = frames.astype(np.float16)
        self._columns["mel"].append(stored)
        exact = stored.astype(np.float64)
        self.mel_sums += exact.sum(axis=0), np.square(exact).sum(axis=0)


def _quantise(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """16 bits under each block's own peak. Scales are powers of two, so 16-bit audio is exact."""
    starts = np.arange(0, blocks.size, BLOCK)  # reduceat is quicker than max() over short rows
    high, low = (f.reduceat(blocks.ravel(), starts) for f in (np.maximum, np.minimum))
    peak = np.maximum(high / 32767, low / -32768)
    mantissa, exponent = np.frexp(np.maximum(peak, 2.0**-100))
    scale = np.ldexp(np.float32(1), exponent - (mantissa == 0.5))
    scaled = blocks * (1 / scale)[:, None]
    return np.rint(scaled, out=scaled).astype(np.int16).ravel(), scale


def _rows(values: np.ndarray, width: int) -> np.ndarray:
    if short := -len(values) % width:
        values = np.concatenate([values, np.zeros(short, values.dtype)])
    return values.reshape(-1, width)


def _regrouped(pieces: Iterable[np.ndarray], size: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Runs of exactly `size` samples, then the rest, which is marked as the last."""
    held = np.empty(0, np.float32)
    for piece in pieces:
        held = np.concatenate([held, piece]) if len(held) else piece
        while len(held) >= size:
            yield held[:size], False
            held = held[size:]
    yield held, True

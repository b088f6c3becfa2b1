"""Reads the numeric datasets of an HDF5 file with plain `pread` calls.

h5py needs about twenty reads to open a file and find a chunk, and it lets only one thread work at a
time. So each file carries a chunk map, which says where its chunks lie. With the map, a slice
costs one read, which releases the GIL and is safe in threads and after a fork.
"""

import bisect
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash

CHUNK_MAP = "chunk_map"  # the name of the dataset that holds the map, as JSON
_CHECKSUM_BYTES = 4  # HDF5 puts a Fletcher-32 checksum after each chunk
_CHUNKS_PER_READ = 32


class BadChunk(Exception):
    """A part of the file is missing, or does not match its checksum."""


class Layout(NamedTuple):
    """Where a dataset's chunks lie, as extents: runs of chunks that follow each other on disk."""

    dtype: str
    chunk_shape: list[int]
    first_chunks: list[int]  # of each extent, and then the number of chunks
    offsets: list[int]  # of each extent, in bytes from the start of the file


def find_layouts(file: h5py.File) -> dict[str, Layout]:
    """Asks HDF5 where the chunks of each checksummed dataset are."""
    return {
        name: _find_layout(data)
        for name, data in file.items()
        if isinstance(data, h5py.Dataset) and data.fletcher32
    }


def _find_layout(data: h5py.Dataset) -> Layout:
    layout = Layout(data.dtype.str, list(data.chunks), [], [])
    count = end = 0

    def visit(chunk: Any) -> None:
        nonlocal count, end
        if chunk.chunk_offset[0] != count * layout.chunk_shape[0]:
            raise BadChunk("a chunk is missing")
        if chunk.byte_offset != end:
            layout.first_chunks.append(count)
            layout.offsets.append(chunk.byte_offset)
        count, end = count + 1, chunk.byte_offset + chunk.size

    data.id.chunk_iter(visit)
    layout.first_chunks.append(count)
    return layout


def write_chunk_map(file: h5py.File) -> None:
    """Adds the map to a file whose other datasets are complete."""
    file.flush()
    file[CHUNK_MAP] = np.frombuffer(json.dumps(find_layouts(file)).encode(), np.uint8)


def locate_chunk_map(path: Path) -> dict[str, Any]:
    """Returns the `offset`, `bytes` and `checksum` of a file's map, for the store's header."""
    with h5py.File(path, "r", locking=False) as file:
        data = file[CHUNK_MAP]
        checksum = xxhash.xxh3_128_hexdigest(data[:])
        return {"offset": data.id.get_offset(), "bytes": len(data), "checksum": checksum}


class ChunkFile:
    """An open file. It closes when the last thread that uses it lets go of it."""

    def __init__(self, path: str | Path) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def checksum(self) -> str:
        """Returns the XXH3-128 digest of the whole file."""
        digest, offset = xxhash.xxh3_128(), 0
        while data := os.pread(self.descriptor, 1 << 20, offset):
            digest.update(data)
            offset += len(data)
        return digest.hexdigest()

    def layouts(self, where: dict[str, Any]) -> dict[str, Layout]:
        """Reads the map that `locate_chunk_map` found."""
        data = os.pread(self.descriptor, where["bytes"], where["offset"])
        if xxhash.xxh3_128_hexdigest(data) != where["checksum"]:
            raise BadChunk("its chunk map does not match its checksum")
        return {name: Layout(*fields) for name, fields in json.loads(data).items()}

    def read(self, layout: Layout, start: int, stop: int) -> tuple[np.ndarray, list[range]]:
        """Returns rows `[start:stop]` of a dataset, and the rows of each blank chunk among them.

        A blank chunk is all zeros. So is its checksum, which therefore proves nothing: the caller
        has to tell real zeros from a part of the file that has been wiped.
        """
        rows, *row_shape = layout.chunk_shape
        values = np.empty((max(stop - start, 0), *row_shape), layout.dtype)
        blank = []
        position = start
        while position < stop:
            first = position // rows
            words = self._read_chunks(layout, first, (stop - 1) // rows + 1)
            for number, checksum in enumerate(words[:, -2:].tolist(), first):
                if checksum == [0, 0]:
                    blank.append(range(max(number * rows, start), min((number + 1) * rows, stop)))
            held = np.ascontiguousarray(words[:, :-2]).view(layout.dtype).reshape(-1, *row_shape)
            part = held[position - first * rows : stop - first * rows]
            values[position - start : position - start + len(part)] = part
            position += len(part)
        return values, blank

    def _read_chunks(self, layout: Layout, first: int, stop: int) -> np.ndarray:
        """Reads and checks as many of these chunks as one call can, as uint16 [chunks, words]."""
        extent = bisect.bisect(layout.first_chunks, first) - 1
        if extent == len(layout.offsets):
            raise BadChunk("a chunk is missing")
        count = min(stop, layout.first_chunks[extent + 1], first + _CHUNKS_PER_READ) - first
        size = _chunk_bytes(layout.dtype, *layout.chunk_shape)
        offset = layout.offsets[extent] + (first - layout.first_chunks[extent]) * size
        data = os.pread(self.descriptor, count * size, offset)
        if len(data) < count * size:
            raise BadChunk("it is cut short")
        words = np.frombuffer(data, "<u2").reshape(count, -1)
        if (np.dot(_fletcher_weights(size // 2), words.astype(np.float64).T) % 65535).any():
            raise BadChunk("a chunk does not match its checksum")
        return words


@functools.cache
def _chunk_bytes(dtype: str, *shape: int) -> int:
    return np.dtype(dtype).itemsize * int(np.prod(shape)) + _CHECKSUM_BYTES


@functools.cache
def _fletcher_weights(words: int) -> np.ndarray:
    """Returns weights [2, words] under which an intact chunk sums to 0, modulo 65535.

    Fletcher's two sums are linear in the data's big-endian words. Modulo 65535, swapping a word's
    bytes multiplies it by 256. The last two words are the stored sums, which are subtracted.
    """
    countdown = np.arange(words - 2, 0, -1)
    sums = 256 * np.stack([np.ones_like(countdown), countdown]) % 65535
    return np.concatenate([sums, -np.eye(2)], axis=1)  # float64 holds these sums exactly

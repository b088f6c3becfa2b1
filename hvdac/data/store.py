"""Reads a feature store. docs/formats.md describes the format."""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hvdac.util.errors import UserError
from hvdac.util.files import checksum, raise_if_passing

FORMAT = 1
BLOCK = 256  # samples that share a scale and a power; every recording starts on a block
HEADER, INDEX, UNFINISHED = "store.json", "index.h5", ".hvdac-unfinished"
MAX_OPEN_SHARDS = 64


class Recording(NamedTuple):
    """What a store knows of a recording."""

    id: str
    path: str
    text: str
    group: str
    length: int  # samples
    loudness: float  # LUFS
    offset: float  # seconds into the file


class Store:
    """A finished store, read-only. Threads may share one, and it can be pickled or forked.

    >>> store = Store("features/speech")
    >>> store.recording(0).text, store.audio(0, 0, store.sample_rate)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.header = read_header(self.path)
        self.sample_rate: int = self.header["sample_rate"]
        self.groups: dict[str, float] = self.header["groups"]  # each group's weight
        self._process, self._lock = os.getpid(), threading.Lock()
        self._shards: OrderedDict[int, tuple[h5py.File, dict[str, h5py.Dataset]]] = OrderedDict()
        if problem := file_problem(self.path, INDEX, self.header["files"][INDEX], True):
            raise damaged(self.path, problem)
        with self._reading(INDEX):
            self._index = h5py.File(self.path / INDEX, "r", locking=False)
        self.lengths, self.group_numbers = self.column("length"), self.column("group")
        self._shard_numbers, self._starts = self.column("shard"), self.column("start")

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path.absolute(),)

    def __len__(self) -> int:
        return len(self.lengths)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._shards:
            self._shards.popitem()[1][0].close()
        self._index.close()

    def column(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """A column of the index."""
        if name not in self._index:
            raise UserError(f"{self.path} has no column {name}. It has {', '.join(self._index)}.")
        data = self._index[name]
        return np.asarray(data.asstr()[rows] if data.dtype == object else data[rows])

    def recording(self, number: int) -> Recording:
        key, path, text = (self._index[name][number].decode() for name in ("id", "path", "text"))
        group = list(self.groups)[self.group_numbers[number]]
        loudness, offset = (float(self._index[name][number]) for name in ("loudness", "offset"))
        return Recording(key, path, text, group, int(self.lengths[number]), loudness, offset)

    def audio(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A recording's samples `[start:stop]`, as float32."""
        self.require_audio()
        start, stop, _ = slice(start, stop).indices(self.lengths[number])
        first, last = self._blocks(number, start, max(start, stop))
        blocks = self._read(number, "samples", first * BLOCK, last * BLOCK).reshape(-1, BLOCK)
        samples = (blocks * self._read(number, "scale", first, last)[:, None]).ravel()
        return np.asarray(samples[start % BLOCK :][: max(stop - start, 0)])

    def power(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The K-weighted mean square of each block that samples `[start:stop]` touch."""
        self.require_audio()
        start, stop, _ = slice(start, stop).indices(self.lengths[number])
        return self._read(number, "power", *self._blocks(number, start, stop))

    def mel(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A recording's log-mel frames `[start:stop]`, as float32 [frames, bands]."""
        if not self.header["mel"]:
            raise UserError(f"{self.path} has no mel frames. Extract it again with --mel N.")
        return self._frames(number, "mel", start, stop).astype(np.float32)

    def codes(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A recording's frames of codes `[start:stop]`, as int64 [frames, codebooks]."""
        if not self.header["codes"]:
            raise UserError(f"{self.path} has no codes. Make them with `hvdac features tokenize`.")
        return self._frames(number, "codes", start, stop).astype(np.int64)

    def require_audio(self) -> None:
        if self.header["codes"]:
            raise UserError(f"{self.path} holds codes, not audio. Give the store it was made from.")

    def _frames(self, number: int, name: str, start: int, stop: int | None) -> np.ndarray:
        first, count = (int(self._index[f"{name}_{part}"][number]) for part in ("start", "length"))
        start, stop, _ = slice(start, stop).indices(count)
        return self._read(number, name, first + start, first + max(start, stop))

    def _blocks(self, number: int, start: int, stop: int) -> tuple[int, int]:
        origin = int(self._starts[number])
        return (origin + start) // BLOCK, -(-(origin + stop) // BLOCK)

    def _read(self, number: int, name: str, start: int, stop: int) -> np.ndarray:
        shard = int(self._shard_numbers[number])
        if self._process != os.getpid():  # another thread may have held the lock at the fork
            self._process, self._lock = os.getpid(), threading.Lock()
        with self._lock, self._reading(shard_name(shard)):
            if shard not in self._shards:
                if len(self._shards) == MAX_OPEN_SHARDS:
                    self._shards.popitem(last=False)[1][0].close()
                # Draws are scattered, so a chunk cache would only cost memory.
                path = self.path / shard_name(shard)
                self._shards[shard] = h5py.File(path, "r", locking=False, rdcc_nbytes=0), {}
            self._shards.move_to_end(shard)
            file, datasets = self._shards[shard]
            if name not in datasets:
                datasets[name] = file[name]
            return np.asarray(datasets[name][start:stop])

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError) as error:
            raise_if_passing(self.path / name, error)
            raise damaged(self.path, f"{name} cannot be read ({error})") from error


def shard_name(number: int) -> str:
    return f"shard-{number:05}.h5"


def read_header(store: Path) -> dict[str, Any]:
    if not (store / HEADER).is_file():
        if (store / UNFINISHED).is_dir():
            raise UserError(f"{store} is unfinished. Run the command that was writing it again.")
        problem = "is not a feature store" if store.exists() else "does not exist"
        raise UserError(f"{store} {problem}. Make one with `hvdac features extract`.")
    try:
        header = dict(json.loads((store / HEADER).read_bytes()))
        version = int(header["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(store, f"{HEADER} cannot be read") from error
    if version > FORMAT:
        raise UserError(f"{store} has format {version}, from a later hvdac. Upgrade hvdac.")
    if missing := {"sample_rate", "groups", "files", "digest", "mel", "codes"} - header.keys():
        raise damaged(store, f"{HEADER} lacks {min(missing)}")
    return header


def check_destination(folder: Path) -> None:
    """A store goes only into a new or empty folder, or over another store."""
    if not folder.exists() or (folder / HEADER).exists() or (folder / UNFINISHED).is_dir():
        return
    if not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} holds something other than a store. Choose a new folder.")


def file_problem(store: Path, name: str, expected: dict[str, Any], thorough: bool) -> str | None:
    """What is wrong with one of a store's files: by its size, and if `thorough` its checksum."""
    path = store / name
    if Path(name).name != name:
        return f"{HEADER} lists a file outside the store"
    if not path.is_file():
        return f"{name} is missing"
    if (size := path.stat().st_size) != expected["bytes"]:
        return f"{name} has {size:,} bytes instead of {expected['bytes']:,}"
    if thorough and checksum(path) != expected["checksum"]:
        return f"{name} does not match its checksum"
    return None


def damaged(store: Path, problem: str) -> UserError:
    return UserError(
        f"The store {store} is damaged: {problem}. Restore it from a good copy with `hvdac "
        "features stage`, or extract it again with --overwrite."
    )

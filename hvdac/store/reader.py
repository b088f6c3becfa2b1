"""Reads slices of a store's files, and never returns damaged data or another store's."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvdac.store import upgrade
from hvdac.store.chunks import BadChunk, ChunkFile, Layout
from hvdac.store.folder import BLOCK, HEADER, SILENT_SCALE, damaged, read_header
from hvdac.util.errors import UserError
from hvdac.util.files import raise_if_passing

MAX_OPEN_SHARDS = 64
_MAX_CHUNK_MAPS = 8192  # a full shard's takes a few kB


class Reader:
    """The files that one header lists. It has no lock, so threads and forks need no care.

    Two threads that miss a cache at once both do the work, which is harmless.
    """

    header_name = HEADER

    def __init__(self, folder: Path, files: dict[str, Any], index: str | None = None) -> None:
        """`files` are as the header lists them. The `index` is kept open, so it cannot be lost."""
        self._folder, self._files, self._is_closed = folder, files, False
        self._open_files: OrderedDict[str, ChunkFile] = OrderedDict()
        self._layouts: OrderedDict[str, dict[str, Layout]] = OrderedDict()
        self._stamps: dict[str, tuple[int, ...]] = {}  # of the files that are known to be ours
        self._verified: set[str] = set()
        with self.explaining(index or ""):
            self._kept_open = {index: self._open(index)} if index else {}

    def close(self) -> None:
        self._is_closed = True
        self._open_files.clear()
        self._kept_open.clear()

    def read(self, name: str, dataset: str, start: int, stop: int) -> np.ndarray:
        """Returns rows `[start:stop]` of a dataset in the file `name`."""
        with self.explaining(name):
            file = self._file(name)
            values, blank = file.read(self._layout(name, file)[dataset], start, stop)
        if not all(self._is_silence(name, dataset, rows) for rows in blank):
            self.verify(name)
        return values

    def verify(self, name: str) -> None:
        """Checks a whole file against its checksum, unless that has been done."""
        if name not in self._verified:
            with self.explaining(name):
                if self._file(name).checksum() != self._files[name]["checksum"]:
                    raise self._damaged(f"{name} does not match its checksum")
            self._verified.add(name)

    @contextlib.contextmanager
    def explaining(self, name: str) -> Iterator[None]:
        """Turns a failure to read the file `name` into a message with the cure."""
        try:
            yield
        except FileNotFoundError as error:
            self._check_not_replaced()
            raise self._damaged(f"{name} is missing") from error
        except PermissionError:
            raise
        except (OSError, KeyError, RuntimeError, BadChunk) as error:
            raise_if_passing(self._folder / name, error)
            raise self._damaged(f"{name} cannot be read ({error})") from error

    def _is_silence(self, name: str, dataset: str, rows: range) -> bool:
        """Tells whether the scales, which are never zero, confirm that these rows are silent."""
        if dataset == "samples":
            rows = range(rows.start // BLOCK, -(-rows.stop // BLOCK))
        elif dataset != "power":
            return False
        return bool((self.read(name, "scale", rows.start, rows.stop) == SILENT_SCALE).all())

    def _file(self, name: str) -> ChunkFile:
        if self._is_closed:
            raise ValueError(f"The store {self._folder} is closed.")
        if kept := self._kept_open.get(name):
            return kept
        file = self._open_files.pop(name, None) or self._open(name)
        _remember(self._open_files, name, file, MAX_OPEN_SHARDS)
        return file

    def _layout(self, name: str, file: ChunkFile) -> dict[str, Layout]:
        layouts = self._layouts.get(name)
        if layouts is None:
            if where := self._files[name].get("chunk_map"):
                _remember(self._layouts, name, layouts := file.layouts(where), _MAX_CHUNK_MAPS)
            else:  # without a map they are slow to find, so they are all kept
                self._layouts[name] = layouts = upgrade.find_chunk_map(file)
        return layouts

    def _open(self, name: str) -> ChunkFile:
        file = ChunkFile(os.path.join(self._folder, name))
        found = os.fstat(file.descriptor)
        if self._stamps.get(name) != _stamp(found):
            # A file is replaced only after its header has changed, so look at that after opening.
            self._check_not_replaced()
            if found.st_size != (expected := self._files[name]["bytes"]):
                problem = f"{name} has {found.st_size:,} bytes instead of {expected:,}"
                raise self._damaged(problem)
            has_changed = name in self._stamps  # though the header has not
            if has_changed and file.checksum() != self._files[name]["checksum"]:
                raise self._damaged(f"{name} does not match its checksum")
            self._stamps[name] = _stamp(found)
        return file

    def _check_not_replaced(self) -> None:
        """Passes if the folder's header still lists our shards, as it does after an append."""
        with contextlib.suppress(FileNotFoundError):
            stamp = _stamp(os.stat(os.path.join(self._folder, self.header_name)))
            if stamp == self._stamps.get(self.header_name):
                return
            listed, ours = self._listed_now(), self._files.items()
            if all(listed.get(name) == file for name, file in ours if "index-" not in name):
                self._stamps[self.header_name] = stamp
                return
        raise self._replaced()

    def _listed_now(self) -> dict[str, Any]:
        return dict(read_header(self._folder)["files"])

    def _damaged(self, problem: str) -> UserError:
        return damaged(self._folder, problem)

    def _replaced(self) -> UserError:
        return UserError(
            f"The store {self._folder} was replaced or removed while it was being read. Open it "
            "again. To add to a store that is in use, extract with --append."
        )


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def _remember(cache: OrderedDict[str, Any], key: str, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        with contextlib.suppress(KeyError):  # another thread has emptied it
            cache.popitem(last=False)

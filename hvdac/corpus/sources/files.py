"""`File`, which can be read wherever it lies, and `Source`, a set of them."""

import functools
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint, raise_if_passing, writing

CHUNK = 1 << 24  # bytes
_MOST_BYTES = 1 << 32  # of a file that is not on a disk, since it is read into memory


class Unreadable(Exception):
    """A file cannot be read. The message is the reason."""


@contextmanager
def explaining(path: str, *faults: type[Exception]) -> Iterator[None]:
    """Turns a library's errors into `Unreadable`, unless the file system may recover from them."""
    faults += OSError, EOFError, ValueError
    try:
        yield
    except faults as error:
        raise_if_passing(path, error)
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        raise Unreadable(reason or type(error).__name__) from error


class Place(Protocol):
    """Where a file's bytes are. It is a tuple of plain values, which a worker can be sent."""

    def chunks(self) -> Iterator[bytes]: ...


class Slice(NamedTuple):
    """A stretch of a file on a disk."""

    holder: str
    start: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        with explaining(self.holder), open(self.holder, "rb", buffering=0) as file:
            for done in range(0, self.size, CHUNK):
                size = min(CHUNK, self.size - done)
                if len(chunk := os.pread(file.fileno(), size, self.start + done)) < size:
                    raise Unreadable("it is cut short")
                yield chunk


class Nowhere(NamedTuple):
    """The place of a file that is known to be unreadable."""

    reason: str

    def chunks(self) -> Iterator[bytes]:
        raise Unreadable(self.reason)


class File(NamedTuple):
    """A file on a disk, or with a `place`, anywhere else. A member's path is ARCHIVE/MEMBER."""

    path: str
    size: int = -1  # for a missing file
    modified: int = 0  # in nanoseconds
    place: Place | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def chunks(self) -> Iterator[bytes]:
        if self.size < 0:
            raise Unreadable("there is no such file")
        return (self.place or Slice(self.path, 0, self.size)).chunks()

    def data(self) -> bytes | None:
        """Returns the file's bytes, or None if it can be opened by its path."""
        if not self.place:
            return None
        if self.size > _MOST_BYTES:
            raise Unreadable(f"it may have {_MOST_BYTES >> 30} GiB at most; put it on a disk")
        try:
            return b"".join(self.chunks())
        except MemoryError:
            raise UserError(
                f"There is too little memory for {self.path}, of {self.size / 2**20:,.0f} MiB. "
                "Unpack it to a disk and give its folder, or allow more memory."
            ) from None


def file_at(path: str) -> File:
    """Returns the file on a disk that has this path, or a missing one."""
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        raise_if_passing(path, error)
        return File(path)
    is_file = stat.S_ISREG(found.st_mode)
    return File(path, found.st_size, found.st_mtime_ns) if is_file else File(path)


def spooled(name: str, chunks: Iterable[bytes], scratch: Path) -> tuple[str, Unreadable | None]:
    """Writes `chunks` to a temporary file. Returns its path, and the error that ended them."""
    path = scratch.absolute() / fingerprint(name)
    with writing(path) as target:
        target.parent.mkdir(exist_ok=True)
        with target.open("wb") as file:
            try:
                file.writelines(chunks)
            except Unreadable as error:
                return str(path), error
    return str(path), None


def on_disk(file: File, scratch: Path | None) -> str:
    """Returns a path at which the file can be read in any order, and copies it there if need be."""
    if not file.place:
        return file.path
    if not scratch:
        raise Unreadable("it can be read only from a disk; copy its folder to one")
    path, error = spooled(file.path, file.chunks(), scratch)
    if error:
        raise error
    return path


class Source:
    """Files under `path`, in an order that their names alone fix.

    Only if the source `is_on_disk` can its manifests name files beyond it.
    """

    def __init__(
        self, path: str, files: Iterable[File], is_on_disk: bool, scratch: Path | None = None
    ) -> None:
        self.path, self.is_on_disk, self.scratch = path, is_on_disk, scratch
        self.files = sorted(files, key=_order)
        self._by_path = {posixpath.normpath(file.path): file for file in self.files}

    def __contains__(self, file: File) -> bool:
        return posixpath.normpath(file.path) in self._by_path

    def find(self, path: str) -> File | None:
        """Returns the file that has this path. One of the source's own comes as it is listed."""
        if self.files and (own := self._by_path.get(posixpath.normpath(path))):
            return own
        if not self.is_on_disk or (file := file_at(path)).size < 0:
            return None
        return self._by_real_path.get(os.path.realpath(path), file) if self.files else file

    @functools.cached_property
    def _by_real_path(self) -> dict[str, File]:
        return {os.path.realpath(file.path): file for file in reversed(self.files)}


def _order(file: File) -> tuple[str, str]:
    """Sorts a folder's files before its folders."""
    folder, _, name = file.path.rpartition("/")
    return folder.replace("/", "\0"), name


def is_hidden(name: str) -> bool:
    """Tells whether a relative path leads to a hidden file, or to one of macOS's forks."""
    steps = (step for step in name.split("/") if step not in (".", ".."))
    return any(step.startswith(".") or step == "__MACOSX" for step in steps)

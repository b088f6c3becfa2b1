"""Atomic writes, checksums and text files."""

import errno
import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hvdac.util.console import say
from hvdac.util.errors import TransientError, UserError

LFS_POINTER = "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
_MAX_LINE, _MAX_TEXT = 1 << 24, 1 << 26  # characters

_PARTIAL = ".hvdac.partial"


class HeldFolder(NamedTuple):
    """The descriptors of a folder that `locks.locked` holds, and of its lock file."""

    folder: int
    lock: int


held_folders: dict[Path, HeldFolder] = {}  # by the absolute path of the lock file


def raise_if_passing(path: Path | str, error: BaseException) -> None:
    """Raises `TransientError` for the errors from which a network file system may recover."""
    number = getattr(error, "errno", None)
    if number in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE):
        raise TransientError(f"{path}: {os.strerror(number)}. Run the command again.") from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields the path to write `path` through, and turns a failure into a message with the cure.

    Within a locked folder, that path leads to the very folder that was locked, wherever it is now.
    Another job's folder may take its name at any moment, even just after the check here.
    """
    try:
        yield _through_lock(path)
    except OSError as error:
        raise_if_passing(path, error)
        _through_lock(path)  # which explains a folder that has just gone
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space"
        else:
            reason = os.strerror(error.errno) if error.errno else error
            cause = f"{reason}. Choose a folder that you can write to, or mend this one"
        raise UserError(f"Cannot write {path}: {cause}, then run the command again.") from error


def _through_lock(path: Path) -> Path:
    """Returns `path` by way of its locked folder's descriptor. Raises if that folder has moved."""
    for lock, held in list(held_folders.items()):
        if path.absolute().is_relative_to(lock.parent):
            if not _names_file(lock, held.lock):
                raise UserError(
                    f"{lock.parent} was removed, moved or replaced while this job was writing to "
                    "it, so the job stops. If it was moved, run the command with its new path."
                )
            return Path(f"/proc/self/fd/{held.folder}", path.absolute().relative_to(lock.parent))
    return path


def _names_file(path: Path, descriptor: int) -> bool:
    """Tells whether `path` still names the file that is open."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `path`, or removed on an error."""
    with writing(path) as target, _partial(target, is_folder=False) as temporary:
        try:
            os.truncate(temporary, 0)
            yield temporary
            _sync(temporary)
            temporary.replace(target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        _sync(target.parent)


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Yields an empty, temporary folder beside `path`, for `move_files` to move from."""
    with writing(path), _partial(path, is_folder=True) as temporary:
        try:
            shutil.rmtree(files := temporary / "files", ignore_errors=True)
            files.mkdir()
            yield files
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def _partial(path: Path, is_folder: bool) -> Iterator[Path]:
    """Creates the temporary file or folder of `path`, and keeps other writers of `path` waiting.

    Its name is always the same, so that a rerun takes over what a killed command has left.
    """
    is_long = len(os.fsencode(path.name)) > 200  # file systems take 255 bytes
    temporary = path.with_name(f".{fingerprint(path.name) if is_long else path.name}{_PARTIAL}")
    flags = os.O_NOFOLLOW | (os.O_DIRECTORY if is_folder else os.O_CREAT | os.O_WRONLY)
    while True:
        (temporary if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(temporary, flags, 0o666)
        try:
            with suppress(OSError):  # the file system may have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _names_file(temporary, descriptor):  # or the writer before has just put it in place
                yield temporary
                return
        finally:
            os.close(descriptor)


def move_files(source: Path, folder: Path, first: str = "") -> None:
    """Moves files that belong together into `folder`, once all of them are safely on the disk."""
    with writing(folder):
        files = sorted(source.iterdir(), key=lambda file: (file.name != first, file.name))
        for file in files:
            _sync(file)
        folder.mkdir(exist_ok=True)
        for file in files:
            file.replace(folder / file.name)
        _sync(folder)


def remove_partials(folder: Path) -> None:
    """Removes what killed writers have left of `atomic`. The caller must hold the folder's lock."""
    for left in folder.glob(f".?*{_PARTIAL}"):
        if left.is_file():
            left.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cut_log(path: Path, length: int, unreadable: bytes) -> None:
    """Cuts a log to `length` bytes, and keeps the unreadable part of the rest beside it."""
    if unreadable:
        # TensorBoard would read any file with "tfevents" in its name.
        aside = path.with_name(f"{path.name.replace('tfevents.', '')}.damaged")
        with aside.open("ab") as file:
            file.write(unreadable)
        say(f"The end of {path.resolve()} is damaged. It is moved to {aside.name}.")
    os.truncate(path, length)


def cache_folder() -> Path:
    """Returns the folder for what hvdac can make again, such as Horovod's wheels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdac"


def checksum(path: Path) -> str:
    """Returns the XXH3-128 digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def fingerprint(value: Any) -> str:
    """Returns a digest of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def is_lfs_pointer(head: bytes) -> bool:
    """Tells whether a file that begins with `head` is a stand-in that Git LFS has left."""
    return head.startswith(b"version https://git-lfs")


def read_text(path: Path | str, data: bytes | None = None, most: int = _MAX_TEXT) -> str:
    """Reads a whole text file of at `most` so many characters, as `read_lines` does."""
    text = io.StringIO()
    for line in read_lines(path, data):
        if text.tell() + len(line) > most:
            raise UserError(
                f"{path} is longer than the limit of {most:,} characters. Check that this is the "
                "right file."
            )
        text.write(line)
    return text.getvalue()


def read_lines(path: Path | str, data: bytes | None = None) -> Generator[str, None, None]:
    """Streams a text file in UTF-8, -16 or -32, gzipped or not. Each line's ending becomes "\\n".

    With `data`, those bytes are the file, and `path` only names it in messages.
    """
    number = 0
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(open(path, "rb", 0)) if data is None else io.BytesIO(data)
            file: Any = stack.enter_context(io.BufferedReader(raw))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            if is_lfs_pointer(head := file.peek(64)):
                raise UserError(f"{path}: {LFS_POINTER}.")
            text = io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape")
            stack.enter_context(text)
            while line := text.readline(_MAX_LINE):
                if len(line) == _MAX_LINE:
                    raise UserError(
                        f"{path}, line {number + 1}: a line may have {_MAX_LINE:,} characters at "
                        "most. Check that this is the right file."
                    )
                line.encode()  # fails on an escaped byte, now that its line is known
                number += 1
                # Files joined with `cat` have a byte-order mark at each join, and DOS tools end
                # a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except (OSError, EOFError, zlib.error) as error:
        raise_if_passing(path, error)
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path and the file.") from error
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {number + 1}: this is not Unicode text. Save the file as UTF-8."
        ) from error

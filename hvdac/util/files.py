"""Atomic writes, checksums and text files."""

import errno
import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from hvdac.util.console import say
from hvdac.util.errors import PassingFault, UserError

LFS_POINTER = "it is a Git LFS pointer, not the file itself; run `git lfs pull`"
_MAX_LINE, _MAX_TEXT = 1 << 24, 1 << 26  # characters

held_locks: dict[Path, int] = {}  # the descriptor of each lock file that `locks.locked` holds


def raise_if_passing(path: Path, error: BaseException) -> None:
    """Raises `PassingFault` for the errors from which a network file system may recover."""
    number = getattr(error, "errno", None)
    if number in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE):
        raise PassingFault(f"{path}: {os.strerror(number)}. Run the command again.") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message with the cure."""
    try:
        _check_locks(path)
        yield
    except OSError as error:
        raise_if_passing(path, error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space"
        else:
            reason = os.strerror(error.errno) if error.errno else error
            cause = f"{reason}. Choose a folder that you can write to, or mend this one"
        raise UserError(f"Cannot write {path}: {cause}, then run the command again.") from error


def _check_locks(path: Path) -> None:
    """A folder that was removed may have been made again by another job, with a lock of its own."""
    for lock, descriptor in list(held_locks.items()):
        if path.absolute().is_relative_to(lock.parent):
            with suppress(FileNotFoundError):
                if os.path.samestat(lock.stat(), os.fstat(descriptor)):
                    continue
            raise UserError(
                f"{lock.parent} was removed, moved or replaced while this job was writing to it, "
                "so the job stops. If it was moved, run the command again with the new path."
            )


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `path`, or removed on an error."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _sync(temporary)
            temporary.replace(path)
            _sync(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


def move_files(source: Path, folder: Path) -> None:
    """Moves files that belong together into `folder`, once all of them are safely on the disk."""
    with writing(folder):
        files = sorted(source.iterdir())
        for file in files:
            _sync(file)
        folder.mkdir(exist_ok=True)
        for file in files:
            file.replace(folder / file.name)
        _sync(folder)


def remove_partials(folder: Path) -> None:
    """Removes what killed writers have left of `atomic`. The caller must hold the folder's lock."""
    for left in folder.glob(".*.partial"):
        if re.fullmatch(r"\..+\.\d+\.partial", left.name) and left.is_file():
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
        say(f"The end of {path} is damaged. It is moved to {aside.name}.")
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


def read_text(path: Path, data: bytes | None = None, most: int = _MAX_TEXT) -> str:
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


def read_lines(path: Path, data: bytes | None = None) -> Generator[str, None, None]:
    """Streams a text file in UTF-8, -16 or -32, gzipped or not. Each line's ending becomes "\\n".

    With `data`, those bytes are the file, and `path` only names it in messages.
    """
    number = 0
    try:
        with ExitStack() as stack:
            file: Any = path.open("rb") if data is None else io.BufferedReader(io.BytesIO(data))
            stack.enter_context(file)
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

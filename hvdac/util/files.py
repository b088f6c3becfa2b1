"""Atomic writes, folder locks, checksums and text files."""

import errno
import fcntl
import gzip
import hashlib
import io
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from hvdac.util.errors import PassingFault, UserError

_LOCK = ".lock"


def raise_if_passing(path: Path, error: BaseException) -> None:
    """Raises `PassingFault` for the errors from which a network file system may recover."""
    number = getattr(error, "errno", None)
    if number in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE):
        raise PassingFault(f"{path}: {os.strerror(number)}. Run the command again.") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message with the cure."""
    try:
        yield
    except OSError as error:
        raise_if_passing(path, error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space"
        else:
            reason = os.strerror(error.errno) if error.errno else error
            cause = f"{reason}. Choose a folder that you can write to, or mend this one"
        raise UserError(f"Cannot write {path}: {cause}, then run the command again.") from error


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


def remove_partials(folder: Path) -> None:
    """Removes the temporary files of killed writers. The caller must hold the folder's lock."""
    for left in folder.glob(".*.partial"):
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


@contextmanager
def locked(folder: Path, timeout: float | None = None) -> Iterator[None]:
    """Creates `folder` and locks it. The kernel frees the lock when its holder dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = (folder / _LOCK).open("a")
    # A killed job takes a moment to go, and NFS keeps a dead node's lock for its lease of 90 s.
    restarted = {"SLURM_RESTART_COUNT", "HVDAC_RESTARTED"} & os.environ.keys()
    with handle:
        deadline = time.monotonic() + (timeout or (300 if restarted else 3))
        while not _try_lock(handle.fileno(), fcntl.LOCK_EX, folder):
            if time.monotonic() > deadline:
                raise UserError(
                    f"Another job is writing to {folder}. Wait for it or stop it, or choose "
                    "another folder. If that job's node has died, its lock lapses within minutes."
                )
            time.sleep(0.1)
        yield


def is_locked(folder: Path) -> bool:
    if not (folder / _LOCK).exists():
        return False
    with (folder / _LOCK).open() as handle:
        return not _try_lock(handle.fileno(), fcntl.LOCK_SH, folder)


def _try_lock(descriptor: int, kind: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UserError(
            f"{folder} is on a file system without locks ({error.strerror}), so two jobs could "
            "write to it at once. Choose another, or have it mounted with the `flock` option."
        ) from error
    return True


def checksum(path: Path) -> str:
    """Returns the XXH3-128 digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def fingerprint(value: Any) -> str:
    """Returns a digest of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def read_text(path: Path) -> str:
    """Reads a text file in UTF-8, -16 or -32, and turns every line ending into a newline."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path and the file.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8."
        ) from error
    # Files joined with `cat` have a byte-order mark at each join; DOS tools end with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")

"""Files that are whole or absent, locks that die with their holder, and checksums."""

import codecs
import errno
import fcntl
import gzip
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from hvdac.errors import PassingFault, UserError

_LOCK = ".lock"


def raise_if_passing(path: Path, error: BaseException) -> None:
    """Network file systems fail in these ways, and recover."""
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
    """Yields a name to write to, which becomes `path` once it is synced, or is removed."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield aside
            _sync(aside)
            aside.replace(path)
            _sync(path.parent)
        finally:
            aside.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clears what killed writers left. The caller holds the folder's lock."""
    for left in folder.glob(".*.partial"):
        left.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as aside:
        aside.write_text(json.dumps(value, indent=1) + "\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, patience: float | None = None) -> Iterator[None]:
    """Creates `folder` and holds it. The kernel frees the lock when its holder dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = (folder / _LOCK).open("a")
    # A killed job takes a moment to go, and NFS keeps a dead node's lock for its lease of 90 s.
    restarted = {"SLURM_RESTART_COUNT", "HVDAC_RESTARTED"} & os.environ.keys()
    with handle:
        deadline = time.monotonic() + (patience or (300 if restarted else 3))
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
    found = xxhash.xxh3_128()
    with path.open("rb") as handle:
        while block := handle.read(1 << 20):
            found.update(block)
    return found.hexdigest()


def fingerprint(value: Any) -> str:
    """A digest of plain values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def read_text(path: Path) -> str:
    """Reads text as people save it: gzipped or not, UTF-8, -16 or -32, with any line ending."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the path and the file.") from error
    encoding = _encoding(data[:400])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text, and its encoding cannot be "
            "told from its bytes. Save the file as UTF-8."
        ) from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` have a byte-order mark at each join; DOS tools end with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8"

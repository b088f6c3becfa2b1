"""Keeps two jobs from writing to one folder."""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdac.util.errors import UserError
from hvdac.util.files import HeldFolder, held_folders, writing

LOCK = ".lock"
_RECORD = struct.Struct("hhqqi4x")  # Linux's `struct flock`; a length of 0 is the whole file


@contextmanager
def locked(folder: Path, timeout: float | None = None) -> Iterator[None]:
    """Creates `folder` and locks it. The kernel frees the lock when its holder dies.

    Within the block, `writing` refuses the folder if it is no longer the one that was locked.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = (folder / LOCK).open("a")
    # A killed job takes a moment to go, and NFS keeps a dead node's lock for its lease of 90 s.
    restarted = {"SLURM_RESTART_COUNT", "HVDAC_RESTARTED"} & os.environ.keys()
    with handle:
        deadline = time.monotonic() + (timeout or (300 if restarted else 3))
        while not _try_lock(handle.fileno(), folder):
            if time.monotonic() > deadline:
                raise UserError(
                    f"Another job is writing to {folder}. Wait for it or stop it, or choose "
                    "another folder. If that job's node has died, its lock lapses within minutes."
                )
            time.sleep(0.1)
        held = HeldFolder(os.open(folder, os.O_DIRECTORY), handle.fileno())
        held_folders[path := (folder / LOCK).absolute()] = held
        try:
            yield
        finally:
            del held_folders[path]
            os.close(held.folder)


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with (folder / LOCK).open() as handle:
        with suppress(OSError):  # the file system may have only one of the two kinds
            found = fcntl.fcntl(handle, fcntl.F_OFD_GETLK, _RECORD.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
            if _RECORD.unpack(found)[0] != fcntl.F_UNLCK:
                return True
        try:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _try_lock(descriptor: int, folder: Path) -> bool:
    """Takes both kinds of lock: GPFS shares only fcntl's among nodes, and 0.1.0 knows flock."""
    record = _RECORD.pack(fcntl.F_WRLCK, 0, 0, 0, 0)
    attempts = (
        lambda: fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB),
        lambda: fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, record),
    )
    lacking = []
    for attempt in attempts:
        try:
            attempt()
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            lacking.append(error.strerror)
    if len(lacking) == len(attempts):
        raise UserError(
            f"{folder} is on a file system without locks ({lacking[0]}), so two jobs could "
            "write to it at once. Choose another, or have it mounted with the `flock` option."
        )
    return True

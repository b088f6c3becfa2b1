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
# Linux's `struct flock`, for the whole file. The lock is fcntl's, since GPFS does not share flock's
# among nodes, and of the kind that belongs to one descriptor, so that closing another keeps it.
_RECORD = struct.Struct("hhqqi4x")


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
    """Tells whether a job holds the folder's lock."""
    if not (folder / LOCK).exists():
        return False
    with (folder / LOCK).open() as handle, suppress(OSError):  # the file system may have no locks
        found = fcntl.fcntl(handle, fcntl.F_OFD_GETLK, _RECORD.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        return bool(_RECORD.unpack(found)[0] != fcntl.F_UNLCK)
    return False


def _try_lock(descriptor: int, folder: Path) -> bool:
    """Takes the lock, or returns False if another job has it."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _RECORD.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise UserError(
            f"{folder} is on a file system without locks ({error.strerror}), so two jobs could "
            "write to it at once. Choose another, or have it mounted with the `flock` option."
        ) from error
    return True

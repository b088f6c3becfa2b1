"""Copies a store, and checks one."""

import shutil
from collections.abc import Callable
from pathlib import Path

from hvdac.data.store import (
    HEADER,
    UNFINISHED,
    check_destination,
    damaged,
    file_problem,
    read_header,
)
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, checksum, locked, remove_partials, writing

_CHECKED_AT_START = 1 << 30  # bytes a rank; beyond that, each read checks its own chunk


def stage(store: Path, destination: Path, report: Callable[[int], None]) -> int:
    """Copies the files that `destination` lacks or has damaged, and returns how many."""
    header = read_header(store)
    check_destination(destination)
    # Nodes may share the destination: each then waits its turn, and finds the work done.
    with locked(destination, timeout=float("inf")), writing(destination):
        if (destination / HEADER).exists() and _holds_another(destination, header["digest"]):
            raise UserError(
                f"{destination} holds another store. Remove it, or choose a new folder."
            )
        remove_partials(destination)
        copied = 0
        for done, (name, expected) in enumerate(header["files"].items(), 1):
            if file_problem(destination, name, expected, True):
                if problem := file_problem(store, name, expected, False):
                    raise damaged(store, problem)
                with atomic(destination / name) as aside:
                    shutil.copyfile(store / name, aside)
                    if checksum(aside) != expected["checksum"]:
                        raise damaged(store, f"{name} does not match its checksum")
                    (destination / UNFINISHED).mkdir(exist_ok=True)
                    (destination / HEADER).unlink(missing_ok=True)
                copied += 1
            report(done)
        with atomic(destination / HEADER) as aside:
            shutil.copyfile(store / HEADER, aside)
        shutil.rmtree(destination / UNFINISHED, ignore_errors=True)
    return copied


def _holds_another(folder: Path, digest: str) -> bool:
    try:
        return bool(read_header(folder)["digest"] != digest)
    except UserError:  # a damaged header is one more file to restore
        return False


def check_quickly(store: Path, rank: int, size: int) -> bool:
    """A rank's share of a node's check: of sizes, and if the store is small (True) of checksums."""
    files = list(read_header(store)["files"].items())
    thorough = sum(file["bytes"] for _, file in files) < _CHECKED_AT_START * size
    for name, expected in files[rank::size]:
        if problem := file_problem(store, name, expected, thorough):
            raise damaged(store, problem)
    return bool(thorough)

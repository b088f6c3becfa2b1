"""The files in a store's folder: their names, the header that lists them, and their checks."""

import json
import re
from pathlib import Path
from typing import Any

import h5py

from hvdac.store import upgrade
from hvdac.util.errors import UserError
from hvdac.util.files import checksum
from hvdac.util.outputs import check_apart

FORMAT = 2
RULES = 2  # by which sources are read and files are stamped; up to release 0.2.0 they were 1
BLOCK = 256  # the samples that share a scale and a power; every recording starts on a block
SILENT_SCALE = 2.0**-100  # the scale of a block of zeros
HEADER, INDEX, UNFINISHED = "store.json", "index.h5", ".hvdac-unfinished"

REQUEST = f"{UNFINISHED}/request.json"
_DATA_FILE = re.compile(r"(shard|index)-\d{5,}\.h5")

_REQUIRED = set(
    "sample_rate groups files digest mel codes index spans columns filtered earlier".split()
)


class LaterFormat(UserError):
    """A store is whole, but a later release has written it."""


def shard_name(number: int) -> str:
    return f"shard-{number:05}.h5"


def read_header(store: Path) -> dict[str, Any]:
    """Returns the contents of a finished store's `store.json`."""
    if not (store / HEADER).is_file():
        if (store / UNFINISHED).is_dir():
            raise UserError(f"{store} is unfinished. Run the command that was writing it again.")
        problem = "is not a feature store" if store.exists() else "does not exist"
        raise UserError(f"{store} {problem}. Make one with `hvdac features extract`.")
    return parse_header((store / HEADER).read_bytes(), store)


def parse_header(data: bytes, store: object) -> dict[str, Any]:
    """Checks the bytes of a `store.json`. `store` names the store in messages."""
    try:
        header = dict(json.loads(data))
        version = int(header["format"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise damaged(store, f"{HEADER} cannot be read") from error
    if version > FORMAT:
        raise LaterFormat(f"{store} has format {version}, from a later hvdac. Upgrade hvdac.")
    header = upgrade.added_keys(version) | header
    if missing := _REQUIRED - header.keys():
        raise damaged(store, f"{HEADER} lacks {min(missing)}")
    if any(Path(name).name != name or name.startswith(".") for name in header["files"]):
        raise damaged(store, f"{HEADER} lists a file outside the store")
    if header["index"] not in header["files"]:
        raise damaged(store, f"{HEADER} does not list the index")
    return header


def versions(header: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the header, and then the header as it was before each append, newest first.

    Where a version's own index has been removed, its rows are the first ones of the latest.
    """
    earlier = (header | upgrade.ADDED_TO_VERSIONS | one for one in reversed(header["earlier"]))
    latest = {"index": header["index"]}
    return [header, *(one if one["index"] in header["files"] else one | latest for one in earlier)]


def count_of(header: dict[str, Any]) -> int:
    """Returns the number of recordings in a version of a store."""
    return sum(count for _, _, count, _ in header["spans"])


def data_files(folder: Path) -> set[str]:
    """Returns the names of the shards and the numbered indexes that are in a folder."""
    return {path.name for path in folder.iterdir() if _DATA_FILE.fullmatch(path.name)}


def header_if_whole(folder: Path) -> dict[str, Any] | None:
    """Returns the header, or None if it is missing or damaged."""
    try:
        return read_header(folder)
    except LaterFormat:
        raise
    except UserError:
        return None


def check_destination(folder: Path) -> None:
    """Refuses to write a store anywhere but in a new or empty folder, or over another store."""
    check_apart(folder)
    if not folder.exists() or header_if_whole(folder):
        return
    if (folder / UNFINISHED).is_dir() or _has_our_index(folder):  # whatever its header's state
        return
    if not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} holds something other than a store. Choose a new folder.")


def _has_our_index(folder: Path) -> bool:
    """Tells whether the folder has an index that hvdac wrote."""
    try:
        with h5py.File(folder / INDEX, "r", locking=False) as index:
            return bool(index.attrs["format"] <= FORMAT and {"id", "shard", "start"} <= set(index))
    except (OSError, LookupError, TypeError):
        return False


def file_problem(store: Path, name: str, expected: dict[str, Any], thorough: bool) -> str | None:
    """Says what is wrong with a store's file, by its size and, if `thorough`, its checksum."""
    path = store / name
    if not path.is_file():
        return f"{name} is missing"
    if (size := path.stat().st_size) != expected["bytes"]:
        return f"{name} has {size:,} bytes instead of {expected['bytes']:,}"
    if thorough and checksum(path) != expected["checksum"]:
        return f"{name} does not match its checksum"
    return None


def damaged(store: object, problem: str) -> UserError:
    return UserError(
        f"The store {store} is damaged: {problem}. Restore it from a good copy with `hvdac "
        "features stage`, or extract it again with --overwrite."
    )

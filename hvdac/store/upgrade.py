"""Makes a store of an earlier release read as one of today's. No other file knows an older one.

Nothing on disk is changed. An append gives the store a new header and index, but keeps its old
shards and the keys of its old files, so those may turn up in a store of any format.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from hvdac.corpus.entries import file_key
from hvdac.corpus.notes import COUNTED
from hvdac.store.chunks import ChunkFile, Layout, find_layouts
from hvdac.util.errors import UserError

if TYPE_CHECKING:
    from hvdac.store.store import Store

ADDED_TO_VERSIONS = {"rules": 1} | dict.fromkeys(COUNTED, 0)
_INDEX = "index.h5"
_ADDED_COLUMNS = {"channels": np.int16(1), "metadata": np.array("{}", object)}
_METADATA_BYTES = 1 << 15  # of HDF5's own, that are read at once


def added_keys(version: int) -> dict[str, Any]:
    """Returns the keys that a header of this format lacks. `spans` waits for `add_spans`."""
    if version > 1:
        return ADDED_TO_VERSIONS
    return ADDED_TO_VERSIONS | {"index": _INDEX, "columns": [], "earlier": [], "spans": None}


def add_spans(store: "Store") -> None:
    """Works out the header's `spans` from the index, if it has none."""
    if store.header["spans"] is None:
        groups = store.group_numbers
        firsts = np.flatnonzero(np.diff(groups, prepend=-1))
        counts, samples = np.diff(firsts, append=len(store)), np.add.reduceat(store.lengths, firsts)
        store.header["spans"] = np.stack([groups[firsts], firsts, counts, samples], 1).tolist()


def added_places(store: "Store") -> np.ndarray | None:
    """Returns the whole of the index's `places`, or None if the index has them itself."""
    if store.header["format"] > 1:
        return None
    return np.stack([store.column(name) for name in ("shard", "start", "length", "channels")], 1)


def added_column(store: "Store", name: str, rows: slice) -> np.ndarray | None:
    """Returns a column that the index lacks because of its age, or None for any other name."""
    if name in _ADDED_COLUMNS:
        return np.full(len(range(len(store))[rows]), _ADDED_COLUMNS[name])
    if name in ("skipped/kind", "warnings/kind"):  # which release 0.2.0 told by the wording
        reasons = store.column(name.replace("kind", "reason"), rows)
        kinds = (one.partition(":")[0] for one in reasons)
        kinds = (one if one == "left out" else "changed" for one in kinds)
        return np.array(["skipped" if name == "skipped/kind" else one for one in kinds], object)
    if name not in ("file_key", "file_stamp") or store.header["codes"]:
        return None
    if name == "file_stamp":
        return np.zeros(len(store), np.uint64)[rows]
    groups = list(store.groups)
    files = zip(store.group_numbers[rows], store.column("path", rows), strict=True)
    return np.array([old_key(groups[number], path) for number, path in files], np.uint64)


def find_chunk_map(file: ChunkFile) -> dict[str, Layout]:
    """Asks HDF5 where the chunks are in a file that carries no map of them. This is slow."""
    # Through a Python file, whose reads release the GIL, and whose buffer saves most.
    with (
        open(file.descriptor, "rb", _METADATA_BYTES, closefd=False) as buffered,
        h5py.File(buffered, "r") as opened,
    ):
        return find_layouts(opened)


def needs_shuffle_table(store: "Store") -> bool:
    """Tells whether runs on this store have shuffled it with a table, whatever its size."""
    return bool(store.header["format"] == 1)


def old_key(group: str, path: str) -> int:
    """Returns the key of a file that was stored in format 1, which did not keep its source."""
    return file_key(group, "", path)


def older_rows(store: "Store") -> tuple[int, int]:
    """Returns how many of the first recordings an earlier release stored, and when it last did.

    Their stamps do not compare with today's, so a file counts as unchanged if it is no newer.
    """
    versions = [store.header, *reversed(store.header["earlier"])]
    for header in (one for one in versions if one.get("rules", 1) == 1):
        written = (store.path / header["index"]).stat().st_mtime_ns
        return sum(span[2] for span in header["spans"]), written
    return 0, 0


def check_sources_comparable(
    store: Path, header: Mapping[str, Any], request: Mapping[str, Any], newest: int
) -> None:
    """Refuses to extract over an earlier release's store whose sources may well be the same.

    Today's readers find more in the same sources, so it would be replaced, and its runs could not
    resume. `newest` is the latest time at which one of the sources' files was written.
    """
    earlier = header.get("request", {})
    if (
        header["rules"] > 1
        or header["codes"]
        or earlier | {"sources": request["sources"]} != request
    ):
        return
    is_older = (store / header["index"]).exists() and newest <= (
        store / header["index"]
    ).stat().st_mtime_ns
    if header["format"] == 1 or (earlier != request and is_older):
        raise UserError(
            f"{store} is from release {'0.1.0' if header['format'] == 1 else '0.2.0'}, which read "
            "sources by other rules, so hvdac cannot tell whether they have changed, and leaves it "
            "as it is. Use it without extracting it again, add new files with --append, or choose "
            "another --out. To replace it, remove it first."
        )

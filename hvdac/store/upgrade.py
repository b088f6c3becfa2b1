"""Makes a store of an earlier release read as one of today's. No other file knows an older one.

Nothing on disk is changed. An append gives the store a new header and index, but keeps its old
shards and the keys of its old files, so those may turn up in a store of any format.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from hvdac.corpus.entries import Entry, file_key, with_parents
from hvdac.corpus.notes import COUNTED
from hvdac.corpus.recipe import printable
from hvdac.store.chunks import ChunkFile, Layout, find_layouts
from hvdac.util.errors import UserError

if TYPE_CHECKING:
    from hvdac.store.store import Store

ADDED_TO_VERSIONS = {"rules": 1} | dict.fromkeys(COUNTED, 0)
_INDEX = "index.h5"
_ADDED_COLUMNS = {
    "channels": np.int16(1),
    "file_digest": np.uint64(0),
    "metadata": np.array("{}", object),
}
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


def has_same_sources(stores: Sequence["Store"], entries: Sequence[Entry], newest: int) -> bool:
    """Tells whether an earlier release made these stores of the entries' files, as they are now.

    Today's readers find more labels in the same files, so fingerprints do not compare. This goes
    by paths, and by the `newest` time at which audio or labels were written. Where it cannot tell,
    it raises, since replacing a store keeps its runs from resuming.
    """
    header, written = stores[-1].header, older_rows(stores[-1])[1]
    listed = {printable(entry.path) for entry in entries if entry.claimed}
    columns = (store.column(name) for store in stores for name in ("path", "skipped/path"))
    seen = {one for paths in columns for path in paths for one in with_parents(path)}
    keys = {key for one in entries for key in (one.key, old_key(one.group, one.path))}
    lacks_none = all(keys.issuperset(store.column("file_key").tolist()) for store in stores)
    is_no_newer = newest <= written and lacks_none
    if is_no_newer and seen >= listed:
        return True
    is_selection = any(header["request"].get(key) for key in ("where", "limit", "max_hours"))
    if header["format"] == 1 or (is_no_newer and is_selection):
        raise UserError(
            f"{stores[-1].path} is from release {'0.1.0' if header['format'] == 1 else '0.2.0'}, "
            "so hvdac cannot tell whether its sources have changed, and leaves it as it is. Use it "
            "without extracting it again, add new files with --append, or choose another --out. "
            "To replace it, remove it first."
        )
    return False

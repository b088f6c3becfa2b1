"""Makes a store of an earlier release read as one of today's. No other file knows an older one.

Nothing on disk is changed. An append gives the store a new header and index, but keeps its old
shards and the keys of its old files, so those may turn up in a store of any format.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import xxhash

from hvdac.corpus.entries import Entry, file_key
from hvdac.corpus.recipe import printable
from hvdac.store.chunks import ChunkFile, Layout, find_layouts
from hvdac.util.errors import UserError

if TYPE_CHECKING:
    from hvdac.store.store import Store

_INDEX = "index.h5"
_ADDED_COLUMNS = {"channels": np.int16(1), "metadata": np.array("{}", object)}
_METADATA_BYTES = 1 << 15  # of HDF5's own, that are read at once


def added_keys(version: int) -> dict[str, Any]:
    """Returns the keys that a header of this format lacks. `spans` waits for `add_spans`."""
    if version > 1:
        return {}
    return {"index": _INDEX, "columns": [], "filtered": 0, "earlier": [], "spans": None}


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
        kinds = (one if one in ("left out", "truncated") else "changed" for one in kinds)
        return np.array(["skipped" if name == "skipped/kind" else one for one in kinds], object)
    if name not in ("file_key", "file_stamp") or store.header["codes"]:
        return None
    groups = list(store.groups)
    files = zip(store.group_numbers, store.column("path"), strict=True)
    keys = [old_key(groups[number], path) for number, path in files]
    if name == "file_key":
        return np.array(keys, np.uint64)[rows]
    stamps = _stamps(zip(keys, store.column("offset").tolist(), store.column("text"), strict=True))
    return np.array([stamps[key] for key in keys], np.uint64)[rows]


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


def unchanged_old_files(
    store: "Store", stored: Mapping[int, int], entries: Sequence[Entry]
) -> dict[int, bool]:
    """Tells, by `Entry.key`, whether each file that was stored in format 1 is still the same.

    `stored` has the store's stamps, by their keys. Format 1 kept no sizes or times, so a file has
    changed if its segments or texts differ, or if it is newer than the store's first index.
    """
    old = [(key, entry) for entry in entries if (key := old_key(entry.group, entry.path)) in stored]
    stamps = _stamps((key, entry.offset or 0.0, printable(entry.text)) for key, entry in old)
    extracted = (store.path / _INDEX).stat().st_mtime_ns if old else 0
    return {one.key: stamps[key] == stored[key] and one.modified <= extracted for key, one in old}


def check_sources_comparable(
    store: object, header: Mapping[str, Any], request: Mapping[str, Any]
) -> None:
    """Refuses to extract over a store of format 1 that has the same settings.

    Its fingerprint of the sources never matches, so it would be replaced even if it is up to date.
    Today's readers find more in the same sources, so its runs might then refuse to resume.
    """
    has_same_settings = header.get("request", {}) | {"sources": request["sources"]} == request
    if header["format"] == 1 and not header["codes"] and has_same_settings:
        raise UserError(
            f"{store} is from release 0.1.0, so hvdac cannot tell whether its sources have "
            "changed, and leaves it as it is. Use it without extracting it again, add new or "
            "changed files with --append, or choose another --out. To replace it, remove it first."
        )


def _stamps(recordings: Iterable[tuple[int, float, str]]) -> dict[int, int]:
    """Returns a stamp for each file's key, from the (key, offset, text) of its recordings."""
    segments = defaultdict(set)
    for key, offset, text in recordings:
        segments[key].add((offset, text))
    return {
        key: xxhash.xxh3_64_intdigest(json.dumps(sorted(found)).encode())
        for key, found in segments.items()
    }

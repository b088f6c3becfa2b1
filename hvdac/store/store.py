"""`Store`, the public reader of a feature store. docs/formats.md describes the files."""

import functools
import json
import math
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import h5py
import numpy as np

from hvdac.store import tracks, upgrade
from hvdac.store.folder import BLOCK, count_of, header_if_whole, read_header, shard_name, versions
from hvdac.store.reader import Reader
from hvdac.store.tracks import Place
from hvdac.util.errors import UserError

PLACES_PER_CHUNK = 256
_CACHED_CHUNKS = 1024  # of places, at 8 kB each
_CHECKED_ON_OPENING = 1 << 28  # bytes of index; a larger one is checked when a column is read

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Recording(NamedTuple):
    """What a store knows of one recording."""

    id: str
    path: str  # of the file that it came from
    text: str  # the transcript, or ""
    group: str
    length: int  # in samples
    loudness: float  # in LUFS
    offset: float  # in seconds from the start of its file


def _outliving_the_index(
    read: Callable[Concatenate["Store", _P], _T],
) -> Callable[Concatenate["Store", _P], _T]:
    """Makes a method carry on with the latest index if appends have removed the store's own.

    On a local disk a removed file stays readable, but not on NFS.
    """

    @functools.wraps(read)
    def retrying(store: "Store", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return read(store, *args, **kwargs)
        except (OSError, UserError):
            latest = header_if_whole(store._folder)
            if not latest or store.header["index"] in latest["files"]:
                raise
            store._open(latest, store.header["digest"])
        return read(store, *args, **kwargs)

    return retrying


class Store:
    """A finished store, opened for reading. Its recordings are numbered from 0 to `len(store) - 1`.

    Threads may share a store. It can be pickled and it is safe after a fork, so it works in the
    workers of a torch DataLoader. Its contents stay the same if someone appends to the folder.

    >>> store = Store("features/speech")
    >>> store.recording(0).text, store.audio(0, 0, store.sample_rate)

    Args:
        path: The store's folder.
        digest: Opens the contents that had this `header["digest"]`, before later appends.

    Attributes:
        path: The store's folder.
        header: The contents of its `store.json`.
        sample_rate: The rate of all its recordings, in Hz.
        groups: Each group's weight, by name.
    """

    def __init__(self, path: str | os.PathLike[str], *, digest: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"A store is given as a {type(path).__name__}. Give its folder's path.")
        self.path = Path(path)
        self._folder = self.path.absolute()  # the working directory may change
        self._places: dict[int, np.ndarray] = {}
        self._tracks: dict[str, tracks.Track] = {}
        self._open(read_header(self.path), digest)

    def _open(self, latest: dict[str, Any], digest: str | None) -> None:
        found = [one for one in versions(latest) if digest in (None, one["digest"])]
        if not found:
            raise UserError(
                f"The store {self.path} has been replaced: it no longer holds the contents with "
                f"the digest {digest}. Restore them, or open the store again."
            )
        self.header: dict[str, Any] = found[0]
        self.sample_rate: int = self.header["sample_rate"]
        self.groups: dict[str, float] = self.header["groups"]
        index = self.header["index"]
        self._reader = Reader(self._folder, self.header["files"], index)
        if self.header["files"][index]["bytes"] < _CHECKED_ON_OPENING:
            self._reader.verify(index)
        with self._reader.explaining(index):
            self._index = h5py.File(self._folder / index, "r", locking=False)
            count = len(self._index["length"])
        self._count = min(count, count_of(self.header)) if self.header["spans"] else count
        upgrade.add_spans(self)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Store {self.path}: {len(self):,} recordings at {self.sample_rate} Hz>"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Store, digest=self.header["digest"]), (self._folder,)

    def __len__(self) -> int:
        return self._count

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the store's files. Leaving a `with` block does so too."""
        for reader in (self._reader, *(track.reader for track in self._tracks.values())):
            reader.close()
        self._index.close()

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Every recording's length in samples, as int64 [recordings]."""
        return self.column("length")

    @functools.cached_property
    def group_numbers(self) -> np.ndarray:
        """The place in `groups` of every recording's group, as int32 [recordings]."""
        return self.column("group")

    @_outliving_the_index
    def column(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Returns a column of the index, or of the corpus's own, as an array [recordings].

        `header["columns"]` lists the corpus's own, such as "speaker". Where a recording has no
        value in one, it gets NaN among numbers and "" among text.
        """
        if "/" not in name:  # the index may have the rows of later appends too
            rows = slice(*rows.indices(self._count))
        if isinstance(data := self._datasets().get(name), h5py.Dataset):
            return np.asarray(data.asstr()[rows] if data.dtype == object else data[rows])
        if (added := upgrade.added_column(self, name, rows)) is not None:
            return added
        if name in self.header["columns"]:
            return _as_array([json.loads(row).get(name) for row in self.column("metadata", rows)])
        names = ", ".join([*self._index, *self.header["columns"]])
        raise UserError(f"{self.path} has no column {name}. It has {names}.")

    @_outliving_the_index
    def recording(self, number: int) -> Recording:
        """Returns a recording's id, path, transcript, group, length, loudness and offset."""
        number, index = self._checked(number), self._datasets()
        key, path, text = (index[name][number].decode() for name in ("id", "path", "text"))
        group = list(self.groups)[index["group"][number]]
        loudness, offset = (float(index[name][number]) for name in ("loudness", "offset"))
        return Recording(key, path, text, group, int(index["length"][number]), loudness, offset)

    def metadata(self, number: int) -> dict[str, Any]:
        """Returns the corpus's other columns for one recording, as in {"speaker": "p225"}."""
        number = self._checked(number)
        return dict(json.loads(self.column("metadata", slice(number, number + 1))[0]))

    def shape(self, number: int) -> tuple[int, int]:
        """Returns a recording's numbers of channels and of samples, without reading a column."""
        _, _, length, channels = self._place(number)
        return channels, length

    def audio(
        self, number: int, start: int = 0, stop: int | None = None, *, mono: bool = True
    ) -> np.ndarray:
        """Returns a recording's samples `[start:stop]`, as float32 [samples].

        If the store keeps channels, this is their mean. With `mono=False` the result is
        [channels, samples], for any store.
        """
        shard, rows, channels, window = self._blocks(number, start, stop)
        integers = self._reader.read(shard, "samples", rows.start * BLOCK, rows.stop * BLOCK)
        scale = self._reader.read(shard, "scale", rows.start, rows.stop)
        samples = unpacked(integers, scale, channels)[:, window]
        if not mono:
            return np.ascontiguousarray(samples)
        return np.asarray(samples[0] if channels == 1 else samples.mean(axis=0))

    def power(
        self, number: int, start: int = 0, stop: int | None = None, *, mono: bool = True
    ) -> np.ndarray:
        """Returns the K-weighted mean square of each block of 256 samples in `[start:stop]`.

        It is float32 [blocks], averaged over channels, or [channels, blocks] with `mono=False`.
        """
        shard, rows, channels, _ = self._blocks(number, start, stop)
        power = self._reader.read(shard, "power", rows.start, rows.stop).reshape(-1, channels).T
        if not mono:
            return power
        return np.asarray(power[0] if channels == 1 else power.mean(axis=0))

    def track(self, name: str, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a recording's frames `[start:stop]` of a track, as [frames, ...].

        Whole numbers come as int64, and floats with 32 bits or more.
        """
        track = open_track(self, name)
        return track.read(track.place(self._checked(number)), start, stop)

    def tracks(self) -> dict[str, dict[str, Any]]:
        """Returns what made each finished track, by name, with the `recordings` that it has."""
        own = tracks.in_shards(self.header)
        found = {name: made | {"recordings": len(self)} for name, made in own.items()}
        for name, folder in tracks.track_folders(self._folder).items():
            if name not in own and (header := tracks.read_track_header(folder)):
                more = {key: header[key] for key in ("id", "source", "model") if key in header}
                found[name] = header["made"] | more | {"recordings": covered_by(self, header)}
        return found

    def mel(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a recording's log-mel frames `[start:stop]`, as float32 [frames, bands]."""
        if not self.header["mel"]:
            raise UserError(f"{self.path} has no mel frames. Extract it again with --mel N.")
        return self.track("mel", number, start, stop)

    def codes(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a recording's frames of codes `[start:stop]`, as int64 [frames, codebooks].

        A VAE's codes are its latents, as float32 [frames, dimensions]. A codebook that has a stride
        in `header["codes"]["strides"]` repeats each of its codes over so many frames.
        """
        if not (self.header["codes"] or "codes" in self._tracks or "codes" in self.tracks()):
            raise UserError(f"{self.path} has no codes. Make them with `hvdac features tokenize`.")
        return self.track("codes", number, start, stop)

    def require_audio(self) -> None:
        """Raises `UserError` if this is a token store, which holds no audio."""
        if self.header["codes"]:
            raise UserError(f"{self.path} holds codes, not audio. Give the store it was made from.")

    def _datasets(self) -> h5py.File:
        """Returns the index for h5py to read. HDF5 does not check text, so verify the file."""
        self._reader.verify(self.header["index"])
        return self._index

    def _checked(self, number: int) -> int:
        if not -self._count <= operator.index(number) < self._count:
            raise IndexError(f"{self.path} has {self._count} recordings, and no number {number}.")
        return int(number) % self._count

    def _place(self, number: int) -> list[int]:
        """Returns a recording's shard, start, length and number of channels."""
        chunk, row = divmod(self._checked(number), PLACES_PER_CHUNK)
        places = self._places.get(chunk)
        if places is None:
            if len(self._places) >= _CACHED_CHUNKS:
                self._places.clear()
            first = chunk * PLACES_PER_CHUNK
            places = self._places[chunk] = self._read_places(first, first + PLACES_PER_CHUNK)
        return list(places[row].tolist())

    @_outliving_the_index
    def _read_places(self, start: int, stop: int) -> np.ndarray:
        """Returns the places of recordings `[start:stop]`, as int64 [recordings, 4]."""
        if self._added_places is not None:
            return self._added_places[start:stop]
        return self._reader.read(self.header["index"], "places", start, min(stop, self._count))

    @functools.cached_property
    def _added_places(self) -> np.ndarray | None:
        return upgrade.added_places(self)

    def _blocks(self, number: int, start: int, stop: int | None) -> tuple[str, range, int, slice]:
        """Returns the shard, the blocks that hold a window, their channels, and the window in them.

        A recording's channels take turns, a block each.
        """
        self.require_audio()
        shard, origin, length, channels = self._place(number)
        start, stop, _ = slice(start, stop).indices(length)
        stop = max(start, stop)
        first, last = (origin // BLOCK + channels * n for n in (start // BLOCK, -(-stop // BLOCK)))
        window = slice(start % BLOCK, start % BLOCK + stop - start)
        return shard_name(shard), range(first, last), channels, window

    @_outliving_the_index
    def _place_in_shard(self, name: str, number: int) -> Place:
        index = self._datasets()
        first, count = (int(index[f"{name}_{part}"][number]) for part in ("start", "length"))
        return Place(shard_name(self._place(number)[0]), first, count)


def open_track(store: Store, name: str) -> tracks.Track:
    """Returns a store's track, which stays as it is when first opened."""
    if track := store._tracks.get(name):
        return track
    folder = tracks.track_folders(store._folder).get(name)
    if made := tracks.in_shards(store.header).get(name):
        place = functools.partial(store._place_in_shard, name)
        track = tracks.Track(made, store._reader, name, place)
    elif folder and (header := tracks.read_track_header(folder)):
        track = tracks.added_track(folder, header, covered_by(store, header))
    elif folder:
        raise UserError(
            f"The track {name} of {store.path} is unfinished. Run the command that was writing it "
            "again."
        )
    else:
        raise UserError(
            f"{store.path} has no track {name}. Its tracks are: "
            f"{', '.join(store.tracks()) or 'none'}. Add it with `hvdac features tokenize` or "
            f"`hvdac features embed`, and --track {name}, or with hvdac.add_track."
        )
    return store._tracks.setdefault(name, track)


def check_complete(store: Store, name: str) -> None:
    """Refuses a track that is missing, or that lacks some of the store's recordings."""
    open_track(store, name).place(len(store) - 1)


def digests_of(store: Store) -> list[str]:
    """Returns the digest of the store's contents, and then those before each of its appends."""
    own, earlier = store.header["digest"], [one["digest"] for one in store.header["earlier"]]
    return [own, *reversed(earlier[: earlier.index(own)] if own in earlier else earlier)]


def covered_by(store: Store, track_header: dict[str, Any]) -> int:
    """Returns how many of the store's first recordings an added track has frames for."""
    if store.header["digest"] in track_header["digests"]:
        return len(store)
    return int(track_header["recordings"]) * (track_header["digests"][0] in digests_of(store))


def unpacked(integers: np.ndarray, scale: np.ndarray, channels: int) -> np.ndarray:
    """Turns whole blocks of a shard's `samples` and their scales into [channels, samples]."""
    blocks = (integers.reshape(-1, BLOCK) * scale[:, None]).reshape(-1, channels, BLOCK)
    return np.asarray(blocks.transpose(1, 0, 2).reshape(channels, -1))


def read_lengths(store: Store, start: int, stop: int) -> np.ndarray:
    """Returns `store.lengths[start:stop]` without reading the rest of the index."""
    return store._read_places(start, stop)[:, 2]


def _as_array(values: list[Any]) -> np.ndarray:
    """Returns JSON values as an array of numbers if they are numbers, and else of objects."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, int | float) for value in present):
        return np.array([math.nan if value is None else value for value in values])
    return np.fromiter(("" if value is None else value for value in values), object, len(values))

"""Reads a store's tracks: arrays of frames that line up with each recording's samples.

A track that was added to a store has a folder of its own, so adding one changes no other file.
Mel frames and a token store's codes lie in the store's shards. docs/formats.md describes both.
"""

import json
import re
import shlex
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdac.store.reader import Reader
from hvdac.util.errors import UserError

TRACKS, TRACK_HEADER, TRACK_FORMAT = "tracks", "track.json", 1
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")  # in lower case, since some disks ignore case
PART = re.compile(r"part-\d{5,}\.h5")
_REQUIRED = {"id", "made", "digests", "recordings", "files"}


class DamagedTrack(UserError):
    """A track's files are not as they were written."""


class Place(NamedTuple):
    """Where a recording's frames lie, and what was done to its audio before they were computed."""

    file: str
    first: int
    frames: int
    gain: float = 1.0
    channel: int | None = None  # the one that was taken, if it was not their mean or all of them


class Track:
    """One track of an open store. `made` says what made it, as its header does."""

    def __init__(
        self, made: dict[str, Any], reader: Reader, dataset: str, place: Callable[[int], Place]
    ) -> None:
        self.made, self.reader, self._dataset, self.place = made, reader, dataset, place
        self.hop = Fraction(*made["hop"])  # in the store's samples

    def read(self, place: Place, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns a recording's frames `[start:stop]`, as int64, or floats of 32 bits or more."""
        start, stop, _ = slice(start, stop).indices(place.frames)
        rows = self.reader.read(place.file, self._dataset, place.first + start, place.first + stop)
        wide = np.promote_types(rows.dtype, np.float32) if rows.dtype.kind == "f" else np.int64
        return rows.astype(wide, copy=False)


def in_shards(header: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Describes the tracks that lie in a store's own shards, as `Track.made` does."""
    found, usual = {}, {"sample_rate": header["sample_rate"], "loudness": None, "invariant": False}
    usual["group"] = 1
    if mel := header["mel"]:
        found["mel"] = usual | {"kind": "mel", "hop": [mel["hop"], 1], "dtype": "float16"}
        found["mel"]["shape"] = [mel["bands"]]
    if codes := header["codes"]:
        found["codes"] = usual | codes | {"kind": "codes", "hop": [codes["hop"], 1]}
        found["codes"]["dtype"] = "uint16" if codes["codebooks"] else "float32"
        found["codes"]["shape"] = [codes["codebooks"] or codes["dimensions"]]
    return found


def added_track(folder: Path, header: dict[str, Any], covered: int) -> Track:
    """Opens a track's folder, whose frames are those of the store's first `covered` recordings."""
    reader, parts = _PartReader(folder, header["files"]), list(header["files"])
    firsts = np.array([file["first"] for file in header["files"].values()])

    def place(number: int) -> Place:
        if number >= covered:
            raise incomplete(folder, header, covered)
        part = int(firsts.searchsorted(number, "right")) - 1
        row = number - int(firsts[part])
        first, count, gain, channel = reader.read(parts[part], "places", row, row + 1)[0].tolist()
        return Place(
            parts[part], int(first), int(count), gain, None if channel < 0 else int(channel)
        )

    return Track(header["made"], reader, "frames", place)


def track_folders(store: Path) -> dict[str, Path]:
    """Returns the folders of the tracks that have been added or begun, by name."""
    folders = sorted((store / TRACKS).glob("*/"))
    return {folder.name: folder for folder in folders if NAME.fullmatch(folder.name)}


def read_track_header(folder: Path) -> dict[str, Any] | None:
    """Returns a track's header, or None if the track has never been finished."""
    try:
        return parse_track_header((folder / TRACK_HEADER).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_track_header(data: bytes, folder: object) -> dict[str, Any]:
    try:
        header = dict(json.loads(data))
        if int(header["format"]) > TRACK_FORMAT:
            raise UserError(f"The track {folder} is from a later hvdac. Upgrade hvdac.")
        if _REQUIRED - header.keys() or not all(map(PART.fullmatch, header["files"])):
            raise ValueError
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise damaged_track(folder, f"{TRACK_HEADER} cannot be read") from error
    return header


def incomplete(folder: Path, header: dict[str, Any], covered: int) -> UserError:
    """Explains a track that has frames for only so many of a store's recordings."""
    store, made = folder.parents[1], header["made"]
    problem = "was made from audio that the store no longer holds"
    if covered:
        problem = f"has only its first {covered:,} recordings, since more were appended"
    cure = "Call hvdac.add_track for it again" + ("" if covered else ", with overwrite=True")
    if made["kind"] != "array":
        verb = "tokenize" if made["kind"] == "codes" else "embed"
        words = [verb, header["source"], str(store), "--track", folder.name, *header["flags"]]
        cure = f"Run: hvdac features {shlex.join(words)}"
    return UserError(f"The track {folder.name} of {store} {problem}. {cure}")


def damaged_track(folder: object, problem: str) -> UserError:
    return DamagedTrack(
        f"The track {folder} is damaged: {problem}. Restore it from a good copy with `hvdac "
        "features stage`, or make it again with --overwrite."
    )


class _PartReader(Reader):
    header_name = TRACK_HEADER

    def _listed_now(self) -> dict[str, Any]:
        return dict((read_track_header(self._folder) or {}).get("files", {}))

    def _damaged(self, problem: str) -> UserError:
        return damaged_track(self._folder, problem)

    def _replaced(self) -> UserError:
        return UserError(
            f"The track {self._folder} was replaced or removed while it was being read. Open its "
            "store again, and give a new track another name."
        )

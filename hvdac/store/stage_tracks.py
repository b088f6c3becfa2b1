"""Copies a store's added tracks, between folders or to and from object storage."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdac.store import tracks
from hvdac.store.folder import file_problem
from hvdac.store.tracks import TRACK_HEADER, TRACKS
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, checksum, remove_partials, write_json, writing
from hvdac.util.locks import locked
from hvdac.util.remote import Remote

Header = dict[str, Any]


def track_headers(store: Path | Remote) -> dict[str, Header]:
    """Returns the headers of a store's finished tracks, by name."""
    if isinstance(store, Path):
        names = list(tracks.track_folders(store))
    else:
        names = sorted(filter(tracks.NAME.fullmatch, store.sizes(TRACKS)))
    return {name: header for name in names if (header := _header(store, name))}


def copy_track(
    store: Path | Remote, name: str, header: Header, destination: Path | Remote
) -> Iterator[bool]:
    """Copies the parts that `destination` lacks, and yields for each whether it did."""
    if isinstance(destination, Path):
        return _to_folder(store, name, header, destination)
    assert isinstance(store, Path)
    return _upload(store, name, header, destination)


def _to_folder(
    store: Path | Remote, name: str, header: Header, destination: Path
) -> Iterator[bool]:
    folder = destination / TRACKS / name
    with locked(folder, timeout=float("inf")), writing(folder):
        present = _files_there(destination, name, header)
        if _has_other_parts(present, header):
            (folder / TRACK_HEADER).unlink()
        remove_partials(folder)
        for part, expected in header["files"].items():
            if is_needed := bool(file_problem(folder, part, expected, True)):
                with atomic(folder / part) as temporary:
                    _fetch(store, name, part, temporary)
                    if checksum(temporary) != expected["checksum"]:
                        problem = f"{part} does not match its checksum"
                        raise tracks.damaged_track(_place(store, name), problem)
            yield is_needed
        write_json(folder / TRACK_HEADER, header)
        for part in present.keys() - header["files"].keys():
            (folder / part).unlink(missing_ok=True)


def _fetch(store: Path | Remote, name: str, part: str, target: Path) -> None:
    if isinstance(store, Remote):
        store.download(f"{TRACKS}/{name}/{part}", target)
    elif (path := store / TRACKS / name / part).is_file():
        shutil.copyfile(path, target)
    else:
        raise tracks.damaged_track(path.parent, f"{part} is missing")


def _upload(store: Path, name: str, header: Header, destination: Remote) -> Iterator[bool]:
    """An object of the right size is trusted if the header there lists it as ours does."""
    below = f"{TRACKS}/{name}"
    present, sizes = _files_there(destination, name, header), destination.sizes(below)
    if _has_other_parts(present, header):
        destination.remove(f"{below}/{TRACK_HEADER}")
    for part, expected in header["files"].items():
        if is_needed := present.get(part) != expected or sizes.get(part) != expected["bytes"]:
            if problem := file_problem(store / below, part, expected, True):
                raise tracks.damaged_track(store / below, problem)
            destination.upload(store / below / part, f"{below}/{part}")
        yield is_needed
    destination.write(f"{below}/{TRACK_HEADER}", json.dumps(header, indent=1).encode())
    for part in (present.keys() & sizes.keys()) - header["files"].keys():
        destination.remove(f"{below}/{part}")


def _files_there(destination: Path | Remote, name: str, wanted: Header) -> dict[str, Any]:
    """Returns the parts of an earlier copy. Refuses another track of the same name."""
    try:
        present = _header(destination, name) or {"id": wanted["id"], "files": {}}
    except tracks.DamagedTrack:
        return {}
    if present["id"] != wanted["id"]:
        raise UserError(
            f"{_place(destination, name)} is another track than the one to be copied. Remove it "
            "first, as `hvdac features remove-track` does in a folder."
        )
    return dict(present["files"])


def _has_other_parts(present: dict[str, Any], wanted: Header) -> bool:
    """Tells whether copying would spoil the present track, as after it was made again."""
    return any(wanted["files"].get(part, facts) != facts for part, facts in present.items())


def _header(store: Path | Remote, name: str) -> Header | None:
    if isinstance(store, Path):
        return tracks.read_track_header(store / TRACKS / name)
    data = store.read(f"{TRACKS}/{name}/{TRACK_HEADER}")
    return None if data is None else tracks.parse_track_header(data, _place(store, name))


def _place(store: Path | Remote, name: str) -> str:
    return f"{store if isinstance(store, Path) else store.url}/{TRACKS}/{name}"

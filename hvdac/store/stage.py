"""Copies a store, between folders or to and from object storage, and checks one."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hvdac.store.folder import (
    HEADER,
    INDEX,
    REQUEST,
    UNFINISHED,
    check_destination,
    damaged,
    data_files,
    file_problem,
    header_if_whole,
    parse_header,
    read_header,
    versions,
)
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, checksum, remove_partials, writing
from hvdac.util.locks import locked
from hvdac.util.remote import Remote

_UPLOADING = f"{UNFINISHED}/{HEADER}"  # the header of the store that is being uploaded
_CHECKED_AT_START = 1 << 30  # bytes for each rank; beyond that, each read checks its own chunks


def header_bytes(store: Path | Remote) -> bytes:
    """Returns the store's `store.json`. It is read once, since an append may replace it."""
    if isinstance(store, Path):
        read_header(store)  # explains why there is none
        return (store / HEADER).read_bytes()
    if data := store.read(HEADER):
        return data
    raise UserError(
        f"{store.url} holds no finished store. Check the URL, or copy one there with `hvdac "
        "features stage`."
    )


def copy_to_folder(store: Path | Remote, data: bytes, destination: Path) -> Iterator[bool]:
    """Copies what `destination` lacks or has damaged, and yields for each file whether it did.

    `data` is the store's `header_bytes`.
    """
    name_of_store = store if isinstance(store, Path) else store.url
    header, (problem_of, fetch) = parse_header(data, name_of_store), _access(store)
    check_destination(destination)
    # Nodes may share the destination. Each then waits its turn, and finds the work done.
    with locked(destination, timeout=float("inf")), writing(destination):
        present = _check_destination(destination, header)
        remove_partials(destination)
        waiting = []  # files that would spoil the present store, until all of them are here
        for name, expected in header["files"].items():
            is_needed = bool(file_problem(destination, name, expected, True))
            if is_needed:
                if problem := problem_of(name, expected):
                    raise damaged(name_of_store, problem)
                (destination / UNFINISHED).mkdir(exist_ok=True)
                target = destination / name
                if present.get(name, expected) != expected:
                    waiting.append(target := destination / UNFINISHED / name)
                with atomic(target) as temporary:
                    fetch(name, temporary)
                    if checksum(temporary) != expected["checksum"]:
                        raise damaged(name_of_store, f"{name} does not match its checksum")
            yield is_needed
        for path in waiting:
            (destination / HEADER).unlink(missing_ok=True)
            path.replace(destination / path.name)
        with atomic(destination / HEADER) as temporary:
            temporary.write_bytes(data)
        for name in data_files(destination).intersection(present).difference(header["files"]):
            (destination / name).unlink()
        shutil.rmtree(destination / UNFINISHED, ignore_errors=True)


def _check_destination(folder: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """Refuses a folder that holds another store, and returns the files of an earlier copy."""
    if present := header_if_whole(folder):
        _check_same_store(present, wanted, folder)
        return dict(present["files"])
    if (folder / REQUEST).exists():
        raise UserError(f"{folder} holds an unfinished store. Choose a new destination.")
    # A damaged header is one more file to restore, if the index shows that the store is the same.
    has_lost_header = (folder / INDEX).exists() and not (folder / UNFINISHED).exists()
    if has_lost_header and file_problem(folder, INDEX, wanted["files"][INDEX], True):
        raise UserError(f"{folder} holds another, damaged store. Choose a new destination.")
    return {}


def _access(
    store: Path | Remote,
) -> tuple[Callable[[str, dict[str, Any]], str | None], Callable[[str, Path], object]]:
    """Returns a quick check of one of the store's files, and a function that fetches one."""
    if isinstance(store, Path):
        return (
            lambda name, expected: file_problem(store, name, expected, False),
            lambda name, path: shutil.copyfile(store / name, path),
        )
    sizes = store.sizes()
    return lambda name, _: None if name in sizes else f"{name} is missing", store.download


def upload(store: Path, data: bytes, destination: Remote) -> Iterator[bool]:
    """Uploads what `destination` lacks, and yields for each file whether it did.

    An object of the right size is trusted if a header there lists it with the right checksum.
    """
    header, sizes = parse_header(data, store), destination.sizes()
    there = map(destination.read, (HEADER, _UPLOADING))
    present = [parse_header(one, destination.url) for one in there if one]
    if not present and any(not name.startswith(".") for name in sizes):
        raise UserError(f"{destination.url} holds something other than a store. Choose a new URL.")
    for other in present:
        _check_same_store(other, header, destination.url)
    listed = [(name, facts) for other in present for name, facts in other["files"].items()]
    # The same audio may have been cut into other shards, under the same names.
    stale = {name for name, facts in listed if header["files"].get(name, facts) != facts}
    if stale:
        destination.write(_UPLOADING, json.dumps(present[0]).encode())
        for name in (HEADER, *stale):
            if sizes.pop(name, None) is not None:
                destination.remove(name)
    trusted = {name for name, _ in listed}
    destination.write(_UPLOADING, data)
    for name, expected in header["files"].items():
        is_needed = name not in trusted or sizes.get(name) != expected["bytes"]
        if is_needed:
            if problem := file_problem(store, name, expected, True):
                raise damaged(store, problem)
            destination.upload(store / name, name)
        yield is_needed
    destination.write(HEADER, data)
    for name in (_UPLOADING, *trusted.intersection(sizes).difference(header["files"])):
        destination.remove(name)
    destination.remove_folder(UNFINISHED)


def _check_same_store(present: dict[str, Any], wanted: dict[str, Any], where: object) -> None:
    """A copy that was made before an append counts as the same store."""
    has_same_audio = present["digest"] in [version["digest"] for version in versions(wanted)]
    bands = [(header["mel"] or {}).get("bands") for header in (present, wanted)]
    has_more = bands[0] not in (None, bands[1]) or set(present["columns"]) - set(wanted["columns"])
    if has_more or not has_same_audio:
        raise UserError(f"{where} holds another store. Remove it, or choose a new destination.")


def check_quickly(store: Path, rank: int, size: int) -> bool:
    """Checks one rank's share of a store's files, and returns whether it checked their checksums.

    In a large store it checks only their sizes.
    """
    files = list(read_header(store)["files"].items())
    thorough = sum(file["bytes"] for _, file in files) < _CHECKED_AT_START * size
    for name, expected in files[rank::size]:
        if problem := file_problem(store, name, expected, thorough):
            raise damaged(store, problem)
    return bool(thorough)

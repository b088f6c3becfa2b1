"""The workflows that copy, perturb and verify a finished store."""

import itertools
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

from hvdac.extraction.perturbed import Perturber
from hvdac.store.folder import check_destination, damaged, file_problem, parse_header, read_header
from hvdac.store.stage import copy_to_folder, header_bytes, upload
from hvdac.store.stage_tracks import copy_track, track_headers
from hvdac.store.store import Store
from hvdac.store.summary import describe
from hvdac.store.tracks import damaged_track, read_track_header, track_folders
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError
from hvdac.util.locks import locked
from hvdac.util.remote import Remote, is_url
from hvdac.workflows.common import PathLike, workflow
from hvdac.workflows.spreading import open_on_every_rank, write_shards


def stage(store: PathLike, destination: PathLike) -> None:
    """Makes `destination` a copy of `store`. Either may be a URL, such as s3://bucket/corpus.

    Under a launcher, one rank on each node copies to a folder, and rank 0 alone uploads.
    """
    store, destination = _as_place(store), _as_place(destination)
    with workflow() as cluster:
        if is_url(store) and is_url(destination):
            raise UserError("Both places are URLs. Copy the store to a folder first.")
        if Path(store).resolve() == Path(destination).resolve():
            raise UserError(f"{destination} is the store itself. Give another folder.")
        if (cluster.rank if is_url(destination) else cluster.local_rank) > 0:
            return
        source = Remote(str(store)) if is_url(store) else Path(store)
        data = header_bytes(source)
        target = Remote(str(destination)) if is_url(destination) else Path(destination)
        if isinstance(target, Remote):
            steps = upload(Path(store), data, target)
        else:
            steps = copy_to_folder(source, data, target)
        tracks = track_headers(source)
        steps = itertools.chain(
            steps, *(copy_track(source, *one, target) for one in tracks.items())
        )
        headers = [parse_header(data, store), *tracks.values()]
        total, copied = sum(len(header["files"]) for header in headers), 0
        with Progress("files", total) as bar:
            for done, was_copied in enumerate(steps, 1):
                copied += was_copied
                bar.update(done)
        say(f"{destination}: copied {copied} files; {total - copied} were already there.")


def _as_place(place: PathLike) -> PathLike:
    """Returns a file:// URL as the folder that it names, which gets a folder's locks and checks."""
    if isinstance(place, str) and place.startswith("file://"):
        return Path(unquote(place.removeprefix("file://").removeprefix("localhost")))
    return place


def perturb(store: PathLike, out: PathLike, copies: int, overwrite: bool = False) -> None:
    """Writes a store that has each recording at several speeds, on any number of ranks."""
    with workflow() as cluster, Store(store) as source, ExitStack() as lock:
        perturber, builds = Perturber(source, copies), []
        if cluster.rank == 0:
            check_destination(Path(out))
            lock.enter_context(locked(Path(out)))
            builds.append(perturber.plan_store(Path(out)))
        for build in write_shards(cluster, builds, perturber.write_shard, overwrite):
            build.finish()
        with open_on_every_rank(cluster, Path(out)) as written:
            if cluster.rank == 0:
                say(describe(written))


def verify(store: PathLike) -> None:
    """Checks every file of a store and its tracks. The error names each damaged one."""
    headers = {Path(store): read_header(Path(store))}
    for folder in track_folders(Path(store)).values():
        headers[folder] = read_track_header(folder) or {"files": {}}
    files = [(folder, name) for folder, header in headers.items() for name in header["files"]]
    problems = defaultdict(list)
    with Progress("files", len(files)) as bar:
        for done, (folder, name) in enumerate(files, 1):
            if problem := file_problem(folder, name, headers[folder]["files"][name], True):
                problems[folder].append(problem)
            bar.update(done)
    errors = [
        (damaged if folder == Path(store) else damaged_track)(folder, "; ".join(own))
        for folder, own in problems.items()
    ]
    if errors:
        raise UserError("\n".join(map(str, errors)))
    say(f"{store} is intact: {len(files)} files checked.")

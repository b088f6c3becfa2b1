"""Spreads the writing of a store's shards over local processes or MPI ranks."""

import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.extraction.build import StoreBuild
from hvdac.extraction.jobs import ShardJob
from hvdac.extraction.tracks import TrackBuild
from hvdac.store.folder import UNFINISHED
from hvdac.store.store import Store
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError
from hvdac.util.files import remove_partials, writing
from hvdac.workflows.workers import in_workers

Work = Callable[[Any], None]  # does one job
Build = TypeVar("Build", StoreBuild, TrackBuild)


def write_shards(
    cluster: Cluster, builds: Sequence[Build], work: Work, overwrite: bool, workers: int = 0
) -> list[Build]:
    """Writes the missing shards of `builds`, and returns the builds that still need `finish`.

    Rank 0 gives the builds, and the other ranks give none. Without a launcher, the jobs run in
    `workers` processes, or in this process if there is only one job or at most one worker.
    """
    # Every store is checked before any is touched.
    unfinished = [build for build in builds if not build.is_finished(overwrite)]
    jobs = [job for build in unfinished for job in build.begin(retry_skipped=overwrite)]
    for build in builds:
        if build not in unfinished:
            say(f"{build.store} is up to date.")
    if done := sum(len(build.jobs) for build in unfinished) - len(jobs):
        say(f"Carrying on: {done} shards are already written.")
    if cluster.size > 1:
        _on_ranks(cluster, jobs, work)
    elif len(jobs) > 1 and workers > 1:
        _on_workers(jobs, work, workers)
    else:
        with Progress("shards", len(jobs)) as bar:
            for done, job in enumerate(jobs, 1):
                work(job)
                bar.update(done)
    return unfinished


def open_on_every_rank(cluster: Cluster, folder: Path, written: Path | None = None) -> Store:
    """Waits until rank 0 has finished the store, or a `written` folder in it, and opens it."""
    cluster.broadcast(None)
    if cluster.rank > 0:
        with suppress(OSError):  # a finished store may be read-only
            _refresh(written or folder)
    return Store(folder)


def _on_workers(jobs: Sequence[ShardJob], work: Work, workers: int) -> None:
    try:
        with closing(in_workers(work, jobs, workers)) as ends, Progress("shards", len(jobs)) as bar:
            for done, _ in enumerate(ends, 1):
                bar.update(done)
    finally:  # one worker's error ends the others in the middle of their files
        for folder in {one for job in jobs for one in (job.store, job.receipt.parent)}:
            remove_partials(folder)


def _on_ranks(cluster: Cluster, jobs: Sequence[ShardJob], work: Work) -> None:
    """Deals out the jobs, which only rank 0 has, and waits until every rank has done its own."""
    token = on_rank_zero(cluster, lambda: _leave_token(jobs))
    if token is None:
        return
    if not token.exists():
        raise UserError(
            f"This node does not see rank 0's {token.parents[1]}. Write to a folder that all "
            "nodes share, and copy the store afterwards with `hvdac features stage`."
        )
    own: Sequence[ShardJob] = ()
    for rank in range(cluster.size):  # one share at a time, so that no rank holds every job
        part = cluster.broadcast(jobs[rank :: cluster.size])
        own = part if rank == cluster.rank else own
    with _counting_receipts(jobs):
        for job in own:
            work(job)
        cluster.allgather(None)


def _leave_token(jobs: Sequence[ShardJob]) -> Path | None:
    """Creates a file by which the other ranks can tell that they see the same folder."""
    if not jobs:
        return None
    token = jobs[0].store / UNFINISHED / secrets.token_hex()
    with writing(token):
        token.touch()
    return token


@contextmanager
def _counting_receipts(jobs: Sequence[ShardJob]) -> Iterator[None]:
    """Shows all ranks' progress on rank 0, the only rank that has `jobs`."""
    over, folders = threading.Event(), {job.receipt.parent for job in jobs}

    def count() -> None:
        with Progress("shards", len(jobs)) as bar:
            while jobs and not over.wait(2):
                # List the folders: NFS would cache that a receipt asked for by name is missing.
                written = {path for folder in folders for path in folder.iterdir()}
                bar.update(sum(job.receipt in written for job in jobs))

    counter = threading.Thread(target=count, daemon=True)
    counter.start()
    try:
        yield
    finally:
        over.set()
        counter.join()
    for folder in {job.store for job in jobs} | folders:
        with writing(folder):
            _refresh(folder)


def _refresh(folder: Path) -> None:
    """Changes a folder, which makes NFS drop what it has cached of other nodes' writes."""
    tempfile.TemporaryFile(dir=folder).close()

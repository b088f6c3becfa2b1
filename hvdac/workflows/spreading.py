"""Spreads the writing of a store's shards over local processes or MPI ranks."""

import multiprocessing
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.data.build import Job, StoreBuild
from hvdac.data.store import UNFINISHED
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError
from hvdac.util.files import writing

Work = Callable[[Any], None]  # does one job


def write_shards(
    cluster: Cluster, builds: Sequence[StoreBuild], work: Work, overwrite: bool, workers: int = 0
) -> list[StoreBuild]:
    """Returns those of rank 0's `builds` that it now has to finish; other ranks give none.

    Without a launcher, the work is done by `workers` forked processes, or else by this one.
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
    elif jobs and workers:
        _on_cores(jobs, work, workers)
    else:
        with Progress("shards", len(jobs)) as bar:
            for done, job in enumerate(jobs, 1):
                work(job)
                bar.update(done)
    return unfinished


def _on_cores(jobs: Sequence[Job], work: Work, workers: int) -> None:
    context = multiprocessing.get_context("fork")  # quick, and safe with no MPI and no threads
    pool = ProcessPoolExecutor(min(workers, len(jobs)), context, _die_with_parent)
    try:
        futures = [pool.submit(work, job) for job in jobs]
        with Progress("shards", len(jobs)) as bar:
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                bar.update(done)
    except BrokenProcessPool as error:
        raise UserError(
            "A worker was killed, perhaps for lack of memory. Run the command again, with fewer "
            "--workers if it recurs: it carries on from the finished shards."
        ) from error
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _die_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _on_ranks(cluster: Cluster, jobs: Sequence[Job], work: Work) -> None:
    token = on_rank_zero(cluster, lambda: _leave_token(jobs))
    if token is None:
        return
    if not token.exists():
        raise UserError(
            f"This node does not see rank 0's {token.parents[1]}. Write to a folder that all "
            "nodes share, and copy the store afterwards with `hvdac features stage`."
        )
    own: Sequence[Job] = ()
    for rank in range(cluster.size):  # a share at a time, so that no rank holds the whole corpus
        part = cluster.broadcast(jobs[rank :: cluster.size])
        own = part if rank == cluster.rank else own
    with _counting_receipts(jobs):
        for job in own:
            work(job)
        cluster.allgather(None)


def _leave_token(jobs: Sequence[Job]) -> Path | None:
    if not jobs:
        return None
    token = jobs[0].store / UNFINISHED / secrets.token_hex()
    with writing(token):
        token.touch()
    return token


@contextmanager
def _counting_receipts(jobs: Sequence[Job]) -> Iterator[None]:
    """Shows all ranks' progress on rank 0, the only rank that has `jobs`."""
    over, folders = threading.Event(), {job.receipt.parent for job in jobs}

    def count() -> None:
        with Progress("shards", len(jobs)) as bar:
            while jobs and not over.wait(2):
                # By listing: NFS would remember that a receipt asked for by name was missing.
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
        with writing(folder), tempfile.TemporaryFile(dir=folder):
            pass  # changing a folder makes NFS look at it afresh

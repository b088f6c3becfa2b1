"""Spreads the writing of a store over local processes or MPI ranks."""

import multiprocessing
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.console import Progress, say
from hvdac.data.build import StoreBuild, check_sources
from hvdac.data.corpus import is_held_out, list_corpus
from hvdac.data.extract import ShardJob, plan_shards, strict_error, write_shard
from hvdac.data.recipe import Recipe
from hvdac.data.store import UNFINISHED, Store, check_destination
from hvdac.data.summary import describe, summarise
from hvdac.errors import UserError
from hvdac.files import locked, writing


def extract_stores(
    cluster: Cluster,
    recipe: Recipe,
    root: Path,
    out: Path,
    strict: bool,
    overwrite: bool,
    workers: int | None,
) -> None:
    """Writes `out`, and `out-valid` if the recipe holds files out. Rank 0 plans and finishes."""
    with ExitStack() as held:
        builds = _plan(recipe, root, out, held) if cluster.rank == 0 else []
        # Every store is checked before any is touched.
        unfinished = [build for build in builds if not build.is_finished(overwrite)]
        jobs = [job for build in unfinished for job in build.begin(retry_skipped=overwrite)]
        if done := sum(len(build.jobs) for build in unfinished) - len(jobs):
            say(f"Carrying on: {done} shards are already written.")
        if cluster.size > 1:
            _on_ranks(cluster, jobs, strict)
        elif jobs:
            # A spare worker uses the time that the others spend waiting for the disk.
            _on_cores(jobs, strict, workers or len(os.sched_getaffinity(0)) + 1)
        check_sources(builds)
        for build in builds:
            if build in unfinished:
                build.finish(strict)
            else:
                say(f"{build.store} is up to date.")
            with Store(build.store) as store:
                if strict and (skipped := summarise(store)["skipped"]):
                    raise strict_error(**skipped[0])
                say(describe(store))


def _plan(recipe: Recipe, root: Path, out: Path, held: ExitStack) -> list[StoreBuild]:
    check_destination(out)
    entries = list_corpus(recipe, root)
    parts = {out: entries}
    if fraction := recipe.valid_fraction:
        valid = [is_held_out(entry, fraction) for entry in entries]
        if all(valid) or not any(valid):
            raise UserError(
                f"A validation fraction of {fraction} holds out {sum(valid)} of the {len(valid)} "
                "recordings. Choose another, or extract a validation store of its own."
            )
        beside = Path(f"{os.path.normpath(out) if out.name else out.resolve()}-valid")
        check_destination(beside)
        parts = {
            folder: [entry for entry, side in zip(entries, valid, strict=True) if side == wanted]
            for folder, wanted in ((beside, True), (out, False))
        }
    for folder in parts:
        held.enter_context(locked(folder))
    return [StoreBuild(to, recipe, plan_shards(to, recipe, part)) for to, part in parts.items()]


def _on_cores(jobs: Sequence[ShardJob], strict: bool, workers: int) -> None:
    context = multiprocessing.get_context("fork")  # quick, and safe with no MPI and no threads
    pool = ProcessPoolExecutor(min(workers, len(jobs)), context, _die_with_parent)
    try:
        futures = [pool.submit(write_shard, job, strict) for job in jobs]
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


def _on_ranks(cluster: Cluster, jobs: Sequence[ShardJob], strict: bool) -> None:
    token = on_rank_zero(cluster, lambda: _leave_token(jobs))
    if token is None:
        return
    if not token.exists():
        raise UserError(
            f"This node does not see rank 0's {token.parents[1]}. Extract to a folder that all "
            "nodes share, and copy the store afterwards with `hvdac features stage`."
        )
    own: Sequence[ShardJob] = ()
    for rank in range(cluster.size):  # a share at a time, so that no rank holds the whole corpus
        part = cluster.broadcast(jobs[rank :: cluster.size])
        own = part if rank == cluster.rank else own
    with _counting_receipts(jobs):
        for job in own:
            write_shard(job, strict)
        cluster.allgather(None)


def _leave_token(jobs: Sequence[ShardJob]) -> Path | None:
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

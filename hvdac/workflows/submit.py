"""Turns a call of `hvdac train` into a Slurm job."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from hvdac.cluster import build, slurm
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import Config
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.store.folder import read_header
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint

_STORE_FLAGS = "--train", "--valid", "--test"


def job_script(
    job: slurm.Job,
    config: Config,
    request: Request,
    arguments: Sequence[str],
    stage: str | None,
    dry_run: bool,
) -> slurm.Script:
    """Returns the batch script that runs `hvdac train` with these `arguments`.

    The request is checked first, so that a mistake shows now and not after a day in the queue.
    """
    with ExitStack() as stores:
        plan_run(config, request, OneProcess(), job.nodes * (job.gpus or job.ranks or 1), stores)
    if job.gpus and config.compute.device != "cpu" and not build.has_nccl():
        problem = "GPU ranks need a Horovod with NCCL. Run `hvdac install-horovod --nccl` first."
        if not dry_run:
            raise UserError(problem)
        say(f"Warning: {problem}")
    copies = {}
    for store in [*request.train, *request.scored()] if stage else ():
        # A copy is named by its content, so that jobs share it and never meet a stale one.
        copies[str(store)] = f"{stage}/hvdac-{fingerprint(read_header(store))[:16]}"
    run, hvdac = Path(os.path.abspath(request.out)), [sys.executable, "-m", "hvdac"]
    return slurm.script(job, run, hvdac, _with_copies(arguments, copies), copies)


def _with_copies(arguments: Sequence[str], copies: dict[str, str]) -> list[str]:
    """Returns the arguments, with each store's path replaced by that of its copy."""
    result = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        flag, _, value = word.partition("=")
        if previous in _STORE_FLAGS:
            word = copies.get(str(Path(word)), word)
        elif flag in _STORE_FLAGS and value:
            word = f"{flag}={copies.get(str(Path(value)), value)}"
        result.append(word)
    return result

"""Writes and submits a batch script that requeues itself until its run is finished."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdac.cluster.supervisor import mpirun_flags
from hvdac.util.errors import INTERRUPTED, MISTAKE, UserError
from hvdac.util.files import atomic, is_locked, write_json

SCRIPT, LOG, JOB, _CRASHES = "job.sbatch", "slurm.log", "job.json", ".crashes"
# Slurm's own default of one core would be shared by the step, the prefetcher and Horovod's thread.
_CORES_FOR_A_GPU, _GIB_FOR_A_GPU = 4, 16
_ENDED = "no longer in the queue"

_BODY = f"""
# Slurm sends USR1 before the time limit, and mpirun passes it on: the ranks save and stop.
signalled= child=
trap 'signalled=1; [ -z "$child" ] || kill -USR1 "$child"' USR1

# Runs a command in the background, since bash runs no trap while one is in the foreground.
supervise() {{
    [ -z "$signalled" ] || return {INTERRUPTED}
    "$@" &
    child=$!
    while kill -0 "$child" 2>/dev/null; do wait "$child"; done
    wait "$child"
    local status=$?
    child=
    return "$status"
}}

newest() {{ ls "$run/checkpoints" 2>/dev/null | grep -o '^step-[0-9]*' | tail -n 1; }}
before=$(newest)
work
status=$?

# Finished, a mistake that only you can mend, or stopped by `hvdac stop`: the job is over.
if [ "$status" = 0 ] || [ "$status" = {MISTAKE} ] || [ -e "$run/stop" ]; then exit "$status"; fi

# Otherwise try again, but count the tries in a row that saved nothing new.
tries=$(cat "$run/{_CRASHES}" 2>/dev/null || echo 0)
if [ "$(newest)" = "$before" ]; then tries=$((tries + 1)); else tries=0; fi
echo "$tries" > "$run/{_CRASHES}" || exit "$status"
if [ "$tries" -gt "$retries" ]; then
    echo "Giving up: $tries tries in a row saved nothing new (status $status)." >&2
    exit "$status"
fi
echo "Requeueing (status $status)." >&2
scontrol requeue "$SLURM_JOB_ID"
"""


@dataclass(frozen=True)
class Job:
    """The resources to ask Slurm for."""

    name: str
    nodes: int = 1
    gpus: int = 0  # on each node
    ranks: int | None = None  # on each node
    cpus: int | None = None  # cores for each rank
    memory: str | None = None
    seconds: float = 86400
    lead: float | None = None
    partition: str | None = None
    account: str | None = None
    retries: int = 3


def script(
    job: Job, run: Path, hvdac: Sequence[str], arguments: Sequence[str], copies: Mapping[str, str]
) -> str:
    """Returns the batch script. `copies` maps each store to stage to its place on a node."""
    if job.gpus and job.ranks not in (None, job.gpus):
        raise UserError("With --gpus there is one rank for each GPU. Leave --ranks out.")
    if job.memory and not re.fullmatch(r"\d+[KMGT]?B?", job.memory, re.I):
        raise UserError(f"--memory is {job.memory!r}. Write it as in 200G.")
    lead = job.lead or min(300, job.seconds / 4)
    if lead >= min(job.seconds, 65535):
        raise UserError("--lead must be shorter than --time, and than 18 hours.")
    ranks = job.gpus or job.ranks or 1
    log = str(run / LOG)
    directives = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": ranks,
        "gres": f"gpu:{job.gpus}" if job.gpus else None,
        "cpus-per-task": job.cpus or (_CORES_FOR_A_GPU if job.gpus else None),
        "mem": job.memory or (f"{_GIB_FOR_A_GPU * job.gpus}G" if job.gpus else None),
        "time": "{}:{:02}:00".format(*divmod(math.ceil(job.seconds / 60), 60)),
        "partition": job.partition,
        "account": job.account,
        # Slurm expands % in this name, unless it holds a backslash, which it then drops.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{math.ceil(lead)}",
    }
    # Slurm gives every node the submitter's environment, so nothing needs passing on.
    mpirun = shlex.join(["mpirun", *mpirun_flags(export=False), "-np", str(job.nodes * ranks)])
    steps = [["features", "stage", *pair] for pair in copies.items()] + [["train", *arguments]]
    work = " &&\n".join(f'    supervise "${{launch[@]}}" {shlex.join(step)}' for step in steps)
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{key}={_quoted(str(value))}" for key, value in directives.items() if value),
        "#SBATCH --requeue",
        "",
        f"cd {shlex.quote(os.getcwd())} || exit {MISTAKE}",
        f"run={shlex.quote(str(run))}",
        f"retries={job.retries}",
        f"launch=({mpirun} {shlex.join(hvdac)})",
        f"work() {{\n{work}\n}}",
    ]
    return "\n".join(lines) + "\n" + _BODY


def _quoted(text: str) -> str:
    """Quotes text for an #SBATCH line, which sbatch splits by rules of its own."""
    if not text.isprintable():
        raise UserError(f"{text!r} has a control character, which Slurm cannot take. Rename it.")
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def submit(text: str, run: Path) -> str:
    """Saves the script in the run's folder, submits it, and returns the job's id."""
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a login node, or use --dry-run.")
    earlier = job_status(run)
    if is_locked(run) or (earlier and earlier["active"]):
        raise UserError(
            f"{run} already has a job. See `hvdac status`, and stop or cancel it first."
        )
    with atomic(run / SCRIPT) as temporary:
        temporary.write_bytes(os.fsencode(text))
    for left in (_CRASHES, "stop"):
        (run / left).unlink(missing_ok=True)
    done = subprocess.run(["sbatch", "--parsable", run / SCRIPT], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"Slurm refused {run / SCRIPT}: {done.stderr.strip()}\nChange the request.")
    number = done.stdout.strip().partition(";")[0]
    write_json(run / JOB, {"id": number})
    return number


def job_status(run: Path) -> dict[str, Any] | None:
    """Returns the id and state of the run's latest Slurm job, if it has had one."""
    if not (run / JOB).exists():
        return None
    number = str(int(json.loads((run / JOB).read_bytes())["id"]))
    state = "unknown: there is no squeue here"
    if shutil.which("squeue"):
        query = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={number}"]
        done = subprocess.run(query, capture_output=True, text=True)
        forgotten = not done.returncode or "Invalid job id" in done.stderr
        state = done.stdout.strip() or (_ENDED if forgotten else "unknown: Slurm does not answer")
    active = state in ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "COMPLETING")
    return {"id": number, "state": state, "active": active}

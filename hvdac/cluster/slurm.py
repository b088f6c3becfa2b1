"""Writes and submits a batch script that requeues itself until its run is finished."""

import functools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.cluster.supervisor import mpirun_flags
from hvdac.util.credentials import masked
from hvdac.util.errors import INTERRUPTED, MISTAKE, UserError
from hvdac.util.files import atomic, write_json
from hvdac.util.locks import is_locked
from hvdac.util.outputs import Outputs, begins_with, check_apart

SCRIPT, LOG, JOB, _CRASHES = "job.sbatch", "slurm.log", "job.json", ".crashes"
# Slurm's own default of one core would be shared by the step, the prefetcher and Horovod's thread.
_CORES_FOR_A_GPU, _GIB_FOR_A_GPU = 4, 16
_ENDED = "no longer in the queue"
# A job in any other state may yet run, such as one in REQUEUE_HOLD.
_FINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", _ENDED),
}
_NO_SQUEUE = "unknown: there is no squeue here"
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", re.MULTILINE)
# sbatch's options that the script depends on, and those that replace one of its own.
_RESERVED = "array no-requeue ntasks ntasks-per-node open-mode output signal wrap".split()
_RESERVED += ["parsable", "quiet", "test-only", "wait"]
_REPLACING = {"mem-per-cpu": "mem", "mem-per-gpu": "mem", "gpus-per-node": "gres"}
_REPLACING |= {"cpus-per-gpu": "cpus-per-task"}
# Variables that sbatch is not given, since no flag overrides them: those that would undo the
# script, or ask for GPUs that get no rank.
_HIDDEN = re.compile(r"SBATCH_(ARRAY_INX|NO_REQUEUE|WAIT|ERROR|INPUT|GPUS\w*)")
# Within an allocation, its own description too, which the new job's srun would take for options.
_OF_ALLOCATION = re.compile(r"SLURMD?_(?!(CONF|CONF_SERVER|JWT|CLUSTERS|MPI_TYPE)$)\w*|SRUN_\w*")
# The directives that the script depends on, which are given whether or not the user typed them.
_NEEDED = "nodes ntasks-per-node output open-mode signal requeue export".split()
_GRACE = 0.8  # of the lead, after which the job is requeued whether or not the ranks have stopped

_BODY = f"""
# Slurm sends USR1 before the time limit. Launchers differ in what they make of a signal, so a file
# passes it on to rank 0. The ranks then save and stop.
deadline=
signalled=$run/.signalled-$SLURM_JOB_ID
export HVDAC_STATUS_FILE=$run/.status
export SLURM_EXPORT_ENV=ALL  # or a site's default may keep this environment from the ranks
unset SRUN_EXPORT_ENV SLURM_CLUSTERS
rm -f "$signalled" "$HVDAC_STATUS_FILE"
trap 'deadline=${{deadline:-$((SECONDS + grace))}}; touch "$signalled"' USR1

# Runs a command in the background, since bash runs no trap while one is in the foreground.
supervise() {{
    [ -z "$deadline" ] || return {INTERRUPTED}
    "$@" &
    local child=$!
    while kill -0 "$child" 2>/dev/null; do
        if [ -n "$deadline" ] && [ "$SECONDS" -ge "$deadline" ]; then
            echo "The ranks have not stopped in time. The next try takes the last checkpoint." >&2
            kill "$child"
            return {INTERRUPTED}
        fi
        sleep 0.5
    done
    wait "$child"
}}

newest() {{ ls "$run/checkpoints" 2>/dev/null | grep -o '^step-[0-9]*' | tail -n 1; }}
before=$(newest)
work
status=$?
status=$(cat "$HVDAC_STATUS_FILE" 2>/dev/null || echo "$status")
rm -f "$signalled" "$HVDAC_STATUS_FILE"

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
    """The resources that the user asks Slurm for."""

    name: str | None = None  # by default, the run's
    nodes: int = 1
    gpus: int = 0  # on each node
    ranks: int | None = None  # on each node
    cpus: int | None = None  # cores for each rank
    memory: str | None = None
    seconds: float | None = None
    lead: float | None = None
    partition: str | None = None
    account: str | None = None
    retries: int = 3
    launcher: str | None = None  # mpirun or srun; by default mpirun, where there is one
    options: Mapping[str, str | None] = field(default_factory=dict)  # any others, for sbatch


class Script(NamedTuple):
    """A batch script, and the flags to submit it with.

    sbatch lets a variable such as SBATCH_ACCOUNT beat a script's directive, and a flag beat both.
    So what the user typed is repeated as flags, and hvdac's own defaults are not.
    """

    text: str
    flags: list[str]


def script(
    job: Job, run: Path, hvdac: Sequence[str], arguments: Sequence[str], copies: Mapping[str, str]
) -> Script:
    """Returns the batch script. `copies` maps each store to stage to its place on a node."""
    if job.gpus and job.ranks not in (None, job.gpus):
        raise UserError("With --gpus there is one rank for each GPU. Leave --ranks out.")
    if job.memory and not re.fullmatch(r"\d+[KMGT]?B?", job.memory, re.I):
        raise UserError(f"--memory is {job.memory!r}. Write it as in 200G.")
    seconds = job.seconds or 86400
    lead = job.lead or min(300, seconds / 4)
    if lead >= min(seconds, 65535):
        raise UserError("--lead must be shorter than --time, and than 18 hours.")
    ranks = job.gpus or job.ranks or 1
    log = str(run / LOG)
    directives = {
        "job-name": job.name or run.name,
        "nodes": job.nodes,
        "ntasks-per-node": ranks,
        "gres": f"gpu:{job.gpus}" if job.gpus else None,
        "cpus-per-task": job.cpus or (_CORES_FOR_A_GPU if job.gpus else None),
        "mem": job.memory or (f"{_GIB_FOR_A_GPU * job.gpus}G" if job.gpus else None),
        "time": "{}:{:02}:00".format(*divmod(math.ceil(seconds / 60), 60)),
        "partition": job.partition,
        "account": job.account,
        # Slurm expands % in this name, unless it holds a backslash, which it then drops.
        "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{math.ceil(lead)}",
        "export": "ALL",
    }
    # These variables set other options than our defaults do, and so would not replace them.
    if not job.memory and {"SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"} & os.environ.keys():
        del directives["mem"]
    if not job.cpus and "SBATCH_CPUS_PER_GPU" in os.environ:
        del directives["cpus-per-task"]
    given = _with_options({name: str(value) for name, value in directives.items() if value}, job)
    given["requeue"] = None
    typed = {"job-name": job.name, "gres": job.gpus, "cpus-per-task": job.cpus, "time": job.seconds}
    typed |= {"mem": job.memory, "partition": job.partition, "account": job.account}
    flagged = {*_NEEDED, *job.options, *filter(typed.get, typed)}
    flags = [f"--{k}" if v is None else f"--{k}={v}" for k, v in given.items() if k in flagged]
    steps = [["features", "stage", *pair] for pair in copies.items()] + [["train", *arguments]]
    work = " &&\n".join(f'    supervise "${{launch[@]}}" {shlex.join(step)}' for step in steps)
    lines = [
        "#!/bin/bash",
        *(
            f"#SBATCH --{k}" if v is None else f"#SBATCH --{k}={_quoted(v)}"
            for k, v in given.items()
        ),
        "",
        f"cd {shlex.quote(os.getcwd())} || exit {MISTAKE}",
        f"run={shlex.quote(str(run))}",
        f"retries={job.retries}",
        f"grace={math.ceil(_GRACE * lead)}",
        f"launch=({shlex.join([*_launcher(job, ranks, given), *hvdac])})",
        f"work() {{\n{work}\n}}",
    ]
    if (text := "\n".join(lines)) != masked(text):
        raise UserError(
            "An argument holds a password, key or token, which the batch script would keep. Export "
            "it as a variable instead: the job inherits your environment."
        )
    return Script(f"{text}\n{_BODY}", flags)


def _with_options(own: dict[str, str | None], job: Job) -> dict[str, str | None]:
    """Adds the user's sbatch options to the script's own directives."""
    merged = dict(own)
    for name, value in job.options.items():
        if name in _RESERVED:
            raise UserError(f"The batch script depends on its own --{name}. Leave that out.")
        asks_for_gpus = name.startswith("gpus-") or (name == "gres" and "gpu" in (value or ""))
        if asks_for_gpus and not job.gpus:
            raise UserError(f"--{name} asks for GPUs. Give --gpus too, so that each gets a rank.")
        if (count := _gpus_per_node(name, value or "")) not in (0, job.gpus):
            raise UserError(
                f"--{name} asks for {count} GPUs, and --gpus for {job.gpus}. Give one count."
            )
        if name == "gres" and job.gpus and not asks_for_gpus:
            value = f"{own['gres']},{value}"
        merged.pop(_REPLACING.get(name, name), None)
        merged[name] = value
    return merged


def _gpus_per_node(option: str, value: str) -> int:
    """Counts the GPUs in an option such as --gres=gpu:a100:4,scratch:9. No count means one."""
    items = [item.split(":") for item in value.split(",")]
    gpus = [x for x in items if option == "gpus-per-node" or (option, x[0]) == ("gres", "gpu")]
    return sum(int(item[-1]) if item[-1].isdecimal() else 1 for item in gpus)


def _launcher(job: Job, ranks: int, directives: Mapping[str, str | None]) -> list[str]:
    """Returns the command that starts the ranks. Slurm itself passes the environment on."""
    if job.launcher == "mpirun" or (not job.launcher and shutil.which("mpirun")):
        return ["mpirun", *mpirun_flags(export=False), "-np", str(job.nodes * ranks)]
    command = ["srun", "--kill-on-bad-exit"]
    if cores := directives.get("cpus-per-task"):  # which some releases of srun do not inherit
        command.append(f"--cpus-per-task={cores}")
    if _needs_pmix():
        command.append("--mpi=pmix")
    return command


def _needs_pmix() -> bool:
    """Tells whether srun has PMIx, where neither the user nor the site has chosen a plugin."""
    if "SLURM_MPI_TYPE" in os.environ or not (shutil.which("scontrol") and shutil.which("srun")):
        return False
    config, plugins = _ask("scontrol", "show", "config"), _ask("srun", "--mpi=list")
    has_no_default = re.search(r"^MpiDefault\s*= (none|\(null\))", config.stdout, re.MULTILINE)
    return bool(has_no_default) and "pmix" in plugins.stdout + plugins.stderr


def _ask(
    *command: str | Path, without: Callable[[str], object] = lambda _: False
) -> "subprocess.CompletedProcess[str]":
    """Runs one of Slurm's commands, `without` some of the environment's variables."""
    env = {name: value for name, value in os.environ.items() if not without(name)}
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")


def _is_hidden_from_sbatch(flags: Sequence[str], name: str) -> bool:
    """Tells whether a variable would contradict the flags, in a way that sbatch does not settle."""
    given = {flag.partition("=")[0] for flag in flags}
    if name == "SBATCH_GRES":
        return "gpu" in os.environ[name]
    if name == "SBATCH_CPUS_PER_GPU":
        return "--cpus-per-task" in given or given.isdisjoint({"--gres", "--gpus-per-node"})
    is_inherited = "SLURM_JOB_ID" in os.environ and _OF_ALLOCATION.fullmatch(name)
    return bool(_HIDDEN.fullmatch(name) or is_inherited)


def _quoted(text: str) -> str:
    """Quotes text for an #SBATCH line, which sbatch splits by rules of its own."""
    if not text.isprintable():
        raise UserError(f"{text!r} has a control character, which Slurm cannot take. Rename it.")
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def submit(script: Script, run: Path) -> str:
    """Saves the script in the run's folder, submits it, and returns the job's id."""
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit from a login node, or use --dry-run.")
    earlier = job_status(run)
    if is_locked(run) or (earlier and earlier["active"]):
        known = f" (Slurm job {earlier['id']}: {earlier['state']})" if earlier else ""
        raise UserError(
            f"{run} already has a job{known}. Stop or cancel it first. If you are sure that it has "
            f"ended, remove {run / JOB}."
        )
    check_apart(run)
    outputs = Outputs()
    outputs.check_in_run(run / SCRIPT, "a script", lambda x: b"supervise() {" in x.read_bytes())
    outputs.check_in_run(run / JOB, "a job's id", begins_with(rb'\{\s*"id": "[^"]*"\s*\}'))
    outputs.check_in_run(run / "stop", "a request to stop", lambda _: False)  # which is empty
    with atomic(run / SCRIPT) as temporary:
        temporary.write_bytes(os.fsencode(script.text))
    for left in (_CRASHES, "stop"):
        (run / left).unlink(missing_ok=True)
    is_hidden = functools.partial(_is_hidden_from_sbatch, script.flags)
    done = _ask("sbatch", "--parsable", *script.flags, run / SCRIPT, without=is_hidden)
    if done.returncode:
        raise UserError(f"Slurm refused {run / SCRIPT}: {done.stderr.strip()}\nChange the request.")
    if not (numbers := _JOB_ID.findall(done.stdout)):  # a site's banner may come before or after
        said = (done.stdout + done.stderr).strip()
        raise UserError(f"sbatch gave no job's id: {said}\nSee `squeue` before you submit again.")
    write_json(run / JOB, {"id": numbers[-1]})
    return str(numbers[-1]).replace(";", " on ")


def job_status(run: Path) -> dict[str, Any] | None:
    """Returns the id and state of the run's latest Slurm job, if it has had one."""
    if not (run / JOB).exists():
        return None
    try:
        found = _JOB_ID.findall(str(json.loads((run / JOB).read_bytes())["id"]))[-1]
    except (ValueError, LookupError, TypeError):
        return {"id": None, "state": f"unknown: {JOB} is damaged", "active": True}
    (number, _, cluster), state = found.partition(";"), _NO_SQUEUE
    if shutil.which("squeue"):
        job = [f"--jobs={number}", *([f"--clusters={cluster}"] if cluster else [])]
        filters = re.compile(r"SQUEUE_\w*|SLURM_CLUSTERS").fullmatch  # which could hide the job
        done = _ask("squeue", "--noheader", "--states=all", "--format=%T", *job, without=filters)
        forgotten = not done.returncode or "Invalid job id" in done.stderr
        states = re.findall(r"^[A-Z_]+$", done.stdout, re.MULTILINE)
        state = states[-1] if states else _ENDED if forgotten else "unknown: Slurm does not answer"
    return {"id": number, "state": state, "active": state not in (*_FINAL_STATES, _NO_SQUEUE)}

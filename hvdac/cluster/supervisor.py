"""Starts a job under horovodrun or mpirun, forwards signals to it, and starts it again."""

import itertools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from hvdac.cluster.build import APT_LINE, mpi_version
from hvdac.cluster.hostfile import Hostfile
from hvdac.util.console import say
from hvdac.util.errors import CRASHED, INTERRUPTED, MISTAKE, UserError
from hvdac.util.files import read_text

# Open MPI gives ranks on other nodes a bare environment, where other launchers pass on all of it.
# So every variable is named to it, but those of one machine, one login or the launcher itself.
_NOT_EXPORTED = re.compile(
    r"_|HOST(NAME)?|(OLD)?PWD|SHLVL|TMP(DIR)?|TEMP|DISPLAY|XAUTHORITY|KRB5CCNAME|XDG_RUNTIME_DIR"
    r"|(SSH|DBUS|XDG_SESSION|SLURM|SLURMD|PBS|LSB|LSF|OMPI|PMIX?|PRTE|OPAL)_\w*"
)
_ENV_LIST = "mca_base_env_list"
_RULE = re.compile(rb"-{70,}\n")
_NOTICE = re.compile(
    rb"Primary job +terminated normally|one or more processes exited with non-zero"
)


def search_path() -> str:
    """Returns PATH with this environment's commands first, as if it were activated."""
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def mpirun_flags(export: bool = True, typed: Sequence[str] = ()) -> list[str]:
    """Returns the flags that this MPI needs, but for those that the user has `typed` in any form.

    With `export`, they pass on the environment: by name, so that no value is on a command line.
    """
    version = mpi_version()
    if version is None:
        raise UserError(f"There is no mpirun. Load your site's MPI module, or run: {APT_LINE}")
    if "Open MPI" not in version and "OpenRTE" not in version:
        return []  # MPICH and Intel MPI pass the environment on, and do not count slots
    # Open MPI would pin each rank to one core, and refuse more ranks than cores.
    given = {word.lstrip("-").partition("=")[0] for word in typed if word.startswith("-")}
    words = " ".join(typed).lower()
    flags = [] if "oversubscribe" in words else ["--oversubscribe"]
    if not (given & {"bind-to", "rankfile", "rf"} or re.search(":pe=|binding_policy", words)):
        flags += ["--bind-to", "none"]
    if os.geteuid() == 0 and "allow-run-as-root" not in given:
        flags.append("--allow-run-as-root")
    if not export or _ENV_LIST in typed or f"OMPI_MCA_{_ENV_LIST}" in os.environ:
        return flags  # Open MPI refuses -x beside such a list, which then says what is passed on
    return flags + [word for name in _exported(typed) for word in ("-x", name)]


def _exported(typed: Sequence[str]) -> list[str]:
    """Returns the variables to pass on, but for those that the user's own flags already set."""
    words = list(typed)
    for flag, files in itertools.pairwise(typed):
        if flag in ("--tune", "-tune"):
            words += " ".join(read_text(Path(file)) for file in files.split(",")).split()
    named = {value.partition("=")[0] for flag, value in itertools.pairwise(words) if flag == "-x"}
    if {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"} & os.environ.keys():  # it chose this node's GPUs
        named |= {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
    names = sorted(os.environ.keys() - named)
    return [name for name in names if name.isidentifier() and not _NOT_EXPORTED.fullmatch(name)]


def launcher_command(horovodrun: bool, arguments: Sequence[str]) -> list[str]:
    """Returns the command line of horovodrun or mpirun, with the flags that it needs."""
    if not horovodrun:
        # The ranks' PATH may lead to another MPI first. Only then is the path given, since Open MPI
        # takes it as a prefix to put before their PATH.
        chosen = shutil.which("mpirun")
        is_hidden = chosen != shutil.which("mpirun", path=search_path())
        flags = mpirun_flags(typed=arguments)
        return [chosen if chosen and is_hidden else "mpirun", *flags, *arguments]
    if not shutil.which("horovodrun", path=search_path()):
        raise UserError("There is no horovodrun. Run `hvdac install-horovod`.")
    return ["horovodrun", *arguments]


class Supervisor:
    """The first INT, TERM, HUP or USR1 asks the ranks to save and stop; a second INT ends them."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._env = os.environ | {"PATH": search_path()}
        self._stop_requested = self._kill_requested = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._on_signal)

    def run(self, restarts: int) -> int:
        """Runs the job, again after each of up to `restarts` crashes, and returns its status."""
        hostfile = Hostfile.of(self._command) if restarts else None
        for attempt in range(restarts + 1):
            with tempfile.TemporaryDirectory() as folder:
                command = self._command
                if hostfile and attempt:
                    command = hostfile.command(Path(folder), self._env)
                    if hostfile.has_lost_rank_zero:  # whose own disk may have held the run
                        self._env["HVDAC_MUST_RESUME"] = "1"
                        command = _also_exporting("HVDAC_MUST_RESUME", command)
                if attempt:
                    command = _also_exporting("HVDAC_RESTARTED", command)
                status = self._run_once(command)
            if status in (0, INTERRUPTED, MISTAKE):
                return status
            if self._stop_requested:  # the ranks were stopped before they could answer
                return INTERRUPTED
            if attempt < restarts:
                say(f"The job failed (status {status}). Restart {attempt + 1} of {restarts}.")
                self._env["HVDAC_RESTARTED"] = "1"
        return status if status > 0 else CRASHED

    def _on_signal(self, number: int, _: object) -> None:
        self._kill_requested = self._stop_requested and number == signal.SIGINT
        self._stop_requested = True

    def _run_once(self, command: Sequence[str]) -> int:
        # In a session of its own, since mpirun answers INT and TERM by killing the ranks in 2 s.
        job = subprocess.Popen(
            command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        notices: list[bytes] = []
        relay = threading.Thread(target=_relay, args=(job.stderr, notices), daemon=True)
        relay.start()
        # Ends the job when its input closes, which happens even if this process is killed.
        guard = ["sh", "-c", 'read -r _; kill -TERM "-$0" 2>/dev/null', str(job.pid)]
        started: set[psutil.Process] = set()
        forwarded = -math.inf
        leader = psutil.Process(job.pid)
        with subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True):
            while job.poll() is None and not self._kill_requested:
                with suppress(psutil.Error):
                    processes = [leader, *leader.children(recursive=True)]
                    started = {one for one in started | set(processes) if one.is_running()}
                    # Again now and then, since ranks on other nodes may not have started yet.
                    if (
                        self._stop_requested
                        and time.monotonic() > forwarded + 20
                        and _ask_to_stop(processes)
                    ):
                        forwarded = time.monotonic()
                time.sleep(0.25)
        for left in psutil.wait_procs(started - {leader}, timeout=3)[1]:
            with suppress(psutil.Error):
                left.kill()
        status = job.wait()
        relay.join(5)
        if status not in (INTERRUPTED, MISTAKE):  # for those, the ranks have said all there is
            _write(b"".join(notices))
        return status


def _also_exporting(name: str, command: Sequence[str]) -> list[str]:
    """Only Open MPI's command has -x. The other launchers pass the whole environment on."""
    launcher, *rest = command
    if "-x" in rest and Path(launcher).name == "mpirun":
        return [launcher, "-x", name, *rest]
    return list(command)


def _relay(errors: IO[bytes], notices: list[bytes]) -> None:
    """Passes the job's messages on, but holds back Open MPI's notices that it was "aborted"."""
    for line in errors:
        if not _RULE.fullmatch(line):
            _write(line)
        elif _NOTICE.search(title := next(errors, b"")):
            body = itertools.takewhile(lambda one: not _RULE.fullmatch(one), errors)
            notices += [line, title, *body, line]
        else:
            _write(line + title)


def _write(data: bytes) -> None:
    with suppress(OSError):  # the terminal may have gone, which must not stop the job
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()


def _ask_to_stop(processes: Sequence[psutil.Process]) -> bool:
    """Signals mpirun, which horovodrun would not, once it has ranks to pass the signal to."""
    for process in reversed(processes):  # Intel's mpirun is a script that the signal would kill
        is_mpirun = process.name().startswith(("mpirun", "mpiexec", "orterun", "prterun"))
        if is_mpirun and process.children():
            process.send_signal(signal.SIGUSR1)
            return True
    return False

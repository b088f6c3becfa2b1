"""A run's folder, which rank 0 alone reads and writes."""

import copy
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hvdac.engine import metrics
from hvdac.engine.checkpoints import Checkpoint, Checkpoints, peek
from hvdac.engine.definition import LINEAGE, changes, refuse_resume
from hvdac.engine.schedule import Schedule
from hvdac.engine.task import Audio, State
from hvdac.engine.trackers import Guarded, Tracker
from hvdac.util.console import Progress, say
from hvdac.util.credentials import masked
from hvdac.util.errors import UserError
from hvdac.util.files import remove_partials, write_json, writing
from hvdac.util.locks import is_locked, locked
from hvdac.util.outputs import check_apart

METRICS, LOG, PROGRESS, STOP = "metrics.jsonl", "train.log", "progress.json", "stop"
EVALUATION, TEST_SCORES = "evaluation.json", "test.json"
_SIGNALLED = ".signalled"  # by which the batch script of `hvdac submit` passes on Slurm's signal
_COLUMNS = 100  # of a log line, which drops the memory if it would be longer


class RunWriter:
    """Writes a run's logs, progress and checkpoints, while it holds the folder's lock."""

    def __init__(self, folder: Path, schedule: Schedule) -> None:
        self._folder, self._schedule = folder, schedule
        self.checkpoints = Checkpoints(folder)
        self._held = ExitStack()
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._trackers: list[Guarded] = []
        self._state = "running"

    def open(self, definition: Mapping[str, Any], first_step: int) -> Checkpoint | None:
        """Locks the folder, and returns the checkpoint to resume from, if there is one."""
        check_apart(self._folder)
        self._held.enter_context(locked(self._folder))
        checkpoint = self.checkpoints.newest_good()
        if checkpoint:
            # Only the saved keys count, since a caller may have gained settings.
            refuse_resume(self._folder, changes(checkpoint.definition, definition, definition))
        elif metrics.shows_training(self._folder / METRICS, first_step):
            raise UserError(
                f"{self._folder} holds a {METRICS}, but its checkpoints are gone. Restore "
                f"{self.checkpoints.folder}, or choose a new --out to start over."
            )
        else:
            _check_new_folder(self._folder)
        with writing(self._folder) as folder:
            (folder / STOP).unlink(missing_ok=True)
        return checkpoint

    def begin(self, step: int, steps: int, resumed: bool, state: State) -> None:
        """Checks the disk space, and cuts the logs back to `step`."""
        with writing(self._folder) as folder:
            remove_partials(folder)
            Checkpoints(folder).remove_leftovers()
            if step < steps:
                self._check_space(state)
            metrics.rewind(folder / METRICS, step if resumed else -1)
        self.bar = self._held.enter_context(Progress("step", steps, step, quiet_seconds=60))
        self.report("running")

    def track(self, trackers: Sequence[Tracker], step: int, definition: Mapping[str, Any]) -> None:
        """Starts TensorBoard and the other trackers, which are sent the steps from `step` on."""
        from hvdac.engine.tensorboard import TensorBoard  # slow to import, and `status` needs none

        # TensorBoard has no thread, since a checkpoint must follow the clips that the report shows.
        self._tensorboard = TensorBoard()
        self._trackers = [Guarded(self._tensorboard, say, in_thread=False)]
        self._trackers += [Guarded(tracker, say, in_thread=True) for tracker in trackers]
        for tracker in self._trackers:
            tracker.call("begin", self._folder, step, definition)

    def close(self) -> None:
        self._writer.shutdown()
        for tracker in self._trackers:
            tracker.close("failed" if self._state == "running" else self._state)
        self._held.close()

    def note(self, text: str) -> None:
        """Prints a line, and adds it to the run's log."""
        say(text)
        with writing(self._folder / LOG) as path, path.open("a", errors="replace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {masked(text)}\n")

    def log(
        self,
        step: int,
        numbers: Mapping[str, float],
        samples: Mapping[str, Audio | str],
        last_score: float | None,
    ) -> None:
        with writing(self._folder) as folder:
            metrics.append_line(folder / METRICS, step, numbers)
        for tracker in self._trackers:
            tracker.call("log", step, numbers, samples)
        if "time/step" in numbers:
            line = f"{self.bar.line()} | {metrics.summary(numbers, last_score)}"
            self.note(line if len(line) <= _COLUMNS else line.rpartition(" | ")[0])
            for name, text in sorted(samples.items()):
                if isinstance(text, str):
                    self.note(f"  {name}: {text}")

    def report(self, state: str) -> None:
        """Writes the progress that `hvdac status` shows."""
        self._state = state
        facts = {"state": state, "step": self.bar.done, "steps": self.bar.total}
        write_json(self._folder / PROGRESS, facts | {"eta_seconds": self.bar.seconds_left()})

    def reason_to_stop(self) -> str | None:
        """Returns who has asked the run to stop, if anyone has. Fails if the folder is lost."""
        with writing(self._folder):
            if (self._folder / STOP).exists():
                return "`hvdac stop`"
            job = os.environ.get("SLURM_JOB_ID")
            is_signalled = job and (self._folder / f"{_SIGNALLED}-{job}").exists()
        return "SIGUSR1" if is_signalled else None

    def save(self, checkpoint: Checkpoint, best: float | None) -> None:
        """Returns once the arrays are copied. A background thread then writes them."""
        self.wait()
        copied = copy.deepcopy(checkpoint.state)  # keeps each array's layout: a plain memory copy
        history = dict(checkpoint.history)
        held = Checkpoint(checkpoint.step, checkpoint.definition, history, copied)
        self._pending = self._writer.submit(self._write, held, best)

    def wait(self, block: bool = True) -> None:
        """Waits for the save in progress, and raises its error if it has failed."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _write(self, checkpoint: Checkpoint, best: float | None) -> None:
        # A checkpoint must not outlive, in a power cut, the log lines that lead up to it.
        for log in filter(None, (self._folder / METRICS, self._tensorboard.path)):
            with writing(log) as path, path.open("ab") as file:
                os.fsync(file.fileno())
        for name, value in checkpoint.state.items():
            if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
                # The file needs C order. Reordering in place keeps the state from being held twice.
                memory = value.ravel("K")
                memory[:] = value.ravel("C")
                checkpoint.state[name] = memory.reshape(value.shape)
        self.checkpoints.save(checkpoint, best, self._schedule.milestones, self._schedule.keep)

    def _check_space(self, state: State) -> None:
        size = sum(value.nbytes for value in state.values() if isinstance(value, np.ndarray))
        # A run holds its last few, its best, its milestones, and the one being written.
        wanted = self._schedule.keep + 2 + len(self._schedule.milestones)
        needed = size * max(wanted - len(self.checkpoints.list()), 1)
        if (free := shutil.disk_usage(self._folder).free) < needed:
            raise UserError(
                f"The disk of {self._folder} is too full: checkpoints need {needed / 2**20:,.1f} "
                f"MiB more, and {free / 2**20:,.1f} MiB are free. Free some space, choose another "
                "--out, or keep fewer with --set keep=1."
            )


@contextmanager
def run_writer(folder: Path, schedule: Schedule, rank: int) -> Iterator[RunWriter | None]:
    """Yields the run's writer on rank 0, and None on the other ranks."""
    writer = None if rank else RunWriter(folder, schedule)
    try:
        yield writer
    finally:
        if writer:
            writer.close()


def read_status(folder: Path) -> dict[str, Any]:
    """Returns a run's state, step, checkpoints and latest metrics."""
    checkpoints = Checkpoints(folder)
    saved, best = checkpoints.list(), checkpoints.best()
    # Without a readable file, the checkpoints still tell where the run is.
    last = {"state": "stopped", "step": saved[-1].step if saved else 0, "steps": None}
    progress = _read_progress(folder / PROGRESS) or last
    if not is_locked(folder):
        progress["eta_seconds"] = None
        progress["step"] = saved[-1].step if saved else 0  # where a resume would start
        if progress["state"] == "running":
            progress["state"] = "failed"
    elif progress["state"] != "running":
        progress |= {"state": "starting", "eta_seconds": None}
    newest = peek(folder) if saved else None
    return progress | {
        "lineage": newest.definition.get(LINEAGE, []) if newest else [],
        "best": best and {"step": best.step, "score": best.best, "path": str(best.path)},
        "checkpoints": [
            {"step": one.step, "path": str(one.path), "milestone": one.milestone} for one in saved
        ],
        "metrics": metrics.last_line(folder / METRICS),
    }


def planned_steps(folder: Path) -> int | None:
    """Returns the length that a run was last given, if its folder says."""
    return (_read_progress(folder / PROGRESS) or {}).get("steps")


def _read_progress(path: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(path.read_bytes())
        return {key: found[key] for key in ("state", "step", "steps", "eta_seconds")}
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None


def _check_new_folder(folder: Path) -> None:
    """Refuses a folder in which a new run would replace something."""
    if "HVDAC_MUST_RESUME" in os.environ:
        raise UserError(
            f"Rank 0 has moved to another host, which sees no checkpoint in {folder}. Copy the "
            "run there, or keep it on a disk that all hosts share."
        )
    for name in (PROGRESS, STOP, EVALUATION, TEST_SCORES):
        path = folder / name
        if (
            path.exists()
            and path.stat().st_size
            and not (name == PROGRESS and _read_progress(path))
        ):
            raise UserError(
                f"{folder} holds no run, but has a {name}, which a run would replace. Choose a "
                "new --out, or move that file."
            )


def ask_to_stop(folder: Path) -> None:
    """Leaves a file that makes the run save and stop after its present step."""
    if not is_locked(folder):
        raise UserError(f"No job is training in {folder}. See `hvdac status`.")
    with writing(folder / STOP):
        (folder / STOP).touch()

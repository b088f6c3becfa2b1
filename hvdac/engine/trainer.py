"""The training loop. Every rank runs it, and every decision in it is the same on all of them."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster, OneProcess
from hvdac.engine.checkpoints import Checkpoint, check_state, digest
from hvdac.engine.metrics import StepTimer, gather
from hvdac.engine.prefetch import prefetched
from hvdac.engine.run import run_writer
from hvdac.engine.schedule import Schedule
from hvdac.engine.stragglers import Stragglers
from hvdac.engine.task import Mean, Metrics, Task
from hvdac.engine.trackers import Tracker
from hvdac.util import signals
from hvdac.util.errors import UserError


@dataclass(frozen=True)
class Outcome:
    """How a call to train has ended."""

    step: int
    finished: bool  # False if the run was asked to stop, and the same call would resume it


@dataclass
class _History:
    """The engine's own part of a checkpoint."""

    score: str  # the name of the metric that ranks checkpoints
    learns_from: int  # the step before which that metric cannot move
    best_score: float | None = None
    last_score: float | None = None
    stale: int = 0  # scheduled validations since the best
    skips: int = 0  # updates skipped in a row
    higher_is_better: bool = False


class Trainer:
    """The training loop. It trains `task` in `folder`, and resumes from any checkpoint there.

    `definition` holds JSON values that identify the run, such as its settings: a resume with other
    values is refused. `clock` returns the seconds that `save_minutes` and `max_time` count.
    `trackers` are sent the metrics, as TensorBoard always is.
    A new run starts at `first_step`, as a branch does.
    """

    def __init__(
        self,
        task: Task[Any],
        folder: str | os.PathLike[str],
        schedule: Schedule,
        *,
        cluster: Cluster | None = None,
        definition: Mapping[str, Any] | None = None,
        clock: Callable[[], float] | None = None,
        trackers: Sequence[Tracker] = (),
        first_step: int = 0,
    ) -> None:
        began = time.monotonic()
        self._task, self._folder, self._schedule = task, Path(folder), schedule
        self._cluster = cluster or OneProcess()
        self._trackers, self._first_step = trackers, first_step
        self._definition = dict(definition or {})
        self._clock = clock or (lambda: time.monotonic() - began)
        self._steps = schedule.length(task.steps_per_epoch)
        self._milestones = set(schedule.milestones.values())
        self._history = _History(task.score, getattr(task, "learns_from", 0))
        self._history.higher_is_better = getattr(task, "higher_is_better", False)
        self._timer, self._stragglers = StepTimer(), Stragglers()
        self._waited = 0.0  # in allreduces, up to the last log line
        self._unchecked: list[tuple[int, Any]] = []  # steps' `skipped`, still on the device
        self._slowest: float | None = None  # of the steps so far, in seconds

    def run(self) -> Outcome:
        """Trains to the end, and returns the `step` reached and whether the run is `finished`.

        USR1, TERM and Ctrl-C make it save and return early.
        """
        opened = run_writer(self._folder, self._schedule, self._cluster.rank)
        with signals.caught(), opened as self._writer:
            step = self._start()
            with closing(prefetched(self._task.batch, step)) as batches:
                return self._end(*self._loop(step, batches))

    def _loop(self, step: int, batches: Iterator[Any]) -> tuple[int, str | None]:
        schedule = self._schedule
        stop, _ = self._agree(step)
        while not (stop or self._is_finished(step)):
            began = time.monotonic()
            with self._cluster.watch(self._time_limit()):
                with self._timer.timing("data"):
                    batch = next(batches)
                with self._timer.timing("compute"):
                    metrics = self._task.train_batch(step, batch)
                with self._timer.timing("communication"):
                    stop, overdue = self._agree(step + 1)
            step += 1
            self._count(step, metrics, time.monotonic() - began)

            epoch = self._ends_epoch(step)
            scheduled = epoch or step % schedule.valid_every == 0
            best = None
            if self._validates(step) or step % schedule.log_every == 0:
                best = self._log(
                    step, metrics, validate=self._validates(step), is_scheduled=scheduled
                )
            if stop or best is not None or self._is_finished(step):
                self._save(step, best)
            elif overdue or epoch or self._is_save_step(step):
                self._save(step, None, unless_skipping=True)
        return step, stop

    def _start(self) -> int:
        writer, cluster = self._writer, self._cluster
        checkpoint = writer.open(self._definition, self._first_step) if writer else None
        resumed = cluster.broadcast(checkpoint is not None)
        if not resumed and writer:
            checkpoint = Checkpoint(self._first_step, {}, asdict(self._history), self._task.state())
        checkpoint = cluster.broadcast(checkpoint)
        assert checkpoint
        self._task.restore(checkpoint.state)
        self._history = _History(**checkpoint.history)
        self._saved_at = self._clock()
        if writer:
            writer.begin(checkpoint.step, self._steps, resumed, checkpoint.state)
            first_new_step = checkpoint.step + 1 if resumed else checkpoint.step
            writer.track(self._trackers, first_new_step, self._definition)
            verb = f"Resuming from step {checkpoint.step}" if resumed else "Starting"
            ranks = "1 rank" if cluster.size == 1 else f"{cluster.size} ranks"
            writer.note(f"{verb} on {ranks}.")
        if not resumed:  # the model as it starts is the best until it is beaten
            best = self._log(checkpoint.step, None, validate=True, is_scheduled=False)
            self._save(checkpoint.step, best)
            if writer:
                writer.wait()
        return checkpoint.step

    def _agree(self, step: int) -> tuple[str | None, bool]:
        """Returns any rank's reason to stop, and whether rank 0 calls for a save of this step."""
        stop, overdue = signals.received(), False
        if writer := self._writer:
            writer.wait(block=False)
            if reason := writer.reason_to_stop():
                stop = reason
            elif self._clock() >= (self._schedule.max_time or math.inf):
                stop = "the time limit"
            overdue = self._clock() - self._saved_at >= 60 * self._schedule.save_minutes
            # A validation cannot be interrupted, and may outlast Slurm's warning of the time limit.
            overdue |= "SLURM_JOB_ID" in os.environ and self._validates(step + 1)
        votes = self._cluster.allgather((stop, overdue))
        return next((reason for reason, _ in votes if reason), None), votes[0][1]

    def _ends_epoch(self, step: int) -> bool:
        return bool(self._schedule.epochs) and step % self._task.steps_per_epoch == 0

    def _validates(self, step: int) -> bool:
        is_due = step == self._steps or step % self._schedule.valid_every == 0
        return is_due or self._ends_epoch(step)

    def _time_limit(self) -> float:
        timeout = self._schedule.step_timeout
        # The first step also compiles and tunes.
        return 10 * timeout if self._slowest is None else max(timeout, 3 * self._slowest)

    def _is_finished(self, step: int) -> bool:
        return step >= self._steps or self._history.stale >= (self._schedule.patience or math.inf)

    def _is_save_step(self, step: int) -> bool:
        every = self._schedule.save_every
        return bool(every and step % every == 0) or step in self._milestones

    def _count(self, step: int, metrics: Metrics, seconds: float) -> None:
        self._slowest = max(self._slowest or 0, seconds)
        self._timer.count(metrics)
        skipped = metrics.get("skipped")
        self._unchecked.append((step, skipped.total if isinstance(skipped, Mean) else 0))
        if self._writer:
            self._writer.bar.update(step)

    def _check_skips(self) -> None:
        """Runs before every log line and save, and not at each step, which would stall a GPU."""
        with self._timer.timing("compute"):
            flags = [(step, bool(skipped)) for step, skipped in self._unchecked]
        self._unchecked.clear()
        for step, skipped in flags:
            self._history.skips = self._history.skips + 1 if skipped else 0
            if skipped and self._writer:
                names: list[str] = getattr(self._task, "describe", lambda _: [])(step - 1)
                text = f"Step {step} was skipped: a gradient is not finite."
                if names:
                    text += " Its examples were:" + "".join(f"\n  {name}" for name in names)
                self._writer.note(text)
            if self._history.skips >= self._schedule.max_skips:
                if self._writer:
                    self._writer.wait()
                raise UserError(
                    f"{self._history.skips} updates in a row, up to step {step}, had gradients "
                    f"that are not finite. The checkpoints in {self._folder} are intact. Check the "
                    "recordings named in the log, or resume with --precision fp32; other data or "
                    "a lower learning rate needs a new run, which --branch can start from this one."
                )

    def _log(
        self, step: int, metrics: Metrics | None, validate: bool, is_scheduled: bool
    ) -> float | None:
        """Logs the step, and validates if asked to. Returns the score if it is a new best."""
        self._check_skips()
        timed = {} if metrics is None else {**metrics, **self._timer.metrics()}
        numbers, shown = gather(self._cluster, timed)
        if metrics is not None and self._cluster.size > 1:
            self._look_for_a_straggler()
        self._timer = StepTimer()
        if seconds := numbers.pop("audio_seconds", None):
            numbers["audio_per_second"] = seconds / numbers["time/step"]
        scores, samples = gather(self._cluster, self._task.evaluate()) if validate else ({}, {})
        score, history = scores.get(self._task.score), self._history
        if scores and score is None:
            raise UserError(
                f"The task's score is {self._task.score!r}, but its `evaluate` gives only "
                f"{', '.join(scores)}. Name one of those."
            )
        sign = -1 if history.higher_is_better else 1
        best_before = math.inf if history.best_score is None else sign * history.best_score
        is_best = score is not None and sign * score < best_before
        if is_best:
            history.best_score, history.stale = score, 0
        elif score is not None and is_scheduled and step > history.learns_from:
            history.stale += 1
        if score is not None and math.isfinite(score):
            history.last_score = score
        if writer := self._writer:
            numbers |= {f"valid/{name}": value for name, value in scores.items()}
            writer.log(step, numbers, shown | samples, history.last_score)
            if score is not None:
                mark = " (best)" if is_best else ""
                writer.note(f"Step {step}: {self._task.score} {score:.4f}{mark}")
            writer.report("running")
        return score if is_best else None

    def _look_for_a_straggler(self) -> None:
        waited = getattr(self._cluster, "allreduce_seconds", 0.0)
        seconds, steps = self._timer.work(waited - self._waited)
        ranks, self._waited = self._cluster.allgather((seconds, socket.gethostname())), waited
        if self._writer and (warning := self._stragglers.check(ranks, steps)):
            self._writer.note(warning)

    def _save(self, step: int, best: float | None, unless_skipping: bool = False) -> None:
        self._check_skips()
        if unless_skipping and self._history.skips and step not in self._milestones:
            return  # saves during a run of skipped updates would push out the last good checkpoint
        check_state(state := self._task.state())
        if self._cluster.size > 1:
            digests = self._cluster.allgather(digest(state, as_laid_out=True))
            if odd := [rank for rank, own in enumerate(digests) if own != digests[0]]:
                raise RuntimeError(
                    f"At step {step}, the weights of ranks {odd} differ from rank 0's, so nothing "
                    "was saved. Check those nodes' hardware; the same command resumes."
                )
        self._saved_at = self._clock()
        if self._writer:
            self._writer.save(
                Checkpoint(step, self._definition, asdict(self._history), state), best
            )
        self._cluster.allgather(None)  # a slow disk is waited for here, where no limit runs

    def _end(self, step: int, stop: str | None) -> Outcome:
        finished = self._is_finished(step)
        if writer := self._writer:
            writer.wait()
            writer.report("finished" if finished else "stopped")
            if not finished:
                writer.note(f"Stopped by {stop} at step {step}. The same command resumes.")
            elif step < self._steps:
                stale = self._history.stale
                writer.note(f"Finished early at step {step}: {stale} validations with no new best.")
            else:
                writer.note(f"Finished at step {step}.")
        return self._cluster.broadcast(Outcome(step, finished))

"""Traces a few steps of a torch task."""

from pathlib import Path
from typing import Any

import torch

from hvdac import __version__
from hvdac.engine.task import Metrics, Task
from hvdac.util.console import say
from hvdac.util.files import atomic
from hvdac.util.outputs import Outputs, begins_with

_TRACED = range(2, 5)  # counted from the launch: the first steps compile, tune and allocate


class Profiled:
    """Stands in for `task`, and writes a Chrome trace to `path`."""

    def __init__(self, task: Task[Any], path: Path) -> None:
        Outputs().check(path, "a trace", begins_with(rb'.*"hvdac": '))
        self._task, self._path = task, path
        self._profiler = torch.profiler.profile(record_shapes=True)
        self._calls, self._written = 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def train_batch(self, step: int, batch: Any) -> Metrics:
        if self._calls == _TRACED.start:
            self._profiler.start()
            self._profiler.add_metadata("hvdac", __version__)
        with torch.profiler.record_function(f"step {step + 1}"):
            metrics = self._task.train_batch(step, batch)
        self._calls += 1
        if self._calls == _TRACED.stop:
            self.finish()
        return metrics

    def finish(self) -> None:
        """Writes what has been traced, which is less if the run ended early."""
        if self._calls <= _TRACED.start:
            say(f"There is no trace: --profile needs more than {_TRACED.start} steps.")
        elif not self._written:
            self._profiler.stop()
            with atomic(self._path) as temporary:
                self._profiler.export_chrome_trace(str(temporary))
            self._written = True
            say(f"Wrote {self._path}; open it in Perfetto or chrome://tracing.")

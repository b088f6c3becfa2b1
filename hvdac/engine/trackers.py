"""Experiment trackers, which are sent a run's metrics and can never stop it."""

import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from hvdac.engine.task import Audio
from hvdac.util.credentials import masked

_CLOSING_SECONDS = 60
_BACKLOG = 1000  # log lines that may wait for a tracker


class Tracker(Protocol):
    """Receives a run's metrics on rank 0, in a thread of its own.

    An exception is reported once and training goes on, as it does if the tracker hangs.
    """

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        """Starts or resumes the run in `folder`. Steps from `step` on may be logged again."""

    def log(
        self, step: int, numbers: Mapping[str, float], samples: Mapping[str, Audio | str]
    ) -> None:
        """Records the metrics of one log line."""

    def close(self, state: str) -> None:
        """Finishes sending. `state` is "finished", "stopped" or "failed"."""


class Guarded:
    """Makes a tracker's calls, and reports its first failure instead of raising it."""

    def __init__(self, tracker: Tracker, warn: Callable[[str], None], in_thread: bool) -> None:
        self._tracker, self._warn, self._has_warned = tracker, warn, False
        self._calls: queue.Queue[tuple[str, tuple[Any, ...]]] = queue.Queue()
        self._thread = threading.Thread(target=self._work, daemon=True) if in_thread else None
        if self._thread:
            self._thread.start()

    def call(self, method: str, *arguments: Any) -> None:
        if not self._thread:
            self._make(method, arguments)
        elif self._calls.qsize() < _BACKLOG or method == "close":
            self._calls.put((method, arguments))
        else:
            self._report("it does not answer")

    def close(self, state: str) -> None:
        self.call("close", state)
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
            if self._thread.is_alive():
                self._report("it does not answer")

    def _work(self) -> None:
        method = None
        while method != "close":
            method, arguments = self._calls.get()
            self._make(method, arguments)

    def _make(self, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            getattr(self._tracker, method)(*arguments)
        except Exception as error:
            self._report(f"{type(error).__name__}: {masked(str(error)).strip()[:300]}")

    def _report(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"Warning: the tracker {type(self._tracker).__name__} has failed ({cause}). "
                "Training goes on, and metrics.jsonl has every value."
            )

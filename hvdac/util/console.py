"""Messages and progress, on standard error."""

import math
import sys
import time
from collections.abc import Sequence

import rich.console
import rich.progress

from hvdac.util.credentials import masked


def say(text: str) -> None:
    """Prints a line in one write, since under MPI the parts of a `print` interleave."""
    sys.stderr.write(masked(text) + "\n")
    sys.stderr.flush()


def clock(seconds: float) -> str:
    """Formats a duration, as in 1:02:03 or 4d 1:02:03."""
    days, rest = divmod(round(seconds), 86400)
    hours = f"{rest // 3600}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}d {hours}" if days else hours


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lays out rows of text, with the first column aligned left and the others right."""
    from tabulate import tabulate  # which would add a tenth to a worker's start

    alignment = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True)


class Progress:
    """A progress bar with an ETA. Without a terminal, as under MPI, it prints occasional lines."""

    def __init__(
        self, label: str, total: int, done: int = 0, quiet_seconds: float = 10, shown: bool = True
    ) -> None:
        self.label, self.total, self.done = label, total, done
        self._quiet_seconds = quiet_seconds if shown else math.inf
        self._said = time.monotonic()
        self._first: tuple[float, int] | None = None  # the rate leaves out start-up
        self._live = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("ETA {task.fields[eta]}"),
            console=rich.console.Console(stderr=True, soft_wrap=True),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (shown and sys.stderr.isatty()),
        )
        self._task = self._live.add_task(label, total=total, completed=done, eta="?")

    def __enter__(self) -> "Progress":
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, done: int) -> None:
        now = time.monotonic()
        if self._first is None and done > self.done:
            self._first = now, done
        self.done = done
        self._live.update(self._task, completed=done, description=self.label, eta=self._eta())
        if self._live.disable and now - self._said > self._quiet_seconds:
            say(self.line())

    def seconds_left(self) -> float | None:
        if self.done >= self.total:
            return 0
        if self._first is None or self.done <= self._first[1]:
            return None
        pace = (time.monotonic() - self._first[0]) / (self.done - self._first[1])
        return pace * (self.total - self.done)

    def line(self) -> str:
        self._said = time.monotonic()
        filled = 10 * self.done // max(self.total, 1)
        return f"{self.label} {self.done}/{self.total} [{'#' * filled:-<10}] ETA {self._eta()}"

    def _eta(self) -> str:
        left = self.seconds_left()
        return "?" if left is None else clock(left)

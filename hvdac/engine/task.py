"""What the engine asks of a task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

Batch = TypeVar("Batch")


class Mean(NamedTuple):
    """A total and a count, so that uneven shares average correctly.

    The total may be a scalar on a device: it is read only when it is logged.
    """

    total: Any
    count: float = 1  # type: ignore[assignment]


class Audio(NamedTuple):
    samples: np.ndarray  # mono, float
    sample_rate: int


Metrics = Mapping[str, Mean | Audio | str]
State = dict[str, Any]  # NumPy arrays, and values that JSON holds


class Task(Protocol[Batch]):
    """Models, optimizers and the whole update. Every rank has one, and calls it alike.

    If its score cannot move in the first steps, an attribute `learns_from` may say how many, and
    patience then leaves them out.
    """

    score: str  # the metric of `evaluate` that ranks checkpoints; lower is better
    steps_per_epoch: int

    def batch(self, step: int) -> Batch:
        """This rank's share of a step's examples, which the step alone decides.

        A thread calls it a few steps ahead, so it must not touch the model or the cluster.
        """

    def train_batch(self, step: int, batch: Batch) -> Metrics:
        """One update, after `step` earlier ones.

        Any metric is logged. These also mean something to the engine: `skipped` is above 0, on
        every rank, if the update was left out; `time/communication` is the seconds spent waiting
        for other ranks; and `loss`, `audio_seconds` (of the global batch) and `memory/gpu_gib`
        go into the log line. A task that skips updates may also have a method `describe(step)`,
        whose list of the global batch's examples is then logged.
        """

    def evaluate(self) -> Metrics:
        """This rank's share of validation, which may be empty."""

    def state(self) -> State:
        """All that a resumed run needs, the same on every rank. The engine copies the arrays."""

    def restore(self, state: State) -> None: ...

"""What the engine asks of a task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

Batch = TypeVar("Batch")


class Mean(NamedTuple):
    """A metric as a total and a count, so that it averages correctly over uneven ranks.

    The total may be a scalar on a device: it is read only when it is logged.
    """

    total: Any
    count: float = 1  # type: ignore[assignment]


class Audio(NamedTuple):
    """A metric to listen to, in TensorBoard and in the report."""

    samples: np.ndarray  # floats, as [samples] or [samples, channels]
    sample_rate: int


Metrics = Mapping[str, Mean | Audio | str]
State = dict[str, Any]  # NumPy arrays, and values that JSON holds


class Task(Protocol[Batch]):
    """What `Trainer` trains: an object that owns the models, the optimizers and the whole update.

    Every rank has one, and makes the same calls on it. If its score cannot change in the first
    steps, an attribute `learns_from` may say how many, and early stopping then leaves them out.
    An attribute `higher_is_better` turns the ranking round.
    """

    score: str  # the metric of `evaluate` that ranks checkpoints; lower is better
    steps_per_epoch: int

    def batch(self, step: int) -> Batch:
        """Returns this rank's share of a step's examples, which must depend on the step alone.

        A thread calls it a few steps ahead, so it must not touch the model or the cluster.
        """

    def train_batch(self, step: int, batch: Batch) -> Metrics:
        """Makes one update, after `step` earlier ones, and returns its metrics.

        Any metric is logged. These also mean something to the engine: `skipped` is above 0, on
        every rank, if the update was left out; `time/communication` is the seconds spent waiting
        for other ranks; and `loss`, `audio_seconds` (of the global batch) and `memory/gpu_gib`
        go into the log line. A task that skips updates may also have a method `describe(step)`,
        whose list of the global batch's examples is then logged.
        """

    def evaluate(self) -> Metrics:
        """Validates on this rank's share of the data, which may be empty, and returns metrics."""

    def state(self) -> State:
        """Returns all that a resume needs, as NumPy arrays and JSON values by name.

        It must be the same on every rank. The engine copies the arrays, which may be bfloat16.
        """

    def restore(self, state: State) -> None:
        """Takes back what `state` returned. Every rank gets rank 0's before the first step."""

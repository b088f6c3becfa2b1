"""What a built-in task can do besides training. `hvdac train` asks a task's class, not its name.

These classes are not public: a user's task needs only `hvdac.Task`. A subclass of a built-in task
inherits them, and so is treated like the built-in one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster
from hvdac.data.store import Store
from hvdac.tasks.context import Init


class ChecksStores(ABC):
    """A task that can refuse stores before any rank has started."""

    @staticmethod
    @abstractmethod
    def check_stores(config: Any, train: Sequence[Store], scored: Sequence[Store]) -> None:
        """`scored` are the stores of --valid and --test."""


class FineTunes(ABC):
    """A task that takes --init, and that exports its best checkpoint after --test."""

    @staticmethod
    @abstractmethod
    def plan_start(config: Any, init: Init | None, run: Path, cluster: Cluster) -> Any:
        """Returns an object with the `config` to build the task from, and a `definition`."""

    @abstractmethod
    def start_from(self, start: Any, steps: int) -> None:
        """Takes what `plan_start` returned, once the task is built for a run of so many steps."""

    @abstractmethod
    def export(self, checkpoint: Path, run: Path) -> None:
        """Writes the checkpoint's model into the run's folder, if it has a format of its own."""

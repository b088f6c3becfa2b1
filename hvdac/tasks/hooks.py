"""What a built-in task can do besides training. `hvdac train` asks a task's class, not its name.

These classes are not public: a user's task needs only `hvdac.Task`. A subclass of a built-in task
inherits them, and so is treated like the built-in one.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hvdac.cluster.protocol import Cluster
from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.task import State
from hvdac.store.store import Store
from hvdac.tasks.context import Init
from hvdac.torchkit.optimizer_config import OptimizerConfig


class ChecksStores(ABC):
    """A task that can refuse stores before any rank has started."""

    @staticmethod
    @abstractmethod
    def check_stores(config: Any, train: Sequence[Store], scored: Sequence[Store]) -> None:
        """`scored` are the stores of --valid and --test."""


class BuiltInTask(ABC):
    """A task that trains with hvdac's optimizers, and whose `Config` has a default for each key."""

    steps = sys.maxsize  # the run's length, which `hvdac train` sets. A benchmark's has no end
    fixed_in_branch: ClassVar[tuple[str, ...]] = ("model.", "optimizer.type")  # prefixes of keys
    # Where a default has changed: the value that a run has if its checkpoint lacks the key.
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def optimizers(self) -> dict[str, tuple[OptimizerConfig, int]]:
        """Returns each model's optimizer settings, and the step of its first update."""

    def branch_state(self, parent: Checkpoint) -> State:
        """Returns the state from which a branch of this checkpoint starts."""
        return parent.state


class FineTunes(ABC):
    """A task that takes --init, and that exports its best checkpoint after --test."""

    @staticmethod
    @abstractmethod
    def plan_start(
        config: Any, init: Init, run: Path, parent: Checkpoint | None, cluster: Cluster
    ) -> Any:
        """Returns an object with the `config` to build the task from, and a `definition`.

        `parent` is the checkpoint of --branch, until the branch has begun.
        """

    @abstractmethod
    def start_from(self, start: Any, steps: int) -> None:
        """Takes what `plan_start` returned, once the task is built for a run of so many steps."""

    @staticmethod
    @abstractmethod
    def check_export(start: Any, run: Path) -> None:
        """Refuses, before any training, a run in which `export` would destroy a file."""

    @abstractmethod
    def export(self, checkpoint: Path, run: Path) -> None:
        """Writes the checkpoint's model into the run's folder, if it has a format of its own."""

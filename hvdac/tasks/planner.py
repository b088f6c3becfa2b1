"""What planning a run asks about a task, besides what the engine asks of the task itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.task import State
from hvdac.store.store import Store
from hvdac.tasks.context import Context
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.errors import UserError
from hvdac.util.settings import dotted, plain

if TYPE_CHECKING:  # a user's task may do without torch
    from hvdac.formats.weights import Origin, Weights


class Init(NamedTuple):
    """What the user has asked a run to start from."""

    source: str | None  # the weights of --init, if it was given
    partial: bool  # whether to keep the config's architecture, and load only what fits it
    overridden: Mapping[str, Any]  # the settings that the user gave on the command line
    is_branch: bool
    train: Sequence[Path | str] = ()  # the training stores


@dataclass(frozen=True)
class Start:
    """The weights that a run starts from. By default they are random."""

    origin: "Origin | None" = None
    weights: "Weights | None" = None  # only on rank 0, and only until the run has begun
    definition: dict[str, Any] = field(default_factory=dict)  # which a resume may not change


class Planner:
    """These answers suit a user's task. A built-in task has a subclass as its `run_planner`."""

    fixed_in_branch: tuple[str, ...] = ()  # prefixes of the keys that a branch cannot change

    def defaults(self, settings: Any) -> dict[str, Any]:
        """Returns the values, by dotted key, of the settings that a checkpoint does not name."""
        return dotted(plain(settings))

    def example_seconds(self, settings: Any) -> float:
        """Returns about how much audio one example holds, or 0 if that is not known."""
        return 0

    def check_stores(self, settings: Any, train: Sequence[Store], scored: Sequence[Store]) -> None:
        """Refuses stores that the task cannot use. `scored` are those of --valid and --test."""

    def with_tracks(
        self, settings: Any, start: Start, train: Sequence[Store], saved: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the settings to read the stores' tracks with, and what identifies those.

        `saved` is the definition of the checkpoint that the run carries on from, or is empty.
        """
        return settings, {}

    def fetch_pretrained(self, settings: Any) -> dict[str, Any]:
        """Downloads the models that the task learns from, and returns what identifies them."""
        return {}

    def find_start(
        self, settings: Any, init: Init, earlier: Checkpoint | None
    ) -> tuple[Any, Start]:
        """Returns the settings to train with, and the start. A run may carry on from `earlier`."""
        if init.source is not None:
            raise UserError("--init takes a codec, but this task trains none. Leave it out.")
        return settings, Start()

    def optimizers(self, settings: Any, start: Start) -> dict[str, tuple[OptimizerConfig, int]]:
        """Returns each model's optimizer settings, and the step of its first update."""
        return {}

    def build(self, task_class: Any, settings: Any, context: Context, start: Start) -> Any:
        return task_class(settings, context)

    def branch_state(self, task: Any, parent: Checkpoint) -> State:
        """Returns the state from which a branch of this checkpoint starts."""
        return parent.state

    def check_export(self, settings: Any, start: Start, run: Path) -> None:
        """Refuses, before any training, a run in which `export` would destroy a file."""

    def export(self, settings: Any, checkpoint: Path, run: Path) -> None:
        """Writes the model that --test has scored into the run's folder, if it has a format."""

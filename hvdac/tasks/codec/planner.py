"""Answers what planning asks about a codec's run."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.task import State
from hvdac.formats.export import check_destination, export
from hvdac.formats.load import load_weights
from hvdac.models.spectral import new_decoder
from hvdac.scores.scorer import choose_metrics
from hvdac.scores.table import SCORES
from hvdac.store.store import Store
from hvdac.tasks.codec.branching import branch_state
from hvdac.tasks.codec.config import CodecConfig, check_store
from hvdac.tasks.codec.starting import find_start
from hvdac.tasks.codec.tracks import with_tracks
from hvdac.tasks.context import Context
from hvdac.tasks.planner import Init, Planner, Start
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs
from hvdac.util.settings import dotted, plain

_EXPORT = "weights.pth"


class CodecPlanner(Planner):
    """A codec can be fine-tuned, and a DAC is exported after --test."""

    fixed_in_branch = "model.", "optimizer.type", "--init", "from_codes.output_rate"

    def defaults(self, settings: CodecConfig) -> dict[str, Any]:
        values = dotted(plain(CodecConfig()))
        for field in dataclasses.fields(settings.codec_part().config):  # a user's class may grow
            default = field.default_factory() if callable(field.default_factory) else field.default
            if default is not dataclasses.MISSING:
                values[f"model.{field.name}"] = to_jsonable_python(default)
        return values

    def example_seconds(self, settings: CodecConfig) -> float:
        return settings.data.seconds

    def check_stores(
        self, settings: CodecConfig, train: Sequence[Store], scored: Sequence[Store]
    ) -> None:
        for store in (*train, *scored):
            check_store(store, settings)
        if SCORES[settings.score].kind == "stereo" and not settings.is_stereo():
            raise UserError(
                f"The score is {settings.score}, but the codec is mono. Choose another."
            )
        if scored:
            choose_metrics([settings.score])  # which refuses one whose extra is not installed

    def with_tracks(
        self, settings: CodecConfig, start: Start, train: Sequence[Store], saved: Mapping[str, Any]
    ) -> tuple[CodecConfig, dict[str, Any]]:
        return with_tracks(settings, start.origin, train, saved)

    def fetch_pretrained(self, settings: CodecConfig) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, part in settings.loss_parts().items():
            if digest := part.module_class.fetch_pretrained(part.config):
                found[f"teachers.{name}"] = digest
            if part.name == "teacher":  # which goes by its digest alone, so that it may move
                section = {key: value for key, value in part.section().items() if key != "model"}
                found[f"loss.{name}"] = {"weight": settings.loss_weights()[name]} | section
        return found

    def find_start(
        self, settings: CodecConfig, init: Init, earlier: Checkpoint | None
    ) -> tuple[CodecConfig, Start]:
        settings, origin, weights = find_start(settings, init, earlier)
        definition: dict[str, Any] = {"--init": origin and origin.digest}
        if settings.model["type"] == new_decoder.TYPE:  # whose original may move
            definition |= {f"model.{key}": None for key in new_decoder.PLACE}
        return settings, Start(origin, weights, definition)

    def optimizers(
        self, settings: CodecConfig, start: Start
    ) -> dict[str, tuple[OptimizerConfig, int]]:
        first_steps = settings.first_steps(start.origin).items()
        return {name: (settings.optimizer.of(name), first) for name, first in first_steps}

    def build(self, task_class: Any, settings: CodecConfig, context: Context, start: Start) -> Any:
        return task_class(settings, context, start)

    def branch_state(self, task: Any, parent: Checkpoint) -> State:
        return branch_state(task.config, task.state(), parent)

    def check_export(self, settings: CodecConfig, start: Start, run: Path) -> None:
        if settings.model["type"] == "dac":
            check_destination(run / _EXPORT, "dac", Outputs(), start.origin)

    def export(self, settings: CodecConfig, checkpoint: Path, run: Path) -> None:
        if settings.model["type"] == "dac":
            export(load_weights(checkpoint), run / _EXPORT, "dac", Outputs())
            say(f"Exported it to {run / _EXPORT}.")

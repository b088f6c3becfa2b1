"""A request to train, and the checks that it can be given before any task is built."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.config.loading import Config
from hvdac.engine import checkpoints
from hvdac.engine.run import TEST_SCORES, refuse_added_settings
from hvdac.runs.branch import Branch, find_branch
from hvdac.store.store import Store
from hvdac.tasks.context import Init
from hvdac.tasks.hooks import BuiltInTask, ChecksStores, FineTunes
from hvdac.util.credentials import holds_secret
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs, begins_with
from hvdac.util.settings import dotted, plain
from hvdac.workflows.common import PathLike, model_name

_BATCH_HOURS = 2


class Request(NamedTuple):
    """The paths of a call to `train`."""

    train: Sequence[Path]
    out: Path
    valid: Path | None
    test: Path | None
    init: str | None  # a path, or a model's name
    partial_init: bool
    branch: Path | None
    checkpoint: str

    @classmethod
    def of(
        cls,
        train: PathLike | Sequence[PathLike],
        out: PathLike,
        valid: PathLike | None = None,
        test: PathLike | None = None,
        init: PathLike | None = None,
        partial_init: bool = False,
        branch: PathLike | None = None,
        checkpoint: str | int = "latest",
    ) -> "Request":
        stores = [train] if isinstance(train, str | os.PathLike) else train
        if not stores:
            raise UserError("There is nothing to train on. Give at least one store.")
        if partial_init and init is None:
            raise UserError("--partial-init loads part of the weights of --init. Give --init too.")
        if checkpoint != "latest" and branch is None:
            raise UserError(
                "--checkpoint chooses among the checkpoints of --branch. Give --branch too, or "
                "give --init the checkpoint's own file."
            )
        return cls(
            [Path(store) for store in stores],
            Path(out),
            None if valid is None else Path(valid),
            None if test is None else Path(test),
            None if init is None else model_name(init),
            partial_init,
            None if branch is None else Path(branch),
            str(checkpoint),
        )

    def scored(self) -> list[Path]:
        return [path for path in (self.valid, self.test) if path]


def check_request(
    config: Config, request: Request, cluster: Cluster, ranks: int
) -> tuple[Config, Any, Branch]:
    """Refuses what it can without building the task, as it would be refused on so many ranks.

    Returns the config with the architecture of --init, the start that the task has planned, and
    the run's place among its branches.
    """
    check_batch(config, ranks)
    if config.schedule.patience and not request.valid:
        raise UserError("Early stopping counts validations. Give a store to --valid.")
    on_rank_zero(cluster, lambda: _check_no_secret(config, request.out))
    if request.test:
        scores, is_own = request.out / TEST_SCORES, begins_with(rb'\{\n "step": ')
        on_rank_zero(cluster, lambda: Outputs().check_in_run(scores, "a test's scores", is_own))
    task_class, asked, start = config.task_class, config, None
    branch = find_branch(request.branch, request.checkpoint, request.out, config.task, cluster)
    if issubclass(task_class, FineTunes):
        init = Init(request.init, request.partial_init, dict(config.overridden))
        start = task_class.plan_start(config.settings, init, request.out, branch.parent, cluster)
        config = replace(config, settings=start.config)
        if request.test:
            on_rank_zero(cluster, lambda: task_class.check_export(start, request.out))
    elif request.init is not None:
        raise UserError(f"--init takes a codec, but the task is {config.task}. Leave it out.")
    if branch.parent:
        _check_branch(config, asked, start, branch)
    if issubclass(task_class, BuiltInTask):
        on_rank_zero(cluster, lambda: _check_optimizer_of_resume(config, request.out))
    with ExitStack() as opened:
        train = [opened.enter_context(Store(path)) for path in request.train]
        scored = [opened.enter_context(Store(path)) for path in request.scored()]
        if issubclass(task_class, ChecksStores):
            task_class.check_stores(config.settings, train, scored)
    return config, start, branch


def _check_no_secret(config: Config, run: Path) -> None:
    """Refuses a new run whose settings hold a secret, which its checkpoints would keep."""
    for key, value in dotted(config.definition()).items():
        if holds_secret(key, value) and not checkpoints.peek(run):
            raise UserError(
                f"{key} holds a password, key or token, and a run keeps its settings in every "
                "checkpoint. Have your class read it from an environment variable instead."
            )


def _check_branch(config: Config, asked: Config, start: Any, branch: Branch) -> None:
    """`asked` is the config before a fine-tuned parent's architecture has replaced its own."""
    if issubclass(config.task_class, BuiltInTask):
        definition = dotted(config.definition()) | (start.definition if start else {})
        overridden = dotted(asked.overridden)
        definition |= {k: v for k, v in dotted(asked.definition()).items() if k in overridden}
        branch.refuse_changes(
            definition, default_settings(config), config.task_class.fixed_in_branch
        )
    if config.schedule.steps:
        branch.check_length(config.schedule.steps)
    elif branch.first_position(config.stream.batch_size):
        raise UserError(
            "With another batch size, a branch's steps make no whole epochs. Give --steps."
        )


def _check_optimizer_of_resume(config: Config, run: Path) -> None:
    if (begun := checkpoints.peek(run)) and begun.definition.get("task") == config.task:
        given = dotted({"optimizer": config.definition()["optimizer"]})
        refuse_added_settings(run, begun, given, default_settings(config))


def default_settings(config: Config) -> dict[str, Any]:
    """Returns the values of the settings that a run of an earlier release may lack."""
    if not issubclass(task_class := config.task_class, BuiltInTask):
        return {}
    return dotted(plain(config.task_class.Config())) | dict(task_class.earlier_defaults)


def check_batch(config: Config, ranks: int) -> None:
    if issubclass(config.task_class, BuiltInTask):
        data = getattr(config.settings, "data", None)  # the recogniser takes whole utterances
        hours = config.stream.batch_size * (data.seconds if data else 1) / 3600
        if hours > _BATCH_HOURS * ranks:
            raise UserError(
                f"A batch would hold about {hours:,.0f} hours of audio, and the limit is "
                f"{_BATCH_HOURS} for each rank. Lower --batch-size or data.seconds."
            )
    if (size := config.stream.batch_size) < ranks:
        raise UserError(
            f"The batch of {size} is the whole job's, and leaves some of the {ranks} ranks no "
            f"example. Start {size} ranks or fewer, or raise --batch-size."
        )

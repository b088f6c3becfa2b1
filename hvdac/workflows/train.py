"""Trains a task: joins a config, stores and a cluster into a run."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hvdac.config.loading import ConfigSource, load_config
from hvdac.engine.services import named_tracker
from hvdac.engine.trackers import Tracker
from hvdac.engine.trainer import Outcome
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.runs.training import build_task, score_and_export, train_task
from hvdac.torchkit.compute import explaining_out_of_memory
from hvdac.util.errors import UserError
from hvdac.workflows.common import PathLike, model_name, workflow


def train(
    config: ConfigSource,
    *,
    train: PathLike | Sequence[PathLike],
    out: PathLike,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    init: PathLike | None = None,
    partial_init: bool = False,
    branch: PathLike | None = None,
    checkpoint: str | int = "latest",
    allow_overlap: bool = False,
    profile: bool = False,
    trackers: Sequence[str | Tracker] = (),
    tracker_audio: bool = False,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Outcome:
    """Trains in the folder `out`, or resumes the run that is there, as `hvdac train` does.

    Args:
        config: A preset's name, a YAML file, or a mapping with the keys of such a file.
        train: The store to train on, or several.
        out: The run's folder.
        valid: The store on which checkpoints are ranked.
        test: A store on which the best checkpoint is scored when the run finishes.
        init: The weights to fine-tune: anything that `load` takes.
        partial_init: Keeps the config's architecture, and loads only the weights that fit it.
        branch: A run to carry on from, with its optimizers, discriminator and step.
        checkpoint: Which of that run's checkpoints: "latest", "best", a step or a milestone.
        allow_overlap: Accepts a `valid` or `test` store that has some of the training audio.
        profile: Writes a torch trace of a few steps into `out`.
        trackers: Where metrics go besides TensorBoard: "wandb", "mlflow", or any `Tracker`.
        tracker_audio: Also sends "wandb" the validation clips and transcripts.
        overrides: Settings as "KEY=VALUE", as for --set.
        **settings: Any top-level key of the config, such as `steps=100` or `loss={"stft": 1}`.

    Returns:
        The run's `step`, and whether it is `finished`. After Ctrl-C it has saved, and is not.
    """
    with workflow(horovod=True) as cluster, ExitStack() as stores:
        request = Request(
            [Path(one) for one in ([train] if isinstance(train, str | os.PathLike) else train)],
            Path(out),
            None if valid is None else Path(valid),
            None if test is None else Path(test),
            None if init is None else model_name(init),
            partial_init,
            None if branch is None else Path(branch),
            str(checkpoint),
            allow_overlap,
        )
        if isinstance(settings.get("freeze"), str):
            settings["freeze"] = [settings["freeze"]]
        loaded = load_config(config, overrides, **settings)
        trackers = [trackers] if isinstance(trackers, str) else trackers
        if tracker_audio and "wandb" not in trackers:
            raise UserError("--tracker-audio is for Weights & Biases. Give --tracker wandb too.")
        own = [named_tracker(x, tracker_audio) if isinstance(x, str) else x for x in trackers]
        plan = plan_run(loaded, request, cluster, cluster.size, stores)
        share = -(-loaded.stream.batch_size // cluster.size)
        with explaining_out_of_memory(min(loaded.compute.micro_batch or share, share)):
            task = build_task(plan)
            plan = plan.without_arrays()  # which the task has taken
            outcome = train_task(plan, task, own, profile)
            del task  # frees its device's memory
            if outcome.finished and plan.test:
                score_and_export(plan)
        return outcome

"""The trackers for Weights & Biases and MLflow. Each library's own variables configure it.

A tracked run's id is kept in the run's folder, so that a resume continues the same one.
"""

import importlib.util
import json
import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hvdac.engine.task import Audio
from hvdac.engine.trackers import Tracker
from hvdac.util.errors import UserError
from hvdac.util.files import write_json


class WeightsAndBiases:
    """Logs numbers, clips and text to the project WANDB_PROJECT, or else to `hvdac`."""

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "hvdac"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=_remembered_id(folder / "wandb.json", lambda: secrets.token_hex(8)),
            resume="allow",
            dir=folder,
            config=dict(definition),
            settings=wandb.Settings(console="off"),
        )
        # W&B's own step only rises, and a resume goes back to its checkpoint's.
        self._run.define_metric("*", step_metric="step")

    def log(
        self, step: int, numbers: Mapping[str, float], samples: Mapping[str, Audio | str]
    ) -> None:
        import wandb

        media = {
            name: wandb.Audio(one.samples, one.sample_rate) if isinstance(one, Audio) else one
            for name, one in samples.items()
        }
        self._run.log({"step": step, **numbers, **media})

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class MLflow:
    """Logs numbers to the experiment MLFLOW_EXPERIMENT_NAME, or else to `hvdac`."""

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()

        def create() -> str:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "hvdac")
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            run_id: str = client.create_run(experiment, run_name=folder.resolve().name).info.run_id
            params = [mlflow.entities.Param(k, json.dumps(v)[:6000]) for k, v in definition.items()]
            client.log_batch(run_id, params=params)
            return run_id

        self._id = _remembered_id(folder / "mlflow.json", create)
        client.update_run(self._id, "RUNNING")

    def log(
        self, step: int, numbers: Mapping[str, float], samples: Mapping[str, Audio | str]
    ) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(k, v, now, step) for k, v in numbers.items()])

    def close(self, state: str) -> None:
        statuses = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
        self._client.set_terminated(self._id, statuses[state])


_SERVICES: dict[str, tuple[Callable[[], Tracker], str]] = {
    "wandb": (WeightsAndBiases, "'wandb==0.25.0'"),
    "mlflow": (MLflow, "mlflow-skinny"),
}


def named_tracker(name: str) -> Tracker:
    """Returns a built-in tracker, if its library is installed."""
    if name not in _SERVICES:
        raise UserError(f"There is no tracker {name!r}. Choose from: {', '.join(_SERVICES)}.")
    make, package = _SERVICES[name]
    found = importlib.util.find_spec(name)
    if not (found and found.origin):  # W&B leaves folders of its own name, which are no package
        # audiotools, which the `dac` package needs, holds protobuf back.
        raise UserError(f"{name} is not installed. Run `pip install {package} 'protobuf<3.20'`.")
    return make()


def _remembered_id(path: Path, create: Callable[[], str]) -> str:
    if not path.exists():
        write_json(path, {"id": create()})
    try:
        return str(json.loads(path.read_bytes())["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it, to be tracked as a new run.") from error

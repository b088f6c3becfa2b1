"""The trackers for Weights & Biases and MLflow. Each library's own variables configure it.

They are sent numbers and settings, and nothing that tells of the machine. A tracked run's id is
kept in the run's folder, so that a resume continues the same one.
"""

import importlib.util
import json
import os
import re
import secrets
import time
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from hvdac.engine.task import Audio
from hvdac.engine.trackers import Tracker
from hvdac.util.credentials import MASK, holds_secret
from hvdac.util.errors import UserError
from hvdac.util.files import write_json

# These turn off what W&B's client sends by itself. A variable that the user has set still wins.
_QUIET_WANDB = {
    "host": "",
    "program": "hvdac",  # in place of its path
    "console": "off",  # hvdac's messages name files
    "disable_git": True,  # the remote and the commit
    "save_code": False,
    "x_disable_meta": True,  # the command line, the folders, the user's email and Slurm's variables
    "x_disable_machine_info": True,
    "x_disable_stats": True,  # some of which are named after paths
    "x_save_requirements": False,
    "label_disable": True,  # which it would read from the program's text
}


class WeightsAndBiases:
    """Logs to the project WANDB_PROJECT, or else to `hvdac`. Clips and text need `with_samples`."""

    def __init__(self, with_samples: bool) -> None:
        self._with_samples = with_samples

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # tracebacks, to a third party
        import wandb

        variables = {key: f"WANDB_{key.removeprefix('x').upper()}" for key in _QUIET_WANDB}
        quiet: Any = {k: v for k, v in _QUIET_WANDB.items() if variables[k] not in os.environ}
        if not (record := folder / "wandb.json").exists():
            write_json(record, {"id": secrets.token_hex(8)})
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "hvdac"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=_remembered(record)["id"],
            resume="allow",
            reinit="create_new",  # the host program may have a run of its own
            dir=folder,
            config=_shareable("", dict(definition)),
            settings=wandb.Settings(**quiet),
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
            if self._with_samples
        }
        self._run.log({"step": step, **numbers, **media})

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class MLflow:
    """Logs numbers to the experiment MLFLOW_EXPERIMENT_NAME, or else to `hvdac`."""

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # and its password
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # or it refuses a local folder
        import mlflow

        # MLflow's own default is an SQLite file, which needs packages that its client lacks.
        record, local = folder / "mlflow.json", None
        if not mlflow.is_tracking_uri_set():  # a resume may have another working directory
            local = _remembered(record).get("folder", Path("mlruns").absolute().as_uri())
        self._client = client = mlflow.MlflowClient(local)
        if earlier := _remembered(record).get("id"):
            try:
                client.update_run(earlier, "RUNNING")
                self._id = earlier
                return
            except mlflow.MlflowException as error:  # it may have been tracked elsewhere until now
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "hvdac")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        run_id = client.create_run(experiment, run_name=folder.resolve().name).info.run_id
        settings = _shareable("", dict(definition)).items()
        params = [mlflow.entities.Param(_param(k), json.dumps(v)[:6000]) for k, v in settings]
        client.log_batch(run_id, params=params)
        self._id = run_id
        write_json(record, {"id": self._id} | ({"folder": local} if local else {}))

    def log(
        self, step: int, numbers: Mapping[str, float], samples: Mapping[str, Audio | str]
    ) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        is_folder = urlparse(self._client.tracking_uri).scheme in ("", "file")
        names = {key: _metric_name(key, numbers if is_folder else ()) for key in numbers}
        metrics = [Metric(names[key], value, now, step) for key, value in numbers.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, state: str) -> None:
        statuses = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
        self._client.set_terminated(self._id, statuses[state])


_PACKAGES = {"wandb": "'wandb==0.25.0'", "mlflow": "mlflow-skinny"}


def named_tracker(name: str, with_samples: bool = False) -> Tracker:
    """Returns a built-in tracker, if its library is installed."""
    if name not in _PACKAGES:
        raise UserError(f"There is no tracker {name!r}. Choose from: {', '.join(_PACKAGES)}.")
    package = _PACKAGES[name]
    found = importlib.util.find_spec(name)
    if not (found and found.origin):  # W&B leaves folders of its own name, which are no package
        # audiotools, which the `dac` package needs, holds protobuf back.
        raise UserError(f"{name} is not installed. Run `pip install {package} 'protobuf<3.20'`.")
    return WeightsAndBiases(with_samples) if name == "wandb" else MLflow()


def _shareable(key: str, value: Any) -> Any:
    """Returns settings with no secret, and with only the last part of each path or address."""
    if isinstance(value, dict):
        return {name: _shareable(f"{key}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(key, inner) for inner in value]
    if holds_secret(key, value):
        return MASK
    if isinstance(value, str) and "/" in value:
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value) and not os.path.exists(value)
        return (
            value if is_hub_name else re.sub(r"^\w+://[^/]*", "", value).rstrip("/").split("/")[-1]
        )
    return value


def _metric_name(key: str, files: Container[str]) -> str:
    """Returns a metric's name in the characters that MLflow takes.

    In a folder each metric is one of the `files`, so beside `loss`, `loss/mel` becomes `loss.mel`.
    """
    parts = key.split("/")
    depth = next((n for n in range(1, len(parts)) if "/".join(parts[:n]) in files), len(parts))
    return ".".join(["/".join(map(_param, parts[:depth])), *map(_param, parts[depth:])])


def _param(key: str) -> str:
    """Returns a setting's key in the characters that MLflow takes, as a group's name may not be."""
    return re.sub(r"[^\w. :-]", "_", key)[:250]


def _remembered(path: Path) -> dict[str, str]:
    """Returns the record of a tracked run, which has its "id", or {} if there is none."""
    if not path.exists():
        return {}
    try:
        record = dict(json.loads(path.read_bytes()))
        return record | {"id": str(record["id"])}
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it, to be tracked as a new run.") from error

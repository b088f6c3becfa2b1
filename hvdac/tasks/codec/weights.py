"""A trained generator: read from a run or a `dac` weights file, and written as the latter."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from dac import DAC

from hvdac.engine import checkpoints
from hvdac.errors import UserError
from hvdac.files import atomic
from hvdac.settings import parse, plain
from hvdac.tasks.codec.config import Model

_PREFIX = "generator/"


def load(source: Path, checkpoint: str = "latest") -> DAC:
    """Strictly, and without running code from the file, as `DAC.load` might."""
    if source.is_dir():
        source = checkpoints.Checkpoints(source).find(checkpoint).path
    elif checkpoint != "latest":
        raise UserError(f"{source} is not a run's folder. Leave --checkpoint out.")
    if source.suffix == ".safetensors":
        state = checkpoints.read(source).state
        arguments = state.get("model")
        weights = {
            name.removeprefix(_PREFIX): torch.from_numpy(value)
            for name, value in state.items()
            if name.startswith(_PREFIX)
        }
    else:
        arguments, weights = _read_dac(source)
    if not isinstance(arguments, dict) or not weights:
        raise UserError(f"{source} holds no codec. Give a codec's run or a `dac` weights file.")
    arguments.pop("quantizer_dropout", None)  # a setting of training, and not of the weights
    model = DAC(**plain(parse(Model, arguments, source)))
    try:
        model.load_state_dict(weights, strict=True)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(
            f"{source}: the weights do not fit the model described ({cause}). Save it again."
        ) from error
    return model.eval()


def _read_dac(path: Path) -> tuple[Any, Any]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's folder or a `dac` weights file.")
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        return saved["metadata"]["kwargs"], saved["state_dict"]
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
    ) as error:
        raise UserError(
            f"{path} is not a plain `dac` weights file, and hvdac never runs code from a file. If "
            "you trust it, load it with dac.DAC.load and save it with package=False."
        ) from error


def save_dac(model: DAC, path: Path) -> None:
    arguments = {name: getattr(model, name) for name in Model.__dataclass_fields__}
    packed = io.BytesIO()  # torch's own writer does not tell a full disk from any other fault
    torch.save({"state_dict": model.state_dict(), "metadata": {"kwargs": arguments}}, packed)
    with atomic(path) as aside:
        aside.write_bytes(packed.getbuffer())

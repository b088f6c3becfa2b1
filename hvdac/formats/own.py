"""hvdac's own model file: one safetensors file that holds any codec. docs/formats.md has it."""

import json
from pathlib import Path

import safetensors
import safetensors.torch

from hvdac.audio.loudness import as_rule
from hvdac.engine.checkpoints import digest
from hvdac.formats.common import Model
from hvdac.torchkit.arrays import to_numpy
from hvdac.util.errors import UserError

_FORMAT = 1
_KEY = "hvdac_model"


def locate(path: Path) -> Path | None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return path if _KEY in (file.metadata() or {}) else None
    except (OSError, safetensors.SafetensorError):
        return None


def is_export(path: Path) -> bool:
    """Tells a file that is as hvdac wrote it from one that has been changed since."""
    try:
        return bool(locate(path) and read(path))
    except UserError:
        return False


def read(path: Path, sample_rate: int | None = None) -> Model:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()[_KEY])
        if facts["format"] > _FORMAT:
            raise UserError(f"{path} is from a later hvdac. Upgrade hvdac.")
        model = Model(facts["model"], safetensors.torch.load_file(path), as_rule(facts["loudness"]))
        if _digest(model) != facts["digest"]:
            raise ValueError("it does not match its checksum")
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or export it again.") from error
    return model


def write(model: Model, path: Path) -> None:
    facts = {"format": _FORMAT, "model": model.section, "loudness": model.loudness}
    metadata = {_KEY: json.dumps(facts | {"digest": _digest(model)})}
    tensors = {name: tensor.contiguous().clone() for name, tensor in model.tensors.items()}
    path.write_bytes(safetensors.torch.save(tensors, metadata))


def _digest(model: Model) -> str:
    arrays = {name: to_numpy(tensor) for name, tensor in model.tensors.items()}
    return digest(arrays | {"": [model.section, as_rule(model.loudness)]})

"""What the readers and writers of all formats share."""

import importlib
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hvdac.audio.loudness import UNLEVELLED, LevelRule, as_rule
from hvdac.engine.checkpoints import digest
from hvdac.formats.dac.tensors import renamed
from hvdac.torchkit.arrays import to_numpy
from hvdac.util.errors import UserError
from hvdac.util.files import LFS_POINTER, is_lfs_pointer

NOTES = "hvdac.json"  # beside a config.json whose own loader takes no other key


class Model(NamedTuple):
    """A codec as a file describes it."""

    section: dict[str, Any]  # the `model` section of a config
    tensors: dict[str, Tensor]  # by hvdac's names
    loudness: LevelRule


class Reloaded(NamedTuple):
    """An export, as its owner's code runs it. The shapes are those of `Codec`."""

    encode: Callable[[Tensor], Tensor]  # takes audio of any length
    decode: Callable[[Tensor], Tensor]


def read_json(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Fetch it again.") from error


def read_tensors(folder: Path, *names: str) -> dict[str, Tensor]:
    """Reads the first of these files of weights that exists, without running any code from it."""
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder} has no {names[0]}. Fetch the model's weights too.")
    with path.open("rb") as file:
        if is_lfs_pointer(file.read(40)):
            raise UserError(f"{path} holds no weights: {LFS_POINTER}.")
    try:
        if path.suffix == ".safetensors":
            return renamed(safetensors.torch.load_file(path))
        return renamed(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # what a damaged pickle raises has no common type
        cause = "is damaged. Fetch it again"
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = "holds objects that only code could rebuild. Save only the state_dict"
        raise UserError(f"{path} {cause}.") from error


def noted_loudness(notes: dict[str, Any], origin: object) -> LevelRule:
    """Returns the rule that an export has noted. The owners of these formats level nothing."""
    try:
        return as_rule(notes.get("loudness", UNLEVELLED))
    except (ValueError, TypeError) as error:
        raise UserError(f"{origin} has no valid loudness. Export the model again.") from error


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    """Returns the digest by which an exported file is known to be as hvdac wrote it."""
    return digest({name: to_numpy(tensor) for name, tensor in tensors.items()})


def is_as_exported(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Tells an export from weights that were since saved under its notes. 0.2.0 noted no digest."""
    return bool(notes) and notes.get("digest") in (None, digest_of(tensors))


def import_owner(name: str) -> Any:
    """Imports the package that owns a format, which is an extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"This needs {name} ({error}). Run `pip install {name}`.") from error

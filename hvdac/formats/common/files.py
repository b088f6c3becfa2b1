"""Reads the files that formats are made of, without running any code from them."""

import importlib
import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hvdac.engine.checkpoints import digest
from hvdac.torchkit.arrays import to_numpy
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import LFS_POINTER, is_lfs_pointer

NOTES = "hvdac.json"  # beside a config.json whose own loader takes no other key
# The names of torch's newer weight norm, and those of the older, which hvdac has.
PARAMETRIZED = {
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


def read_json(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Fetch it again.") from error


def read_saved(path: Path) -> dict[str, Any]:
    """Returns a file's entries, with its tensors under "state_dict" unless it has another layout.

    The entries of a safetensors file are its metadata. Tensors are mapped, and not yet read.
    """
    with path.open("rb") as file:  # a file that we may not read is not a damaged one
        if is_lfs_pointer(file.read(40)):
            raise UserError(f"{path} holds no weights: {LFS_POINTER}.")
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return (file.metadata() or {}) | {"state_dict": safetensors.torch.load_file(path)}
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # what a damaged pickle raises has no common type
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds objects that only code could rebuild, and hvdac never runs code "
                "from a file. If you trust it, load it yourself and save only the state_dict."
            ) from error
        raise UserError(
            f"{path} is not a whole file of weights. Check the path, or fetch it again."
        ) from error
    if not isinstance(saved, dict):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a model's weights.")
    return saved if isinstance(saved.get("state_dict"), dict) else saved | {"state_dict": saved}


def tensor_names(path: Path) -> list[str]:
    """Returns the names of a file's tensors. A folder or a file that cannot be read has none."""
    try:
        return list(map(str, read_saved(path)["state_dict"])) if path.is_file() else []
    except UserError:  # the last format to be tried says what is wrong with it
        return []


def read_tensors(folder: Path, *names: str) -> dict[str, Tensor]:
    """Reads the first of these files of weights that exists."""
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder} has no {names[0]}. Fetch the model's weights too.")
    return renamed(read_saved(path)["state_dict"])


def renamed(tensors: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns copies of the tensors in fp32, with the older names of weight norm."""
    found = {}
    for key, value in tensors.items():
        name = str(key)
        for new, old in PARAMETRIZED.items():
            name = name.replace(new, old)
        is_tensor = isinstance(value, Tensor)
        found[name] = value.detach().to(torch.float32, copy=True) if is_tensor else value
    return found


def save_torch(values: Any, path: Path) -> None:
    packed = io.BytesIO()  # torch's own writer does not tell a full disk from any other fault
    torch.save(values, packed)
    path.write_bytes(packed.getbuffer())


def shapes(tensors: Mapping[str, Tensor], pattern: str, first: int) -> list[torch.Size]:
    """Returns the shapes of the tensors that a pattern names, with numbers from `first` on."""
    found: list[torch.Size] = []
    while (name := pattern.format(first + len(found))) in tensors:
        found.append(tensors[name].shape)
    return found


def strides(tensors: Mapping[str, Tensor], pattern: str, first: int) -> tuple[int, ...]:
    """Returns the strides of such a series of layers. Each one's kernel is twice its stride."""
    return tuple(shape[2] // 2 for shape in shapes(tensors, pattern, first))


def assumed_rate(path: Path, rate: int | None, config: str | None = None) -> int:
    """Returns the caller's `rate` for a file that states none, as a `config` beside it would."""
    if rate is None:
        cure = f"Put its {config} beside it, or give" if config else "Give"
        raise UserError(
            f"{path} does not state its sample rate. {cure} the file to --init, which uses the "
            f"config's rate, or run `hvdac export {path} --sample-rate HZ --out NEW.pth`."
        )
    say(f"{path} does not state its sample rate, so it is taken to be {rate} Hz.")
    return rate


def digest_of(tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None = None) -> str:
    """Hashes tensors, and any settings with them."""
    return digest(
        {name: to_numpy(tensor) for name, tensor in tensors.items()} | {**(settings or {})}
    )


def is_as_exported(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    """Tells an export from weights that were since saved under its notes, if they have a digest."""
    return bool(notes) and notes.get("digest") in (None, digest_of(tensors))


def import_owner(name: str) -> Any:
    """Imports the package that owns a format, which is an extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"This needs {name} ({error}). Run `pip install {name}`.") from error

"""Reads and writes the files of `dac.DAC.save`.

Reading avoids `DAC.load`, which would run code from a file and overlook missing weights.
"""

import collections
import dataclasses
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdac.audio.loudness import LevelRule
from hvdac.formats.common import Reloaded, digest_of, is_as_exported
from hvdac.formats.dac.tensors import Saved, prefixes, renamed, save_torch
from hvdac.models.conv.config import RvqConfig
from hvdac.models.dac.model import DacConfig
from hvdac.util.errors import UserError
from hvdac.util.settings import plain

OWNER, BOTTLENECK, FILES = "the `dac` package", RvqConfig, ()
_PACKAGED = "/DAC/DAC.pth"


def read(path: Path) -> Saved:
    """Reads a file of `DAC.save`, with or without `package`, or any state_dict that torch saved."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if name := next((n for n in archive.namelist() if n.endswith(_PACKAGED)), None):
                    model = _Unpacker(archive, name).load()
                    return Saved(_arguments(model.state), renamed(_parameters(model)))
        saved = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # what a damaged pickle raises has no common type
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds objects that only code could rebuild, and hvdac never runs code "
                "from a file. If you trust it, load it yourself and save only the DAC's state_dict."
            ) from error
        raise UserError(
            f"{path} is not a whole file of torch weights. Check the path, or fetch it again."
        ) from error
    if not isinstance(saved, dict):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a model's weights.")
    metadata = _section(saved, "metadata")
    loudness = _section(metadata, "hvdac").get("loudness")
    return Saved(_arguments(_section(metadata, "kwargs")), _state_dict(saved), loudness)


def locate(path: Path) -> Path | None:
    return path if path.is_file() else None


def is_export(path: Path) -> bool:
    """Tells a file that hvdac wrote from one of the package, or of a training script."""
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        return len(saved) == 2 and is_as_exported(saved["metadata"]["hvdac"], saved["state_dict"])
    except Exception:  # what a damaged pickle raises has no common type
        return False


def to_arguments(config: RvqConfig) -> DacConfig:
    own = {field.name: getattr(config, field.name) for field in dataclasses.fields(DacConfig)}
    return DacConfig(**own)


def to_settings(arguments: DacConfig) -> dict[str, Any]:
    return plain(arguments.as_rvq())


def write(config: DacConfig, tensors: dict[str, Tensor], loudness: LevelRule, path: Path) -> None:
    notes = {"loudness": loudness, "digest": digest_of(tensors)}
    metadata = {"kwargs": plain(config), "hvdac": notes}
    save_torch({"state_dict": tensors, "metadata": metadata}, path)


def reload(path: Path, arguments: DacConfig) -> Reloaded:
    import dac

    model = dac.DAC.load(path, strict=True).eval()
    return Reloaded(
        lambda audio: model.encode(model.preprocess(audio, None))[1],
        lambda codes: model.decode(model.quantizer.from_codes(codes)[0]),
    )


def _section(values: dict[Any, Any], key: str) -> dict[Any, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}


def _state_dict(saved: dict[Any, Any]) -> dict[str, Tensor]:
    """Returns the tensors, which a training script may have put under a key of its own."""
    if "state_dict" in saved:
        return renamed(_section(saved, "state_dict"))
    sections = {key: renamed(_section(saved, key)) for key in saved}
    nested = {
        f"{key}.{name}": tensor
        for key, tensors in sections.items()
        if prefixes(tensors)
        for name, tensor in tensors.items()
    }
    return nested or renamed(saved)


def _arguments(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that shape the weights. `DAC.load` overlooks any others too."""
    return {one.name: saved[one.name] for one in dataclasses.fields(DacConfig) if one.name in saved}


class _Inert:
    """Stands in for every class and function that a packaged model names."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = __init__  # how a pickle fills a container

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpacker(pickle.Unpickler):
    """Takes the tensors out of a torch.package, which `DAC.save` writes by default."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._root = archive, name.removesuffix(_PACKAGED)

    def find_class(self, module: str, name: str) -> Any:
        return {
            "OrderedDict": collections.OrderedDict,
            "FloatStorage": torch.float32,
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "_rebuild_tensor_v2": lambda flat, offset, shape, strides, *_: flat.as_strided(
                shape, strides, offset
            ),
        }.get(name, _Inert)

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, *_ = saved
        data = bytearray(self._archive.read(f"{self._root}/.data/{key}.storage"))
        return torch.frombuffer(data, dtype=dtype)


def _parameters(module: _Inert, prefix: str = "") -> dict[str, Tensor]:
    own = module.state["_parameters"]
    found = {prefix + name: tensor for name, tensor in own.items() if tensor is not None}
    for name, child in module.state["_modules"].items():
        found |= _parameters(child, f"{prefix}{name}.")
    return found

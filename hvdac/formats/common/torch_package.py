"""Takes a DAC out of a torch.package, which `DAC.save` writes by default, and runs none of it."""

import collections
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdac.util.errors import UserError

_PACKAGED = "/DAC/DAC.pth"


def read(path: Path) -> dict[str, Any] | None:
    """Returns what `DAC.save` would have written with no package, or None for any other file."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if not (name := next((n for n in archive.namelist() if n.endswith(_PACKAGED)), None)):
                return None
            model = _Unpacker(archive, name).load()
        return {"state_dict": _parameters(model), "metadata": {"kwargs": model.state}}
    except Exception as error:  # what a damaged pickle raises has no common type
        raise UserError(f"{path} is not a whole file of weights. Fetch it again.") from error


class _Inert:
    """Stands in for every class and function that a packaged model names."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = __init__  # how a pickle fills a container

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpacker(pickle.Unpickler):
    """Rebuilds tensors and their containers, and nothing else."""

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

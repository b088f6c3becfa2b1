"""The files of `dac.DAC.save`. `DAC.load` would run code from one, and overlook missing weights."""

import collections
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdac.tasks.codec.config import Model
from hvdac.util.errors import UserError
from hvdac.util.settings import plain

_PACKAGED = "/DAC/DAC.pth"


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments of `dac.DAC`, and its state_dict."""
    path.open("rb").close()  # a file that we may not read is not a damaged one
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if name := next((n for n in archive.namelist() if n.endswith(_PACKAGED)), None):
                    model = _Unpacker(archive, name).load()
                    return _arguments(model.state), _parameters(model)
        saved = torch.load(path, "cpu", weights_only=True)
        return _arguments(saved["metadata"]["kwargs"]), dict(saved["state_dict"])
    except Exception as error:  # what a damaged pickle raises has no common type
        raise UserError(
            f"{path} is not a whole `dac` weights file, or holds objects that only code could "
            "rebuild, and hvdac never runs code from a file. Fetch it again; or, if you trust it, "
            "load it with dac.DAC.load and save it with package=False."
        ) from error


def _arguments(saved: dict[str, Any]) -> dict[str, Any]:
    """Those that shape the weights. A file may have others, which `DAC.load` overlooks too."""
    return {key: saved[key] for key in Model.__dataclass_fields__ if key in saved}


def write(model: Model, tensors: dict[str, Tensor], path: Path) -> None:
    packed = io.BytesIO()  # torch's own writer does not tell a full disk from any other fault
    torch.save({"state_dict": tensors, "metadata": {"kwargs": plain(model)}}, packed)
    path.write_bytes(packed.getbuffer())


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

"""Finds the class that a config names as `module:Class`.

Importing a module runs its code. So a module is imported only within `importing_from`, while a
file that the user has named is being read. A name from a checkpoint is only ever looked up among
the modules that are already imported.
"""

import filecmp
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from hvdac.util import host

CLASS_NAME = re.compile(r"(\w[\w.]*):(\w+)")
_folders: ContextVar[Sequence[Path] | None] = ContextVar("folders", default=None)


@contextmanager
def importing_from(folders: Sequence[Path]) -> Iterator[None]:
    """Lets `find_class` import modules, from the environment or else from these folders."""
    token = _folders.set(folders)
    try:
        yield
    finally:
        _folders.reset(token)


def import_module(name: str, folders: Sequence[Path]) -> ModuleType:
    """Imports a module that the user has named. Raises `ValueError` if that fails."""
    # The folders stay on the path for the whole workflow: a module may import its neighbours late.
    for folder in (str(folder.resolve()) for folder in folders):
        if folder not in sys.path:
            sys.path.append(folder)
            host.undo_later(_remove_from_path, folder)
    importlib.invalidate_caches()  # a notebook may have written the file a moment ago
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        cure = "Install what it needs"
        if f"{name}.".startswith(f"{error.name}."):
            cure = "Install it, or put it beside the config or in the working directory"
        raise ValueError(f"{name} cannot be imported ({error}). {cure}") from error
    nearby = (folder / f"{name.replace('.', '/')}.py" for folder in folders)
    meant, found = next(filter(Path.is_file, nearby), None), getattr(module, "__file__", None)
    if meant and name != "__main__" and not (found and _are_alike(meant, Path(found))):
        raise ValueError(
            f"{meant} cannot be imported, since Python already has a module {name}, from "
            f"{found or 'its standard library'}. Rename one of them"
        )
    return module


def _are_alike(meant: Path, found: Path) -> bool:
    return found.is_file() and filecmp.cmp(meant, found, shallow=False)


def find_class(name: str) -> Any:
    """Returns what `module:Class` names. Raises `ValueError` if there is no such thing."""
    module_name, _, class_name = name.partition(":")
    if (folders := _folders.get()) is not None:
        import_module(module_name, folders)
    if module_name not in sys.modules:
        raise ValueError(
            f"it was made with {name}, and hvdac never imports code because a file names it. If "
            f"you trust that code, add --trust with the run's config, or with the path of "
            f"{module_name}.py, or with that module's name. With --init, add --set "
            f"model.type={name} instead. In Python, import {module_name} first"
        )
    if (found := vars(sys.modules[module_name]).get(class_name)) is None:
        if module_name == "__main__":
            raise ValueError(
                f"{class_name} was defined in the script or notebook that trained it. Define it "
                f"here too, or run `from ... import {class_name}`, and then call hvdac.load"
            )
        raise ValueError(f"the module {module_name} has no {class_name}. Check the name")
    return found


def _remove_from_path(folder: str) -> None:
    with suppress(ValueError):
        sys.path.remove(folder)

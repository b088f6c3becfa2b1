"""Finds the class that a config names as `module:Class`.

Importing a module runs its code. So a module is imported only within `importing_from`, while a
file that the user has named is being read. A name from a checkpoint is only ever looked up among
the modules that are already imported.
"""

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
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(
            f"{name} cannot be imported ({error}). Install it, or put it beside the config or in "
            "the working directory"
        ) from error


def find_class(name: str) -> Any:
    """Returns what `module:Class` names. Raises `ValueError` if there is no such thing."""
    module_name, _, class_name = name.partition(":")
    if (folders := _folders.get()) is not None:
        import_module(module_name, folders)
    if module_name not in sys.modules:
        raise ValueError(
            f"it was made with {name}, and hvdac never imports code because a file names it. If "
            f"you trust that code, add --trust with the run's config, or with the path of "
            f"{module_name}.py, or with that module's name. With --init, name the class in the "
            f"config. In Python, import {module_name} first"
        )
    if (found := vars(sys.modules[module_name]).get(class_name)) is None:
        raise ValueError(f"the module {module_name} has no {class_name}. Check the name")
    return found


def _remove_from_path(folder: str) -> None:
    with suppress(ValueError):
        sys.path.remove(folder)

"""A run's configuration: a preset or a YAML file, with changes from the command line."""

import dataclasses
import difflib
import importlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdac.engine.schedule import Schedule
from hvdac.tasks.context import Compute, Stream
from hvdac.util.errors import UserError
from hvdac.util.settings import check_keys, merge, parse, plain, read_yaml

_PRESETS = Path(__file__).parent / "presets"
_TASKS = {"codec": "hvdac.tasks.codec.task:CodecTask", "ctc": "hvdac.tasks.ctc.task:CtcTask"}


@dataclasses.dataclass(frozen=True)
class Config:
    """The file's keys are those of the four parts, side by side."""

    task: str
    task_class: Any
    stream: Stream
    settings: Any  # the task's own Config
    schedule: Schedule
    compute: Compute

    def values(self) -> dict[str, Any]:
        return self.definition() | plain(self.schedule) | plain(self.compute)

    def definition(self) -> dict[str, Any]:
        """The values that a resume may not change."""
        return {"task": self.task} | plain(self.stream) | plain(self.settings)


def load_config(name: str, *changes: Mapping[str, Any]) -> Config:
    """Later changes win over earlier ones."""
    path = _find(name, Path())
    values = _read(path, ())
    for change in changes:
        values = _apply(values, change)
    task = str(values.pop("task", "codec"))
    task_class = _import_task(task, path)
    kinds = Stream, task_class.Config, Schedule, Compute
    keys = [key for kind in kinds for key in kind.__dataclass_fields__]
    if taken := {key for key in keys if keys.count(key) > 1}:
        raise UserError(f"{task}'s Config has the key {min(taken)}, which is hvdac's. Rename it.")
    origin = name + " with the command line's settings" * any(changes)
    check_keys(values, origin, *kinds)
    parts: list[Any] = [
        parse(kind, {k: v for k, v in values.items() if k in kind.__dataclass_fields__}, origin)
        for kind in kinds
    ]
    return Config(task, task_class, *parts)


def _find(name: str, folder: Path) -> Path:
    presets = {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}
    if name in presets:
        return presets[name]
    if (folder / name).is_file():
        return folder / name
    near = difflib.get_close_matches(name, presets, 1)
    cure = f"Did you mean {near[0]}?" if near else f"The presets are: {', '.join(presets)}."
    raise UserError(f"{folder / name} is neither a preset nor a file. {cure}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Remove one `base` key.")
    values = read_yaml(path)
    if base := values.pop("base", None):
        return _apply(_read(_find(str(base), path.parent), (*children, path.resolve())), values)
    return values


def _apply(values: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    if change.get("steps") or change.get("epochs"):  # a new length replaces either kind
        values = {key: value for key, value in values.items() if key not in ("steps", "epochs")}
    return merge(values, change)


def _import_task(task: str, config: Path) -> Any:
    if not (named := re.fullmatch(r"(\w[\w.]*):(\w+)", _TASKS.get(task, task))):
        raise UserError(f"{config}: task is {task!r}. Write {', '.join(_TASKS)} or module:Class.")
    if task not in _TASKS:
        sys.path.append(str(config.parent.resolve()))
    try:
        found = getattr(importlib.import_module(named[1]), named[2], None)
    except ImportError as error:
        cure = "Run `hvdac doctor`." if task in _TASKS else "Install it, or put it by the config."
        raise UserError(
            f"{config}: the task {task} cannot be imported ({error}). {cure}"
        ) from error
    if not dataclasses.is_dataclass(getattr(found, "Config", None)):
        raise UserError(f"{config}: {task} is no task. Name a class with a `Config` dataclass.")
    return found

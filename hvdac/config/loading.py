"""Builds a run's config from a preset or a YAML file, and the overrides that follow it."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from hvdac.engine.schedule import Schedule
from hvdac.tasks.context import Stream
from hvdac.tasks.planner import Planner
from hvdac.torchkit.compute import Compute
from hvdac.util import imports
from hvdac.util.errors import UserError
from hvdac.util.settings import (
    keys_of,
    merge,
    nested,
    parse,
    plain,
    read_yaml,
    split_override,
    unknown_key,
)

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_PRESETS = Path(__file__).parent / "presets"
_TASKS = {"codec": "hvdac.tasks.codec.task:CodecTask", "ctc": "hvdac.tasks.ctc.task:CtcTask"}


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config. In a file, the keys of its four dataclasses stand side by side."""

    task: str
    task_class: Any
    stream: Stream
    settings: Any  # an instance of the task's own `Config`
    schedule: Schedule
    compute: Compute
    overridden: Mapping[str, Any] = dataclasses.field(compare=False)  # the overrides alone
    files: Sequence[Path] = dataclasses.field(default=(), compare=False)  # that it was read from

    def values(self) -> dict[str, Any]:
        """Returns every setting."""
        return self.definition() | plain(self.schedule) | plain(self.compute)

    @property
    def planner(self) -> Planner:
        return getattr(self.task_class, "run_planner", Planner())

    def definition(self) -> dict[str, Any]:
        """Returns the settings that a resume may not change."""
        return {"task": self.task} | plain(self.stream) | plain(self.settings)


def load_config(source: ConfigSource, overrides: Sequence[str] = (), /, **values: Any) -> Config:
    """Reads a preset, a file or a mapping, then applies KEY=VALUE `overrides`, then `values`."""
    origin = "The config" if isinstance(source, Mapping) else os.fspath(source)
    if isinstance(source, Mapping):
        layers, files = _with_bases(dict(source), Path(), [])
    else:
        layers, files = _read(origin, Path(), [])
    if values.get("steps") and values.get("epochs"):
        raise UserError("Give either --steps or --epochs.")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    changes = [*map(split_override, overrides), *values.items()]
    if changes:
        origin += " with its overrides"

    task = "codec"
    for layer in [*layers, dict(changes)]:
        task = str(layer.get("task", task))
    folders = [file.parent for file in files if file.parent != _PRESETS]
    with imports.importing_from([*folders, Path()]):
        task_class = _import_task(task, origin)
        changed = [nested(key, value, task_class.Config) for key, value in changes]
        merged = _merge_layers([*layers, *changed], task_class.Config, origin)
        merged.pop("task", None)
        stream, settings, schedule, compute = _parse_parts(merged, task, task_class, origin)
        overridden = _merge_layers(changed, task_class.Config, origin)
    return Config(task, task_class, stream, settings, schedule, compute, overridden, files)


def presets() -> dict[str, Path]:
    """Returns each preset's file, by the preset's name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def _read(name: str, folder: Path, children: list[Path]) -> tuple[list[dict[str, Any]], list[Path]]:
    """Returns the values of a config's bases and then its own, and their files, its own first."""
    path = presets().get(name, folder / name)
    if not os.path.isfile(path):  # which, unlike Path's, takes a name that is too long
        near = difflib.get_close_matches(name, presets(), 1)
        cure = f"Did you mean {near[0]}?" if near else f"The presets are: {', '.join(presets())}."
        raise UserError(f"{path} is neither a preset nor a file. {cure}")
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Remove one `base` key.")
    layers, files = _with_bases(read_yaml(path), path.parent, [*children, path.resolve()])
    return layers, [path, *files]


def _with_bases(
    values: dict[str, Any], folder: Path, children: list[Path]
) -> tuple[list[dict[str, Any]], list[Path]]:
    base = values.pop("base", None)
    layers, files = _read(str(base), folder, children) if base else ([], [])
    return [*layers, values], files


def _merge_layers(layers: Sequence[Mapping[str, Any]], kind: Any, origin: str) -> dict[str, Any]:
    """Later layers win. A built-in task's `Config` may have rules of its own for that."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer.get("steps") or layer.get("epochs"):  # a new length replaces either kind
            merged.pop("steps", None)
            merged.pop("epochs", None)
        try:
            merged = getattr(kind, "merge_layer", merge)(merged, layer)
        except ValueError as error:
            raise UserError(f"{origin}: {error}.") from error
    return merged


def _parse_parts(values: Mapping[str, Any], task: str, task_class: Any, origin: str) -> list[Any]:
    kinds: list[Any] = [Stream, task_class.Config, Schedule, Compute]
    names = [[field.name for field in dataclasses.fields(kind)] for kind in kinds]
    keys = [name for own in names for name in own]
    if taken := {key for key in keys if keys.count(key) > 1}:
        raise UserError(f"{task}'s Config has the key {min(taken)}, which is hvdac's. Rename it.")
    if unknown := [key for key in values if key not in keys]:
        known = [key for kind in kinds for key in keys_of(kind)]
        raise UserError(f"{origin}: {unknown_key(str(unknown[0]), known)}")
    return [
        parse(kind, {k: v for k, v in values.items() if k in own}, origin)
        for kind, own in zip(kinds, names, strict=True)
    ]


def _import_task(task: str, origin: str) -> Any:
    name = _TASKS.get(task, task)
    if not imports.CLASS_NAME.fullmatch(name):
        raise UserError(f"{origin}: task is {task!r}. Write {', '.join(_TASKS)} or module:Class.")
    try:
        found = imports.find_class(name)
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from error
    if not dataclasses.is_dataclass(getattr(found, "Config", None)):
        raise UserError(f"{origin}: {task} is no task. Name a class with a `Config` dataclass.")
    return found

"""YAML files and KEY=VALUE overrides, checked against dataclasses."""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import yaml

from hvdac.util.errors import UserError
from hvdac.util.files import read_text

T = TypeVar("T")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


_NUMBER = pydantic.BeforeValidator(_not_a_flag)
Count = Annotated[int, pydantic.Field(ge=1), _NUMBER]
Whole = Annotated[int, pydantic.Field(ge=0), _NUMBER]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False), _NUMBER]
Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False), _NUMBER]
Share = Annotated[float, pydantic.Field(ge=0, le=1), _NUMBER]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1), _NUMBER]
Decibels = Annotated[float, pydantic.Field(le=0, allow_inf_nan=False), _NUMBER]
SampleRate = Annotated[int, pydantic.Field(ge=8000, le=192_000)]


class _Loader(yaml.SafeLoader):
    """Keys stay text (a group may be called `no` or `2024`), and none may come twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} comes twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.load(read_text(path), _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", error)
        raise UserError(f"{where}: {problem}. Write plain YAML, indented with spaces.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` a line.")
    return values


def override(assignment: str) -> dict[str, Any]:
    """Turns "a.b=1" into {"a": {"b": 1}}."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--set {assignment}: write KEY=VALUE, as in --set seed=1.")
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"--set {assignment}: the value is not YAML. Write a list as [1,2].") from (
            error
        )
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return dict(value)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if nested else value
    return merged


def check_keys(values: Mapping[str, Any], origin: object, *kinds: type) -> None:
    """Refuses a key, at any depth, that none of the dataclasses has."""
    fields = {name: hint for kind in kinds for name, hint in _fields(kind).items()}
    for prefix, key, known in _unknown(values, fields):
        # By the last part too, so that a right name at the wrong depth is found.
        names = {name.rpartition(".")[2]: name for name in _dotted(fields)}
        names |= {name: prefix + name for name in known}
        near = difflib.get_close_matches(key.lower(), names, 1)
        cure = f"Did you mean {names[near[0]]}?" if near else f"The keys are: {', '.join(known)}."
        raise UserError(f"{origin}: unknown key {prefix}{key}. {cure}")


def parse(kind: type[T], values: Mapping[str, Any], origin: object) -> T:
    check_keys(values, origin, kind)
    try:
        return pydantic.TypeAdapter(kind).validate_python(_over_defaults(kind, values))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            problem = f"{key} is missing, and has no default"
        elif first["type"] == "dataclass_type":
            problem = f"{key} is {first['input']!r}, but it is a section: give it keys"
        elif isinstance(first["input"], dict):
            problem = f"{key}: {problem}" if key else problem
        else:
            problem = f"{key} is {first['input']!r}: {problem[0].lower()}{problem[1:]}"
        raise UserError(f"{origin}: {problem}.") from error


def plain(settings: Any) -> dict[str, Any]:
    """A dataclass as the values that JSON and YAML hold."""
    return dict(pydantic.TypeAdapter(type(settings)).dump_python(settings, mode="json"))


def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}


def _over_defaults(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """A section given in part keeps the rest of its default, which may not be its class's."""
    whole = dict(values)
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(default) and isinstance(whole.get(field.name), dict):
            whole[field.name] = merge(plain(default), whole[field.name])
    return whole


def _dotted(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, hint in fields.items():
        yield name
        yield from (f"{name}.{inner}" for inner in _dotted(_fields(hint)))


def _unknown(
    values: Any, fields: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str, list[str]]]:
    if not fields or not isinstance(values, Mapping):
        return
    for key, value in values.items():
        if key not in fields:
            yield prefix, str(key), list(fields)
        elif typing.get_origin(fields[key]) is dict and isinstance(value, Mapping):
            inner = _fields(typing.get_args(fields[key])[1])
            for name, item in value.items():
                yield from _unknown(item, inner, f"{prefix}{key}.{name}.")
        else:
            yield from _unknown(value, _fields(fields[key]), f"{prefix}{key}.")


def to_yaml(values: Mapping[str, Any]) -> str:
    class Dumper(yaml.SafeDumper):
        pass

    # Lists on one line, and sections on many.
    Dumper.add_representer(
        list, lambda d, v: d.represent_sequence("tag:yaml.org,2002:seq", v, True)
    )
    return yaml.dump(dict(values), Dumper=Dumper, sort_keys=False, allow_unicode=True)

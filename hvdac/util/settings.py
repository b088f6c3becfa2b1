"""Reads YAML files and KEY=VALUE overrides, and checks them against dataclasses."""

import dataclasses
import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import yaml
from pydantic_core import ErrorDetails

from hvdac.util.errors import UserError
from hvdac.util.files import read_text

T = TypeVar("T")
# Building an adapter takes milliseconds, and a command needs the same ones many times.
_adapter: Callable[[type], Any] = functools.cache(pydantic.TypeAdapter)


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


_NUMBER = pydantic.BeforeValidator(_refuse_booleans)
Count = Annotated[int, pydantic.Field(ge=1), _NUMBER]
Whole = Annotated[int, pydantic.Field(ge=0), _NUMBER]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False), _NUMBER]
Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False), _NUMBER]
Share = Annotated[float, pydantic.Field(ge=0, le=1), _NUMBER]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1), _NUMBER]
Decibels = Annotated[float, pydantic.Field(le=0, allow_inf_nan=False), _NUMBER]
SampleRate = Annotated[int, pydantic.Field(ge=8000, le=192_000)]
# These limits lie well above real use. Past them, a slip would fill the memory or never end.
Width = Annotated[int, pydantic.Field(ge=1, le=16384), _NUMBER]  # channels, bands or dimensions
Repeats = Annotated[int, pydantic.Field(ge=1, le=1024), _NUMBER]  # layers, codebooks or tries
Seconds = Annotated[float, pydantic.Field(gt=0, le=3600), _NUMBER]
_MOST_PARAMETERS = 2_000_000_000
_MOST_CHARACTERS, _MOST_VALUES, _DEEPEST = 1 << 24, 1_000_000, 64  # in a YAML file


class _Loader(yaml.SafeLoader):
    """Keeps keys as text (a group may be called `no` or `2024`), and refuses a repeated key.

    It also limits the nesting, and the size to which aliases expand.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}  # the values in each node, with its aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > _DEEPEST:
            problem = f"it is nested more deeply than the limit of {_DEEPEST}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            parts = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                parts = [part for pair in parts for part in pair]
            # A node that has no size yet contains itself.
            self._sizes[node] = 1 + sum(self._sizes.get(part, _MOST_VALUES) for part in parts)
            if max(self._sizes[node], len(self._sizes)) > _MOST_VALUES:
                problem = f"with its aliases, it has more than the limit of {_MOST_VALUES:,} values"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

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

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Reads 0600 as six hundred, where YAML 1.1 would take it for octal."""
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a file of settings."""
    try:
        values = yaml.load(read_text(path, most=_MOST_CHARACTERS), _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", error)
        raise UserError(f"{where}: {problem}. Write plain YAML, indented with spaces.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` a line.")
    return values


def check_parameters(estimate: int) -> None:
    """Refuses a model whose sizes are each within their limits, but together are not."""
    if estimate > _MOST_PARAMETERS:
        raise ValueError(
            f"it has about {estimate / 1e9:,.0f} billion parameters, and the limit is "
            f"{_MOST_PARAMETERS / 1e9:.0f} billion. Make it narrower"
        )


def to_yaml(values: Mapping[str, Any]) -> str:
    """Writes settings as YAML, with each list on one line."""

    class Dumper(yaml.SafeDumper):
        pass

    Dumper.add_representer(
        list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
    )
    return yaml.dump(dict(values), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def split_override(assignment: str) -> tuple[str, Any]:
    """Turns "a.b=1" into ("a.b", 1)."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--set {assignment}: write KEY=VALUE, as in --set seed=1.")
    try:
        return key.strip(), yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        problem = getattr(error, "problem", error)
        message = (
            f"--set {assignment[:200]}: the value is not YAML ({problem}). Write a list as [1,2]."
        )
        raise UserError(message) from error


def nested(key: str, value: Any, kind: Any) -> dict[str, Any]:
    """Turns the key "a.b" of the dataclass `kind` into {"a": {"b": value}}.

    Within a table of numbers or text, such as the groups' weights, dots are part of the name.
    """
    if key.count(".") > _DEEPEST:
        raise UserError(f"--set {key[:60]}...: a key may have {_DEEPEST} dots at most. Shorten it.")
    first, dot, rest = key.partition(".")
    if typing.get_origin(kind) is dict:
        inner = typing.get_args(kind)[1]
        if inner in (int, float, str, bool):
            return {key: value}
    else:
        inner = _fields(kind).get(first)
    return {first: nested(rest, value, inner) if dot else value}


def dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}, one level deep."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the changes. Sections are merged key by key."""
    merged = dict(base)
    for key, value in changes.items():
        are_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if are_sections else value
    return merged


def plain(settings: Any) -> dict[str, Any]:
    """Returns a dataclass as the values that JSON and YAML hold."""
    return dict(_adapter(type(settings)).dump_python(settings, mode="json"))


def parse(kind: type[T], values: Mapping[str, Any], origin: object) -> T:
    """Builds the dataclass `kind`. An error names `origin`, where the values came from."""
    try:
        return validate(kind, values)
    except ValueError as error:
        raise UserError(f"{origin}: {str(error).rstrip('.')}.".replace("?.", "?")) from error


def validate(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds the dataclass `kind`, or raises a `ValueError` that names the key after `prefix`."""
    adapter: pydantic.TypeAdapter[T] = _adapter(kind)
    try:
        return adapter.validate_python(_over_defaults(kind, values), extra="forbid")
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is what the user needs to hear.
        first = min(error.errors(), key=lambda one: one["type"] != "unexpected_keyword_argument")
        raise ValueError(_explain(first, kind, prefix)) from error


def unknown_key(key: str, known: list[str]) -> str:
    """Says that a dotted key is unknown, and which of the `known` ones may have been meant."""
    section, _, name = key.rpartition(".")
    siblings = [one for one in known if one.rpartition(".")[0] == section]
    # By the last part alone, so that a right name at the wrong depth is found too.
    by_name = {one.rpartition(".")[2]: one for one in [*known, *siblings]}
    if near := difflib.get_close_matches(name.lower(), by_name, 1):
        return f"unknown key {key}. Did you mean {by_name[near[0]]}?"
    names = ", ".join(one.rpartition(".")[2] for one in siblings or known)
    return f"unknown key {key}. The keys are: {names}" if names else f"unknown key {key}. Remove it"


def keys_of(kind: Any, depth: int = 4) -> Iterator[str]:
    """Yields the dotted keys of a dataclass and of its sections."""
    for name, hint in _fields(kind).items():
        yield name
        for section in (hint, *typing.get_args(hint)) if depth else ():
            yield from (f"{name}.{inner}" for inner in keys_of(section, depth - 1))


def _explain(error: ErrorDetails, kind: type, prefix: str) -> str:
    key = (prefix + ".".join(map(str, error["loc"]))).rstrip(".")
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "unexpected_keyword_argument":
        return unknown_key(key, [prefix + name for name in keys_of(kind)])
    if error["type"] == "missing":
        return f"{key} is missing, and has no default"
    if error["type"] in ("dataclass_type", "dict_type"):
        return f"{key} is {error['input']!r}, but it is a section: give it keys"
    if isinstance(error["input"], dict):
        return f"{key}: {problem}" if key else problem
    return f"{key} is {error['input']!r}: {problem[0].lower()}{problem[1:]}"


def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}


def _over_defaults(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Completes each section from its field's default, which may differ from its class's."""
    whole = dict(values)
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if dataclasses.is_dataclass(default) and isinstance(whole.get(field.name), dict):
            whole[field.name] = merge(plain(default), whole[field.name])
    return whole

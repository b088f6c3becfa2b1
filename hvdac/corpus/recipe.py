"""A recipe says what goes into a store: groups of sources, and how to extract them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from hvdac.util.credentials import masked
from hvdac.util.errors import UserError
from hvdac.util.remote import is_url
from hvdac.util.settings import Count, Decay, Positive, SampleRate

TimeUnit = Literal["seconds", "milliseconds", "samples"]


@dataclass(frozen=True)
class Group:
    """Sources that take their turns in training together. `weight` is the share of turns."""

    sources: Annotated[list[str], Field(min_length=1)]
    weight: Positive = 1


@dataclass(frozen=True)
class Recipe:
    """The keys of a recipe file. `hvdac.extract` documents the settings."""

    sample_rate: SampleRate
    groups: Annotated[dict[str, Group], Field(min_length=1)]
    channels: Literal["mix", "split", "keep"] = "mix"
    mel: Annotated[int, Field(ge=1, le=128)] | None = None
    valid_fraction: Decay = 0
    limit: Count | None = None
    columns: dict[Literal["path", "text", "start", "end", "channel"], str] = field(
        default_factory=dict
    )
    time_unit: TimeUnit | None = None
    where: str | None = None
    max_hours: Positive | None = None
    split_by: str | None = None


def groups_of(sources: Sequence[Path | str]) -> dict[str, Any]:
    """Makes a group of each source, named after it, and after its parents where names collide."""
    addresses = [str(one) if is_url(one) else os.path.abspath(one) for one in sources]
    paths = [Path(masked(one) if is_url(one) else one) for one in addresses]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise UserError(f"{twice[0]} is given twice. Give it once; a recipe can raise its weight.")
    bare = [path if path.is_dir() else path.with_name(_stem(path.name)) for path in paths]
    parts = [path.parts for path in (bare if len(set(bare)) == len(bare) else paths)]

    def name(own: tuple[str, ...]) -> str:
        depth = 1
        while sum(other[-depth:] == own[-depth:] for other in parts) > 1:
            depth += 1
        return printable("-".join(own[-depth:]))

    names = [name(own) for own in parts]
    names = names if len(set(names)) == len(names) else [printable(str(path)) for path in paths]
    return {key: {"sources": [one]} for key, one in zip(names, addresses, strict=True)}


def _stem(name: str) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", name)).stem


def printable(text: str) -> str:
    """Escapes what an HDF5 string cannot hold: NUL, and bytes of a name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")

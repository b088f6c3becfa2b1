"""Notes which published model some weights come from, and under which licence."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from hvdac.formats.table import RELEASED

CARD = "README.md"
_WORD = re.compile(r"[\w.+/-]{1,200}")  # as the hub's names and licences are


def credit_for(source: str, path: Path, noted: Any) -> dict[str, Any] | None:
    """Returns the `name` and `licence` of the model `source`, which lies at `path`.

    A local model has no name. What its own notes say of an earlier model comes first.
    """
    if isinstance(noted, dict):
        found = {key: noted.get(key) for key in ("name", "licence")}
    elif Path(source).exists():
        found = {"name": None, "licence": _licence_in(path)}
    elif source in RELEASED or f"dac-{source}" in RELEASED:
        found = {"name": source, "licence": "mit"}
    else:
        folder = path if path.is_dir() else path.parent
        found = {"name": source.partition(":")[0], "licence": _licence_in(folder)}
    found = {k: v if isinstance(v, str) and _WORD.fullmatch(v) else None for k, v in found.items()}
    return found if any(found.values()) else None


def _licence_in(folder: Path) -> Any:
    """Reads `license` from the YAML at the top of a model card."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return yaml.safe_load((folder / CARD).read_text("utf-8-sig").split("---")[1])["license"]
    return None

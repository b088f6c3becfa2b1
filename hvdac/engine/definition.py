"""Compares definitions: the settings, stores and ancestors that identify a run, by dotted key."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdac.util.errors import UserError

LINEAGE = "--branch"  # the key that lists a branch's ancestors
Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by key


def changes(
    saved: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Changes:
    """Returns the keys whose values differ. A key that was not `saved` had its default."""
    before, now = json.loads(json.dumps([{**defaults, **saved}, dict(given)]))
    pairs = {key: (before.get(key), now.get(key)) for key in sorted({*saved, *given})}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def refuse_resume(run: Path, changed: Changes) -> None:
    """Refuses to resume a run with any changes."""
    if changed:
        lines = "".join(
            f"  {key}: {json.dumps(old)} in the run, {json.dumps(new)} now\n"
            for key, (old, new) in changed.items()
        )
        raise UserError(
            f"{run} holds a different run:\n{lines}"
            "Give the same settings and stores to resume it, or choose a new --out. To carry on "
            f"with other rates, losses, batch or stores, also add --branch {shlex.quote(str(run))}."
        )


def describe_ancestor(entry: Mapping[str, Any]) -> str:
    """Puts an entry of a lineage into words."""
    changed = ", ".join(entry["changed"]) or "no setting"
    return f"Branched from step {entry['step']:,} of {entry['run']}, changing {changed}."

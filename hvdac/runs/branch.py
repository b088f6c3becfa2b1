"""Finds the checkpoint that a run branches from, and keeps the record of where it came from.

That record, the lineage, is a list with one entry for each ancestor, the oldest first. It is part
of the run's definition, so every checkpoint has it. docs/formats.md describes an entry.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdac.engine import checkpoints
from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.definition import LINEAGE
from hvdac.runs.request import Request
from hvdac.util.errors import UserError


@dataclass(frozen=True)
class Branch:
    """Where a run comes from. A run that is no branch has an empty lineage."""

    lineage: list[dict[str, Any]]
    parent: Checkpoint | None = None  # only until the run has begun
    parent_run: Path | None = None

    def first_position(self, batch_size: int) -> int:
        """Returns the offset at which any batch size carries on with the parent's next example."""
        if not self.lineage:
            return 0
        return int(self.lineage[-1]["examples"] - self.lineage[-1]["step"] * batch_size)


def find_branch(request: Request, begun: Checkpoint | None, task: str) -> Branch:
    """Reads --branch. A run that has `begun` uses its own record, since the parent may be gone."""
    source, lineage = request.branch, begun.definition.get(LINEAGE, []) if begun else []
    if source is None:
        return Branch(lineage)
    named = {"run": os.path.abspath(source), "checkpoint": request.checkpoint}
    if lineage and named.items() <= lineage[-1].items():
        return Branch(lineage)
    if not source.exists():
        raise UserError(f"{source} does not exist. Give --branch a run, or one of its checkpoints.")
    file = checkpoints.choose(source, request.checkpoint)
    stored = checkpoints.read_as_stored(file)  # whose digest no later release changes
    parent, digest = stored.upgraded(), checkpoints.digest(stored.state)
    if begun:
        if lineage and lineage[-1]["digest"] == digest:
            return Branch(lineage)
        raise UserError(
            f"{request.out} holds a run that did not branch from step {parent.step:,} of {source}. "
            "Choose a new --out, or leave --branch out to resume that run."
        )
    if parent.definition.get("task") != task or "batch_size" not in parent.definition:
        raise UserError(f"{source} is no run of the task {task}. Give the config that trained it.")
    earlier, size = Branch(parent.definition.get(LINEAGE, [])), parent.definition["batch_size"]
    examples = earlier.first_position(size) + parent.step * size
    entry = named | {"step": parent.step, "examples": examples, "digest": digest}
    return Branch([*earlier.lineage, entry], parent, file.absolute().parents[1])

"""Starts a run from another run's checkpoint, and keeps the record of where it came from.

That record, the lineage, is a list with one entry for each ancestor, the oldest first. It is part
of the run's definition, so every checkpoint has it. docs/formats.md describes an entry.
"""

import functools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster
from hvdac.engine import checkpoints
from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.run import LINEAGE, describe_ancestor, read_status
from hvdac.engine.trainer import BranchTrainer, Trainer
from hvdac.tasks.hooks import BuiltInTask
from hvdac.util.console import say
from hvdac.util.errors import UserError


@dataclass(frozen=True)
class Branch:
    """Where a run comes from. A run that is no branch has an empty lineage."""

    lineage: list[dict[str, Any]] = field(default_factory=list)
    parent: Checkpoint | None = None  # until the run has begun; its arrays are on rank 0 alone
    parent_steps: int | None = None  # the length that the parent was given, if its folder says

    def first_position(self, batch_size: int) -> int:
        """Returns the offset at which any batch size carries on with the parent's next example."""
        if not self.lineage:
            return 0
        return int(self.lineage[-1]["examples"] - self.lineage[-1]["step"] * batch_size)

    def refuse_changes(
        self, own: Mapping[str, Any], defaults: Mapping[str, Any], fixed: tuple[str, ...]
    ) -> None:
        """Refuses a change of any key that starts with one of the `fixed` prefixes."""
        for key, (before, now) in self._changes(own, defaults).items():
            if key.startswith(fixed):
                raise UserError(
                    f"A branch cannot change {key}, which is {json.dumps(before)} in "
                    f"{self.lineage[-1]['run']} and {json.dumps(now)} now. Give that run's "
                    "config.yaml as the config, or start from its weights alone with --init."
                )

    def check_length(self, steps: int) -> None:
        if self.parent and steps <= self.parent.step:
            raise UserError(
                f"The branch starts at step {self.parent.step:,}, so a run of {steps:,} steps "
                "leaves it nothing to do. --steps counts from step 0: raise it, or choose an "
                "earlier --checkpoint."
            )

    def definition(
        self, own: Mapping[str, Any], defaults: Mapping[str, Any], steps: int
    ) -> dict[str, Any]:
        """Returns the lineage as part of a definition, with the keys that the branch changes."""
        if self.parent is None:
            return {LINEAGE: self.lineage} if self.lineage else {}
        *ancestors, last = self.lineage
        changed = list(self._changes(own, defaults))
        if self.parent_steps not in (None, steps):
            changed.append("steps")
        return {LINEAGE: [*ancestors, last | {"changed": changed}]}

    def trainer(
        self, task: Any, steps: int, definition: Mapping[str, Any], cluster: Cluster
    ) -> Callable[..., Trainer]:
        """Returns what makes the run's trainer, from the arguments of `Trainer`."""
        if self.parent is None:
            return Trainer
        self.check_length(steps)
        state = self.parent.state
        if cluster.rank == 0:
            say(describe_ancestor(definition[LINEAGE][-1]))
            if isinstance(task, BuiltInTask):
                state = task.branch_state(self.parent)
        return functools.partial(BranchTrainer, self.parent.step, state)

    def _changes(
        self, own: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[str, tuple[Any, Any]]:
        """Returns the old and new values. A key that the parent lacks has its default."""
        assert self.parent
        before, now = {**defaults, **self.parent.definition}, json.loads(json.dumps(own))
        keys = sorted((now.keys() | self.parent.definition.keys()) - {LINEAGE})
        pairs = {key: (before.get(key), now.get(key)) for key in keys}
        return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def find_branch(source: Path | None, which: str, run: Path, task: str, cluster: Cluster) -> Branch:
    """Only rank 0 reads the two runs, since the other nodes may not see them."""
    branch = header = None
    if cluster.rank == 0:
        branch = header = _read_branch(source, which, run, task)
        if branch.parent:
            header = replace(branch, parent=replace(branch.parent, state={}))
    shared: Any = cluster.broadcast(header)
    return branch or shared


def _read_branch(source: Path | None, which: str, run: Path, task: str) -> Branch:
    """A branch that has begun needs its parent no more, which may since have gone or trained on."""
    begun = checkpoints.peek(run)
    lineage = begun.definition.get(LINEAGE, []) if begun else []
    if source is None:
        return Branch(lineage)
    named = {"run": os.path.abspath(source), "checkpoint": which}
    if lineage and named.items() <= lineage[-1].items():
        return Branch(lineage)
    if not source.exists():
        raise UserError(f"{source} does not exist. Give --branch a run, or one of its checkpoints.")
    file = checkpoints.choose(source, which)
    parent = checkpoints.read(file)
    digest = checkpoints.digest(parent.state)
    if begun:
        if lineage and lineage[-1]["digest"] == digest:
            return Branch(lineage)
        raise UserError(
            f"{run} holds a run that did not branch from step {parent.step:,} of {source}. Choose "
            "a new --out, or leave --branch out to resume that run."
        )
    if parent.definition.get("task") != task or "batch_size" not in parent.definition:
        raise UserError(f"{source} is no run of the task {task}. Give the config that trained it.")
    earlier, size = Branch(parent.definition.get(LINEAGE, [])), parent.definition["batch_size"]
    examples = earlier.first_position(size) + parent.step * size
    entry = named | {"step": parent.step, "examples": examples, "digest": digest}
    return Branch(
        [*earlier.lineage, entry], parent, read_status(file.absolute().parents[1])["steps"]
    )

"""What a call to `train` asks for, besides its config."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdac.util.errors import UserError


class Request(NamedTuple):
    """The paths of a call to `train`."""

    train: Sequence[Path]
    out: Path
    valid: Path | None
    test: Path | None
    init: str | None  # a path, or a model's name
    partial_init: bool
    branch: Path | None
    checkpoint: str
    allow_overlap: bool = False

    def check(self) -> None:
        """Refuses a flag that lacks the one that it depends on."""
        if not self.train:
            raise UserError("There is nothing to train on. Give at least one store.")
        if self.partial_init and self.init is None:
            raise UserError("--partial-init loads part of the weights of --init. Give --init too.")
        if self.checkpoint != "latest" and self.branch is None:
            raise UserError(
                "--checkpoint chooses among the checkpoints of --branch. Give --branch too, or "
                "give --init the checkpoint's own file."
            )

    def scored(self) -> list[Path]:
        return [path for path in (self.valid, self.test) if path]

"""The rule for an output that the user names: it replaces only an earlier output of its own kind.

It never takes the place of a part of a store or a run. With `files.atomic`, it is put in place only
once it is whole.
"""

import re
from collections.abc import Callable
from pathlib import Path

from hvdac.util.errors import UserError

IsOwn = Callable[[Path], object]  # tells whether an existing file is of the output's own kind

_HEAD_BYTES = 4096
# What marks a folder as a store or a run, and the names that it then keeps for itself.
_FOLDERS = {
    "store": (
        ("store.json", "index.h5", ".hvdac-unfinished"),
        re.compile(r"store\.json|index(-\d+)?\.h5|shard-\d+\.h5|\.lock|\.hvdac-unfinished"),
    ),
    "run": (
        (".lock", "checkpoints/step-*.safetensors"),
        re.compile(
            r"checkpoints|tensorboard|metrics\.jsonl|(train|slurm)\.log|config(\.hvdac)?\.yaml"
            r"|(progress|job|test|evaluation|wandb|mlflow)\.json|job\.sbatch|commands\.txt|stop"
            r"|\.lock"
        ),
    ),
}


def check_output(path: Path, kind: str, is_own: IsOwn) -> None:
    """Refuses to write `kind`, such as "a report", where it would destroy anything else."""
    check_apart(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file's name.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_own(path))):
        raise UserError(
            f"{path} exists, and is not {kind} from hvdac, so it is left as it is. Choose another "
            "name, or remove it."
        )


def check_apart(path: Path) -> None:
    """Refuses a path that is, or lies within, a part of a store or a run."""
    resolved = path.resolve()
    for part in (resolved, *resolved.parents):
        for kind, (marks, names) in _FOLDERS.items():
            if names.fullmatch(part.name) and any(any(part.parent.glob(mark)) for mark in marks):
                raise UserError(
                    f"{path} would be a part of the {kind} {part.parent}. Choose another name."
                )


def begins_with(pattern: bytes) -> IsOwn:
    """Returns a test for files whose first few kilobytes match a regular expression."""

    def test(path: Path) -> object:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL)

    return test

"""The rule for everything that hvdac writes.

An output replaces only an earlier output of hvdac's, and never an input, unless the user asks to
overwrite. It never takes the place of a part of a store or a run. With `files.atomic`, it is put in
place only once it is whole.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from hvdac.util.errors import UserError

IsOwn = Callable[[Path], object]  # tells whether hvdac wrote an existing file, as this kind

_HEAD_BYTES = 4096
# What marks a folder as a store or a run, and the names that it then keeps for itself.
_FOLDERS = {
    "store": (
        ("store.json", "index.h5", ".hvdac-unfinished"),
        re.compile(r"store\.json|index(-\d+)?\.h5|shard-\d+\.h5|tracks|\.lock|\.hvdac-unfinished"),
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


class Outputs:
    """Decides what one command may replace. `inputs` are the files that it reads.

    `overwrite` is None for a command that has no --overwrite.
    """

    def __init__(
        self, inputs: Iterable[str | os.PathLike[str]] = (), overwrite: bool | None = None
    ) -> None:
        self._inputs, self._overwrite = inputs, overwrite
        self._identities: set[tuple[int, int] | None] | None = None

    def check(self, path: Path, kind: str, is_own: IsOwn) -> None:
        """Refuses to write `kind`, such as "a report", where it would destroy anything else."""
        check_apart(path)
        self.check_in_run(path, kind, is_own)

    def check_in_run(self, path: Path, kind: str, is_own: IsOwn) -> None:
        """Checks as `check` does, for a file that is itself a part of a run."""
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give a file's name.")
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a device or a pipe. Give a file's name.")
        if blocking := next((one for one in path.parents if one.is_file()), None):
            raise UserError(
                f"Cannot write {path}, since {blocking} is a file. Choose another name."
            )
        if not self._overwrite and (reason := self.reason_to_keep(path, kind, is_own)):
            self.refuse(path, reason)

    def reason_to_keep(self, path: Path, kind: str, is_own: IsOwn) -> str | None:
        """Says why an existing file must stay, or returns None if it may be replaced."""
        if not path.exists():
            return None
        if self._identities is None:  # only now, since a corpus has many files
            self._identities = set(map(_identity, self._inputs))
        if _identity(path) in self._identities:
            return "is an input of this command"
        if path.stat().st_size and not is_own(path):
            return f"exists, and is not {kind} from hvdac"
        return None

    def refuse(self, path: Path, reason: str) -> None:
        """Raises the refusal to replace `path`, unless the user has asked to overwrite."""
        if not self._overwrite:
            cure = "move it" if self._overwrite is None else "add --overwrite to replace it"
            raise UserError(
                f"{path} {reason}, so it is left as it is. Choose another name, or {cure}."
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


class Names:
    """Hands out relative paths that can all exist at once, even on a disk that ignores case."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def take(self, path: str) -> bool:
        """Takes the path, unless it is taken, is another's folder, or lies within another."""
        key = unicodedata.normalize("NFC", path).casefold()
        folders = {key[: slash.start()] for slash in re.finditer("/", key)}
        if key in self._files or key in self._folders or not folders.isdisjoint(self._files):
            return False
        self._files.add(key)
        self._folders |= folders
        return True


def _identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Returns what is the same under each of a file's names and links."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino

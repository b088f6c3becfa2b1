"""A run's checkpoints: one safetensors file a step. docs/formats.md describes the format."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from hvdac.engine.task import State
from hvdac.engine.upgrade import upgraded
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, remove_partials, writing

FORMAT = 1
_NAME = re.compile(r"step-(\d+)(?:\.best-(-?\d+\.\d+))?(?:\.milestone-([\w-]+))?\.safetensors")
_UNREADABLE = safetensors.SafetensorError, ValueError, KeyError, TypeError


class DamagedCheckpoint(UserError):
    """A checkpoint's file is cut short or does not match its digest."""


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to resume after `step` updates."""

    step: int
    definition: dict[str, Any]  # what a resume may not change
    history: dict[str, Any]  # the engine's own state
    state: State  # the task's state

    def upgraded(self) -> "Checkpoint":
        definition, state = upgraded(self.definition, self.state)
        return Checkpoint(self.step, definition, self.history, state)


class CheckpointFile(NamedTuple):
    """A checkpoint's file, and what its name says."""

    step: int
    path: Path
    best: float | None
    milestone: str | None


def digest(state: State, as_laid_out: bool = False) -> str:
    """Hashes a state. `as_laid_out` is quicker, but depends on the arrays' memory layout."""
    found = xxhash.xxh3_128()
    for name, value in sorted(state.items()):
        if isinstance(value, np.ndarray):
            found.update(json.dumps([name, value.dtype.str, value.shape]).encode())
            found.update(_bytes(value.ravel("K") if as_laid_out else value))
        else:
            found.update(json.dumps([name, value], sort_keys=True).encode())
    return found.hexdigest()


def check_state(state: State) -> None:
    """Refuses a value that a checkpoint cannot hold."""
    for name, value in state.items():
        is_array = isinstance(value, np.ndarray)
        if is_array and (value.dtype.kind in "bfiu" or value.dtype.name == "bfloat16"):
            continue
        with suppress(TypeError):
            json.dumps(value)
            continue
        raise UserError(
            f"The task's state has {name} as {value.dtype if is_array else type(value).__name__}. "
            "Give an array of NumPy's real types or of ml_dtypes.bfloat16, or a JSON value."
        )


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Writes the file atomically."""
    arrays = {
        name: np.asarray(value, order="C")
        for name, value in checkpoint.state.items()
        if isinstance(value, np.ndarray)
    }
    values = {name: value for name, value in checkpoint.state.items() if name not in arrays}
    facts = json.dumps(vars(checkpoint) | {"state": values})
    metadata = {"format": str(FORMAT), "hvdac": facts, "digest": digest(arrays | {"": facts})}
    metadata["header_digest"] = digest({"": facts})  # for `peek`, which reads no array
    with atomic(path) as temporary:
        usual_mode = temporary.stat().st_mode  # the library would let only its owner read it
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):  # such as a full disk
                raise OSError(int(number[1]), str(error)) from error
            raise
        temporary.chmod(usual_mode)


def read(path: Path) -> Checkpoint:
    """Reads a checkpoint, checks it against its digest, and brings it up to date."""
    return read_as_stored(path).upgraded()


def read_as_stored(path: Path) -> Checkpoint:
    path.open("rb").close()  # a file that we may not read is not a damaged one
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if not metadata.keys() & {"hvdac", "digest"}:  # damage would hardly lose both
                raise UserError(
                    f"{path} is not a checkpoint of hvdac. Move it, or choose another folder."
                )
            if int(metadata["format"]) > FORMAT:
                raise UserError(f"{path} was written by a later hvdac. Upgrade hvdac.")
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                import ml_dtypes  # noqa: F401  # it gives NumPy that type, but takes a second
            loaded = {name: file.get_tensor(name) for name in names}
        if digest(loaded | {"": metadata["hvdac"]}) != metadata["digest"]:
            raise ValueError("it does not match its digest")
        facts = _facts(metadata)
        return Checkpoint(**facts | {"state": facts["state"] | loaded})
    except _UNREADABLE as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged ({error}).") from error


def _facts(metadata: Mapping[str, str]) -> Any:
    """Returns all of a checkpoint but its arrays. Up to release 0.2.0, that had no digest."""
    if metadata.get("header_digest") not in (None, digest({"": metadata["hvdac"]})):
        raise ValueError("its header does not match its digest")
    return json.loads(metadata["hvdac"])


def peek(path: Path) -> Checkpoint | None:
    """Reads a checkpoint, or a run's newest with a whole header, without its arrays, or None."""
    if path.is_dir():
        newest_first = (peek(saved.path) for saved in reversed(Checkpoints(path).list()))
        return next(filter(None, newest_first), None)
    with suppress(OSError, *_UNREADABLE), safetensors.safe_open(path, "np") as file:
        return Checkpoint(**_facts(file.metadata() or {})).upgraded()
    return None


def choose(path: Path, which: str) -> Path:
    """Returns the checkpoint that `which` names in a run's folder, or `path` if it is a file."""
    if path.is_dir():
        return Checkpoints(path).find(which).path
    if which != "latest":
        raise UserError(f"{path} is not a run's folder. Leave --checkpoint out.")
    return path


class Checkpoints:
    """The checkpoint files of one run."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def list(self) -> Sequence[CheckpointFile]:
        found = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(
            CheckpointFile(
                int(name[1]), self.folder / name[0], float(name[2]) if name[2] else None, name[3]
            )
            for name in found
            if name
        )

    def remove_leftovers(self) -> None:
        """Removes the temporary files of a save that was killed, with those of safetensors."""
        remove_partials(self.folder)
        for left in self.folder.glob(".tmp??????"):
            left.unlink()

    def best(self) -> CheckpointFile | None:
        return next((one for one in reversed(self.list()) if one.best is not None), None)

    def find(self, which: str) -> CheckpointFile:
        """Returns the checkpoint named by latest, best, a step or a milestone's name."""
        saved = self.list()
        if not saved:
            raise UserError(f"{self.folder.parent} holds no checkpoint. Check the run's path.")
        choices: dict[str | None, CheckpointFile | None] = {one.milestone: one for one in saved}
        choices |= {str(one.step): one for one in saved}
        choices |= {"latest": saved[-1], "best": self.best()}
        if found := choices.get(str(int(which)) if which.isdecimal() else which):
            return found
        names = ", ".join(name for name, one in choices.items() if name and one)
        hint = " A run has a best only if it has --valid." if which == "best" else ""
        raise UserError(f"{self.folder} has no checkpoint {which!r}. Choose from: {names}.{hint}")

    def intact_definition(self) -> dict[str, Any] | None:
        """Returns the definition of the checkpoint that `newest_good` would, and renames none."""
        for saved in reversed(self.list()):
            with suppress(DamagedCheckpoint):
                return read(saved.path).definition
        return None

    def newest_good(self) -> Checkpoint | None:
        """Renames the damaged ones that it meets. Returns None if the run has never saved."""
        for saved in reversed(self.list()):
            try:
                return read(saved.path)
            except DamagedCheckpoint as error:
                renamed = saved.path.with_name(saved.path.name + ".damaged")
                with writing(self.folder) as folder:
                    (folder / saved.path.name).replace(folder / renamed.name)
                say(f"{error} It is renamed to {renamed.name}.")
        if any(self.folder.glob("*.damaged")):
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a backup, or "
                "choose a new --out to start over."
            )
        return None

    def save(
        self, checkpoint: Checkpoint, best: float | None, milestones: Mapping[str, int], keep: int
    ) -> None:
        """Writes a checkpoint, and removes old ones only once it is safely on disk."""
        name = next((name for name, step in milestones.items() if step == checkpoint.step), None)
        new = self._path(checkpoint.step, best, name)
        write(new, checkpoint)
        with writing(self.folder.parent) as run:
            Checkpoints(run)._remove_old(new.name, checkpoint.step, keep)

    def _remove_old(self, newest: str, step: int, keep: int) -> None:
        saved, best_so_far = self.list(), self.best()
        recent = sorted({one.step for one in saved})[-keep:]
        for one in saved:
            if one.path.name == newest or one == best_so_far:
                continue
            if one.step == step or not (one.step in recent or one.milestone):
                one.path.unlink()
            elif one.best is not None:
                one.path.replace(self._path(one.step, None, one.milestone))

    def _path(self, step: int, best: float | None, milestone: str | None) -> Path:
        tags = "" if best is None else f".best-{best:.4f}"
        tags += f".milestone-{milestone}" if milestone else ""
        return self.folder / f"step-{step:08}{tags}.safetensors"

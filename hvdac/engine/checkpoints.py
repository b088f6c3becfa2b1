"""A run's checkpoints: one safetensors file a step. docs/formats.md describes the format."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import xxhash

from hvdac.engine.task import State
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, writing

FORMAT = 1
_NAME = re.compile(r"step-(\d+)(?:\.best-(-?\d+\.\d+))?(?:\.milestone-([\w-]+))?\.safetensors")
_KINDS = {"f": "F", "i": "I", "u": "U"}
_UNREADABLE = safetensors.SafetensorError, ValueError, KeyError, TypeError


class Damaged(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    step: int
    definition: dict[str, Any]  # what a resume may not change
    history: dict[str, Any]  # the engine's own state
    state: State  # the task's


class Saved(NamedTuple):
    """A checkpoint's file, and what its name says."""

    step: int
    path: Path
    best: float | None
    milestone: str | None


def digest(state: State, as_laid_out: bool = False) -> str:
    """`as_laid_out` is quicker, and compares only states whose arrays match in layout."""
    found = xxhash.xxh3_128()
    for name, value in sorted(state.items()):
        if isinstance(value, np.ndarray):
            found.update(json.dumps([name, value.dtype.str, value.shape]).encode())
            found.update(_bytes(value.ravel("K") if as_laid_out else value))
        else:
            found.update(json.dumps([name, value], sort_keys=True).encode())
    return found.hexdigest()


def check_state(state: State) -> None:
    for name, value in state.items():
        is_array = isinstance(value, np.ndarray)
        with suppress(TypeError):
            if value.dtype.kind in ("b", *_KINDS) if is_array else json.dumps(value):
                continue
        raise UserError(
            f"The task's state has {name} as {value.dtype if is_array else type(value).__name__}. "
            "Give an array of one of NumPy's own real types, or a value that JSON holds."
        )


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, checkpoint: Checkpoint) -> None:
    """By hand, since the library's writer does not tell a full disk from any other fault."""
    arrays = {k: v for k, v in checkpoint.state.items() if isinstance(v, np.ndarray)}
    values = {k: v for k, v in checkpoint.state.items() if k not in arrays}
    facts = json.dumps(vars(checkpoint) | {"state": values})
    metadata = {"format": str(FORMAT), "hvdac": facts, "digest": digest(arrays | {"": facts})}
    header: dict[str, Any] = {"__metadata__": metadata}
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))  # keeps them aligned
    end = 0
    for name, array in arrays.items():
        kind = "BOOL" if array.dtype == bool else f"{_KINDS[array.dtype.kind]}{8 * array.itemsize}"
        start, end = end, end + array.nbytes
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path) as aside, aside.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in arrays.values():
            file.write(_bytes(array))


def read(path: Path) -> Checkpoint:
    """Checks the file against its digest."""
    path.open("rb").close()  # a file that we may not read is not a damaged one
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            if int(metadata["format"]) > FORMAT:
                raise UserError(f"{path} was written by a later hvdac. Upgrade hvdac.")
            names = file.keys()
            loaded = {name: file.get_tensor(name) for name in names}
        if digest(loaded | {"": metadata["hvdac"]}) != metadata["digest"]:
            raise ValueError("it does not match its digest")
        facts = json.loads(metadata["hvdac"])
        return Checkpoint(**facts | {"state": facts["state"] | loaded})
    except _UNREADABLE as error:
        raise Damaged(f"The checkpoint {path} is damaged ({error}).") from error


def peek(path: Path) -> Checkpoint | None:
    """A checkpoint without its arrays, unchecked; or a run's newest. None if there is none."""
    if path.is_dir():
        return next(filter(None, (peek(one.path) for one in Checkpoints(path).list()[::-1])), None)
    with suppress(OSError, *_UNREADABLE), safetensors.safe_open(path, "np") as file:
        return Checkpoint(**json.loads(file.metadata()["hvdac"]))
    return None


def choose(path: Path, which: str) -> Path:
    """The checkpoint that `which` names in a run's folder; or a file, as it is."""
    if path.is_dir():
        return Checkpoints(path).find(which).path
    if which != "latest":
        raise UserError(f"{path} is not a run's folder. Leave --checkpoint out.")
    return path


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def list(self) -> Sequence[Saved]:
        found = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(
            Saved(int(name[1]), self.folder / name[0], float(name[2]) if name[2] else None, name[3])
            for name in found
            if name
        )

    def best(self) -> Saved | None:
        return next((one for one in reversed(self.list()) if one.best is not None), None)

    def find(self, which: str) -> Saved:
        """`which` is latest, best, a step or a milestone's name."""
        saved = self.list()
        if not saved:
            raise UserError(f"{self.folder.parent} holds no checkpoint. Check the run's path.")
        choices: dict[str | None, Saved | None] = {one.milestone: one for one in saved}
        choices |= {str(one.step): one for one in saved}
        choices |= {"latest": saved[-1], "best": self.best()}
        if found := choices.get(str(int(which)) if which.isdecimal() else which):
            return found
        names = ", ".join(name for name, one in choices.items() if name and one)
        hint = " A run has a best only if it has --valid." if which == "best" else ""
        raise UserError(f"{self.folder} has no checkpoint {which!r}. Choose from: {names}.{hint}")

    def newest_good(self) -> Checkpoint | None:
        """Sets damaged ones aside. None means that the run has never saved."""
        for saved in reversed(self.list()):
            try:
                return read(saved.path)
            except Damaged as error:
                aside = saved.path.with_name(saved.path.name + ".damaged")
                with writing(aside):
                    saved.path.replace(aside)
                say(f"{error} It is set aside as {aside.name}.")
        if any(self.folder.glob("*.damaged")):
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a backup, or "
                "choose a new --out to start over."
            )
        return None

    def save(
        self, checkpoint: Checkpoint, best: float | None, milestones: Mapping[str, int], keep: int
    ) -> None:
        """Prunes only once the new file is safely on disk."""
        name = next((name for name, step in milestones.items() if step == checkpoint.step), None)
        new = self._path(checkpoint.step, best, name)
        write(new, checkpoint)
        saved, champion = self.list(), self.best()
        recent = sorted({one.step for one in saved})[-keep:]
        with writing(self.folder):
            for one in saved:
                if one.path == new or one == champion:
                    continue
                if one.step == checkpoint.step or not (one.step in recent or one.milestone):
                    one.path.unlink()
                elif one.best is not None:
                    one.path.replace(self._path(one.step, None, one.milestone))

    def _path(self, step: int, best: float | None, milestone: str | None) -> Path:
        tags = "" if best is None else f".best-{best:.4f}"
        tags += f".milestone-{milestone}" if milestone else ""
        return self.folder / f"step-{step:08}{tags}.safetensors"

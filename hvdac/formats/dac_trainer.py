"""Reads the folders of Descript's trainer, with their discriminators."""

from pathlib import Path

from hvdac.formats import dac_file
from hvdac.formats.weights import Format, Weights
from hvdac.util.errors import UserError


def locate(path: Path) -> Path | None:
    """Returns a run's folder, or the folder of the checkpoint that `path` is a part of."""
    if path.name == "weights.pth":
        path = path.parent
    if path.name == "dac" and (path.parent / "discriminator/weights.pth").is_file():
        path = path.parent
    return path if _checkpoints(path) and not (path / "weights.pth").exists() else None


def choose(path: Path, checkpoint: str) -> Path:
    if checkpoint not in (folders := _checkpoints(path)):
        names = ", ".join(sorted(folders))
        raise UserError(
            f"{path} has no checkpoint {checkpoint!r}. Give one of its folders: {names}."
        )
    return folders[checkpoint]


def read(folder: Path, sample_rate: int | None) -> Weights:
    file = folder / "dac/weights.pth"
    stated = dac_file.read_stated(file)
    if sample_rate and dac_file.are_defaults(stated.model, file):
        stated = stated._replace(model={})  # even the right shapes say nothing of the rate
    weights = dac_file.described(stated, file, sample_rate)
    if not (discriminator := folder / "discriminator/weights.pth").is_file():
        return weights
    tensors = dac_file.read_stated(discriminator).generator
    return weights._replace(discriminator=tensors, discriminator_updates=None)


def _checkpoints(path: Path) -> dict[str, Path]:
    """Returns the checkpoints at `path` by name. Each is a folder with a `dac` in it."""
    if (path / "dac/weights.pth").is_file():
        return {"latest": path}
    return {file.parents[1].name: file.parents[1] for file in path.glob("*/dac/weights.pth")}


FORMAT = Format(locate, read, choose=choose)

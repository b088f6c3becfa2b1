"""Finds and reads a DAC that another program has saved."""

import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from hvdac.formats import repository
from hvdac.formats.dac import package_file, transformers_folder
from hvdac.formats.dac.tensors import Saved, architecture, prefixes, renamed
from hvdac.models.dac.model import DacConfig
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import is_lfs_pointer
from hvdac.util.settings import parse, plain

RELEASED = {
    "dac-44khz": ("44khz", "8kbps"),
    "dac-44khz-16kbps": ("44khz", "16kbps"),
    "dac-24khz": ("24khz", "8kbps"),
    "dac-16khz": ("16khz", "8kbps"),
}
CHOICES = (
    "Give a run's folder, a checkpoint, an export, the files or hub name of a DAC, SNAC, Oobleck "
    f"or VoxCPM, or a released model: {', '.join(RELEASED)}."
)


def locate(source: str) -> Path:
    """Returns the path of a model, which is downloaded if `source` is a name and no path."""
    path = Path(source)
    if path.exists():
        return path
    if released := RELEASED.get(source) or RELEASED.get(f"dac-{source}"):
        from dac.utils import download

        say(f"Fetching Descript's {source}, unless it is in ~/.cache/descript...")
        try:
            return Path(download(*released))
        except (OSError, ValueError) as error:  # the errors of requests are OSErrors
            raise UserError(
                f"Descript's {source} cannot be downloaded ({str(error)[:200]}). Run `python -m "
                "dac download` on a machine with the internet, and give the file that it saves."
            ) from error
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", source) and not Path(path.parts[0]).is_dir():
        name, _, file = source.partition(":")
        if file or path.suffix not in repository.SUFFIXES:
            return repository.fetch(name, file)
    raise UserError(f"{source} does not exist. {CHOICES}")


def recognises(path: Path) -> bool:
    """Tells whether `read` should be given this path, which holds no readable hvdac checkpoint."""
    if path.is_dir():
        return (path / "config.json").exists() or bool(_trainer_folders(path))
    return not (path.suffix == ".safetensors" and path.name.startswith("step-"))


def read(path: Path, checkpoint: str, sample_rate: int | None) -> Saved:
    """Reads a file or a folder. `sample_rate` is used if it does not state a rate of its own."""
    if folders := _trainer_folders(path):
        return _from_descripts_trainer(path, folders, checkpoint, sample_rate)
    if checkpoint != "latest":
        raise UserError(f"{path} is not a run's folder. Leave --checkpoint out.")
    if path.name == "model.safetensors" and path.with_name("config.json").exists():
        path = path.parent
    if path.is_dir() and (lone := repository.lone_file(path)):
        path = lone
    saved = transformers_folder.read(path) if path.is_dir() else _read_file(path)
    return _described(saved, path, sample_rate)


def _read_file(path: Path) -> Saved:
    with path.open("rb") as file:  # a file that we may not read is not a damaged one
        if is_lfs_pointer(file.read(40)):
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if path.suffix != ".safetensors":
        return package_file.read(path)
    try:
        return Saved({}, renamed(safetensors.torch.load_file(path)))
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or save it again.") from error


def _described(saved: Saved, path: Path, sample_rate: int | None) -> Saved:
    """Takes the DAC out of any wrapper, and completes its arguments from its tensors."""
    found = prefixes(saved.tensors)
    if len(found) > 1:
        raise UserError(f"{path} holds several DACs: {', '.join(found)}. Save just one of them.")
    prefix = found[0] if found else ""
    tensors = {k.removeprefix(prefix): v for k, v in saved.tensors.items() if k.startswith(prefix)}
    if others := len(saved.tensors) - len(tensors):
        say(f"Using the DAC under {prefix!r} in {path}, and not its {others} other tensors.")
    stated, shown = saved.arguments, architecture(tensors)
    if shown is None and not stated:
        raise UserError(f"{path} holds tensors, but not all of those of a DAC. {CHOICES}")
    if shown and _are_defaults(stated, path) and shown != _shape(DacConfig()):
        stated = {}  # Descript's trainer writes the class's defaults, whatever it has trained
    if shown and stated.keys() <= {"sample_rate"}:
        stated = shown | stated
    elif "sample_rate" not in stated:
        stated = stated | {"sample_rate": DacConfig.sample_rate}  # as the package would
    if "sample_rate" not in stated:
        if sample_rate is None:
            raise UserError(
                f"{path} holds weights but no architecture. Their shapes give all of it but the "
                "sample rate. Give the file to --init, which uses the config's rate, or convert it "
                f"with `hvdac export {path} --sample-rate HZ --out NEW.pth`."
            )
        say(f"{path} does not state its sample rate, so it is taken to be {sample_rate} Hz.")
        stated = stated | {"sample_rate": sample_rate}
    return saved._replace(arguments=stated, tensors=tensors)


def _are_defaults(arguments: dict[str, Any], path: Path) -> bool:
    config = parse(DacConfig, arguments, path)
    is_whole = len(arguments) > 1 and config.sample_rate == DacConfig.sample_rate
    return is_whole and _shape(config) == _shape(DacConfig())


def _shape(config: DacConfig) -> dict[str, Any]:
    """Returns what `architecture` would find in such a model's tensors."""
    values = plain(config) | {"latent_dim": config.latent_width()}
    del values["sample_rate"]
    return values


def _trainer_folders(path: Path) -> dict[str, Path]:
    """Returns the checkpoints of Descript's trainer at `path`, each a folder with a `dac` in it."""
    if path.name == "weights.pth":
        path = path.parent
    if path.name == "dac" and (path.parent / "discriminator/weights.pth").is_file():
        path = path.parent
    elif not path.is_dir() or (path / "weights.pth").exists():
        return {}
    if (path / "dac/weights.pth").is_file():
        return {"latest": path}
    return {file.parents[1].name: file.parents[1] for file in path.glob("*/dac/weights.pth")}


def _from_descripts_trainer(
    path: Path, folders: dict[str, Path], checkpoint: str, sample_rate: int | None
) -> Saved:
    if checkpoint not in folders:
        names = ", ".join(sorted(folders))
        raise UserError(
            f"{path} has no checkpoint {checkpoint!r}. Give one of its folders: {names}."
        )
    file = folders[checkpoint] / "dac/weights.pth"
    saved = _read_file(file)
    if sample_rate and _are_defaults(saved.arguments, file):
        saved = saved._replace(arguments={})  # even the right shapes say nothing of the rate
    saved = _described(saved, file, sample_rate)
    if (discriminator := folders[checkpoint] / "discriminator/weights.pth").is_file():
        return saved._replace(discriminator=_read_file(discriminator).tensors)
    return saved

"""Loads a codec from wherever it is: strictly, and without running code from any file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from dac import DAC
from dac.utils import download
from torch import Tensor

from hvdac.engine import checkpoints
from hvdac.tasks.codec.config import Discriminators, Model
from hvdac.tasks.codec.weights import dac_file, transformers_folder
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import parse, plain

_RELEASED = {
    "dac-44khz": ("44khz", "8kbps"),
    "dac-44khz-16kbps": ("44khz", "16kbps"),
    "dac-24khz": ("24khz", "8kbps"),
    "dac-16khz": ("16khz", "8kbps"),
}
_CHOICES = (
    "Give a run's folder, a checkpoint, a `dac` weights file, a transformers folder or hub name, "
    f"or a released model: {', '.join(_RELEASED)}."
)


class Weights(NamedTuple):
    model: Model
    generator: dict[str, Tensor]  # a state_dict of `dac.DAC`
    # Only a run has these; the discriminator, only once it has been trained.
    discriminators: Discriminators | None = None
    critics: dict[str, Tensor] | None = None
    discriminator_updates: int = 0
    step: int | None = None

    def build(self) -> DAC:
        built = DAC(**plain(self.model))
        built.load_state_dict(self.generator)
        return built.eval()

    def digest(self, *parts: str) -> str:
        """Of the whole generator, or of the parts named."""
        tensors = {k: v.numpy() for k, v in self.generator.items() if k.startswith(parts or "")}
        return checkpoints.digest(tensors | {"sample_rate": self.model.sample_rate})


def load(source: str | Path, checkpoint: str = "latest") -> Weights:
    path = _locate(str(source))
    is_foreign = (path / "config.json").exists() and not checkpoints.peek(path)
    if not is_foreign or checkpoint != "latest":
        path = checkpoints.choose(path, checkpoint)
    if path.name == "model.safetensors" and not checkpoints.peek(path):
        path = path.parent
    if path.suffix == ".safetensors" and path.is_file():
        weights = _from_checkpoint(path)
    else:
        arguments, tensors = (transformers_folder if path.is_dir() else dac_file).read(path)
        weights = Weights(parse(Model, arguments, path), tensors)
    _check(weights, path)
    if path != Path(source) and weights.step is not None:
        untrained = " It is the model that the run started from." * (weights.step == 0)
        say(f"Using step {weights.step:,} of {source}.{untrained}")
    return weights._replace(generator={k: v.float() for k, v in weights.generator.items()})


def _locate(source: str) -> Path:
    path = Path(source)
    if path.exists():
        return path
    if released := _RELEASED.get(source) or _RELEASED.get(f"dac-{source}"):
        say(f"Fetching Descript's {source}, unless it is in ~/.cache/descript...")
        try:
            return Path(download(*released))
        except (OSError, ValueError) as error:  # requests' errors are OSErrors
            raise UserError(
                f"Descript's {source} cannot be downloaded ({str(error)[:200]}). Run `python -m "
                "dac download` on a machine with the internet, and give the file that it saves."
            ) from error
    is_local = path.parent.is_dir() or path.suffix in (".pth", ".pt", ".safetensors")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not is_local:
        return transformers_folder.fetch(source)
    raise UserError(f"{source} does not exist. {_CHOICES}")


def _from_checkpoint(path: Path) -> Weights:
    saved = checkpoints.read(path)
    state = saved.state
    if "discriminator" not in state:
        raise UserError(f"{path} is a checkpoint of another task than the codec. {_CHOICES}")

    def under(prefix: str) -> dict[str, Any]:
        found = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        return {name: torch.from_numpy(array) for name, array in found.items()}

    generator = under("generator/") | under("generator_adamw/average/")
    weights = Weights(parse(Model, state["model"], path), generator, step=saved.step)
    earlier = state["origin"]["discriminator_updates"] if state["origin"] else 0
    if not (updates := earlier + int(state["discriminator_adamw/updates"])):
        return weights
    kinds, critics = parse(Discriminators, state["discriminator"], path), under("discriminator/")
    return weights._replace(discriminators=kinds, critics=critics, discriminator_updates=updates)


def _check(weights: Weights, path: Path) -> None:
    wanted, found = DAC(**plain(weights.model)).state_dict(), weights.generator
    for name in sorted(wanted.keys() | found.keys(), key=str):
        if name not in found:
            problem = "is missing"
        elif name not in wanted:
            problem = "is no part of a DAC"
        elif not isinstance(found[name], Tensor) or found[name].shape != wanted[name].shape:
            problem = f"is not of the shape {list(wanted[name].shape)}"
        elif not found[name].isfinite().all():
            problem = "is not finite"
        else:
            continue
        raise UserError(
            f"{path}: the weights do not fit the model described: {name} {problem}. Save the "
            "model again, or choose another."
        )

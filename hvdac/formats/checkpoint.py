"""Reads the codec in a run's checkpoint, with its discriminator and its losses."""

from pathlib import Path

from torch import Tensor

from hvdac.engine import checkpoints
from hvdac.engine.upgrade import holds_codec
from hvdac.formats import own
from hvdac.formats.table import CHOICES
from hvdac.formats.weights import Format, Origin, Weights
from hvdac.torchkit.arrays import to_torch
from hvdac.util.errors import UserError


def locate(path: Path) -> Path | None:
    """Knows a damaged checkpoint by its name, which an export may have too."""
    is_file = path.match("step-*.safetensors") and not own.locate(path)
    is_folder = checkpoints.Checkpoints(path).list() and not (path / "config.json").exists()
    return path if is_file or is_folder or checkpoints.peek(path) else None


def read(path: Path, sample_rate: int | None) -> Weights:
    saved = checkpoints.read(path)
    state = saved.state
    if not holds_codec(state):
        raise UserError(f"{path} is a checkpoint of another task than the codec. {CHOICES}")

    def under(prefix: str) -> dict[str, Tensor]:
        names = (name for name in state if name.startswith(prefix))
        return {name.removeprefix(prefix): to_torch(state[name]) for name in names}

    ema = under("generator_adamw/average/")
    generator = {name: ema.get(name, tensor) for name, tensor in under("generator/").items()}
    origin = Origin(**state["origin"]) if state["origin"] else None
    updates = 0
    if "discriminator_adamw/updates" in state:
        updates = int(state["discriminator_adamw/updates"])
        updates += origin.discriminator_updates if origin else 0
    return Weights(
        state["model"],
        generator,
        state["loudness"],
        saved.step,
        discriminator=under("discriminator/") if updates else None,
        discriminator_settings=state["discriminator"],
        discriminator_updates=updates,
        losses=under("losses/"),
        origin=origin,
        mono=saved.definition.get("data.mono", "mix"),
        credit=origin.credit if origin else None,
    )


FORMAT = Format(locate, read, choose=checkpoints.choose)

"""Loads a trained codec, for a program or for another workflow."""

import os
from pathlib import Path
from typing import Any

import torch

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.codec.facts import facts_of
from hvdac.codec.trained import TrainedCodec, codec_of
from hvdac.config.loading import load_config, presets
from hvdac.formats.load import load_weights
from hvdac.formats.weights import Weights
from hvdac.torchkit.compute import Compute
from hvdac.torchkit.device import set_up_device
from hvdac.util import imports
from hvdac.util.errors import UserError
from hvdac.util.settings import parse
from hvdac.workflows.common import Device, PathLike, model_name, sheltered


def load(
    model: PathLike,
    *,
    checkpoint: str | int = "latest",
    device: str | torch.device = "auto",
    trust: PathLike | None = None,
) -> TrainedCodec:
    """Loads a codec that can `encode` audio and `decode` tokens.

    Args:
        model: A run's folder, an export, or anything else that `hvdac train --init` takes.
        checkpoint: Of a run: "latest", "best", a step, or a milestone's name.
        device: Any torch device. "auto" is a GPU if there is one.
        trust: For a codec of your own class, unless its module is already imported: the run's
            config, or the module's file or name. Importing it runs its code.
    """
    with sheltered():
        import_trusted(trust)
        weights = load_weights(model_name(model), str(checkpoint))
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise UserError(f"The device {device} cannot be used ({cause}). Try cpu.") from error
        return codec_of(weights, device)


def import_trusted(trust: PathLike | None) -> None:
    """Imports the module that the user has named, or those that the user's config names."""
    if trust is None:
        return
    name, path = os.fspath(trust), Path(trust)
    try:
        if path.suffix == ".py":
            path.open().close()  # or a module of the same name elsewhere would be imported
            imports.import_module(path.stem, [path.parent])
        elif path.is_file() or name in presets() or not name.replace(".", "_").isidentifier():
            load_config(name)
        else:
            imports.import_module(name, [Path()])
    except ValueError as error:
        raise UserError(f"--trust {name}: {error}.") from error


def share_weights(
    cluster: Cluster, model: PathLike, checkpoint: str | int, trust: PathLike | None
) -> Weights:
    """Reads the weights on rank 0, since the other nodes may not see them, and broadcasts them."""
    import_trusted(trust)

    def read() -> Weights:
        return load_weights(model_name(model), str(checkpoint))._replace(discriminator=None)

    return on_rank_zero(cluster, read)


def rank_device(cluster: Cluster, device: Device) -> torch.device:
    """Sets this rank's device up for recordings of any length."""
    compute = parse(Compute, {"device": device}, "The arguments")
    return set_up_device(cluster, compute, fixed_shapes=False)


def on_device(weights: Weights, cluster: Cluster, device: Device) -> TrainedCodec:
    """Builds the codec on this rank's device."""
    return codec_of(weights, rank_device(cluster, device))


def info(model: str, checkpoint: str, trust: str | None) -> dict[str, Any]:
    """Returns the codec's rates, size, latency and arithmetic."""
    with sheltered():
        return facts_of(load(model, checkpoint=checkpoint, device="cpu", trust=trust))

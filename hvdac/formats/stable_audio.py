"""Reads Oobleck as stable-audio-tools saves it: alone, in a training checkpoint or in a model."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdac.formats import oobleck
from hvdac.formats.common import files
from hvdac.formats.weights import Format, Weights
from hvdac.util.console import say
from hvdac.util.errors import UserError

_FIRST_LAYER = "encoder.layers.0.bias"
_CONFIG = "model_config.json"
_FILES = "model.safetensors", "model.ckpt"


def locate(path: Path) -> Path | None:
    """Finds the file in a model's folder, and knows it by its tensors."""
    if (path / _CONFIG).exists():
        path = next((path / name for name in _FILES if (path / name).exists()), path)
    return path if any(name.endswith(_FIRST_LAYER) for name in files.tensor_names(path)) else None


def read(path: Path, sample_rate: int | None) -> Weights:
    contents = files.read_saved(path)
    saved, config = contents["state_dict"], contents.get("model_config", {})  # as in a checkpoint
    prefixes = [name.removesuffix(_FIRST_LAYER) for name in saved if name.endswith(_FIRST_LAYER)]
    # A training checkpoint has an EMA, which is what the library's own unwrapping takes.
    prefix = min(prefixes, key=lambda one: ("ema_model." not in one, len(one)))
    own = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    tensors = {
        _our_name(name): tensor.view(1, -1, 1) if name.endswith(("alpha", "beta")) else tensor
        for name, tensor in files.renamed(own).items()
        if name.startswith(("encoder.", "decoder."))
    }
    for beside in (f"{path.stem}_config.json", _CONFIG):
        config = config or files.read_json(path.with_name(beside))
    rate = config.get("sample_rate", sample_rate)
    try:
        arguments = _shown_by(tensors, rate or oobleck.OobleckArguments.sampling_rate)
        has_tanh = _has_tanh(config)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is an autoencoder of stable-audio-tools, but no Oobleck VAE with Snake. Score "
            "its output as decoded:FOLDER."
        ) from error
    if rate is None and arguments != oobleck.OobleckArguments():
        files.assumed_rate(path, None, _CONFIG)  # which refuses it
    if not config:
        say(
            f"{path} has no {_CONFIG} beside it, so it is taken to be for "
            f"{arguments.sampling_rate} Hz, and like Stable Audio's to end with no tanh."
        )
    section = {"type": "vae"} | oobleck.to_settings(arguments)
    if has_tanh:  # before which our last layer has a bias
        last = f"decoder.model.{len(arguments.downsampling_ratios) + 2}.bias"
        section["decoder_head"], tensors[last] = "tanh", torch.zeros(arguments.audio_channels)
    return Weights(section, tensors)


def _our_name(name: str) -> str:
    return re.sub(r"^decoder\.block", "decoder.model", name.replace(".layers.", ".block."))


def _shown_by(tensors: dict[str, Tensor], rate: int) -> oobleck.OobleckArguments:
    """Returns the arguments that the shapes give."""
    shapes = files.shapes(tensors, "encoder.block.{}.block.4.weight_v", 1)
    width, channels, _ = tensors["encoder.block.0.weight_v"].shape
    latents = tensors["decoder.model.0.weight_v"].shape[1]
    if len(tensors[f"encoder.block.{len(shapes) + 2}.bias"]) != 2 * latents:
        raise ValueError("its encoder gives no means and scales")
    return oobleck.OobleckArguments(
        encoder_hidden_size=width,
        downsampling_ratios=tuple(shape[2] // 2 for shape in shapes),
        channel_multiples=tuple(math.ceil(shape[0] / width) for shape in shapes),
        decoder_channels=tensors[f"decoder.model.{len(shapes) + 1}.alpha"].numel(),
        decoder_input_channels=latents,
        audio_channels=channels,
        sampling_rate=rate,
    )


def _has_tanh(config: dict[str, Any]) -> bool:
    """Tells whether the decoder ends with a tanh. Raises `ValueError` for another kind of model."""
    if not config:
        return False
    model = config["model"]
    autoencoder = model["pretransform"]["config"] if "pretransform" in model else model
    decoder = autoencoder["decoder"]
    tanhs = decoder["config"].get("final_tanh", True) + decoder.get("soft_clip", False)
    if tanhs > 1 or autoencoder.get("bottleneck", {"type": "vae"})["type"] != "vae":
        raise ValueError("hvdac has no such layers")
    return bool(tanhs)


FORMAT = Format(
    locate, read, hub_files=lambda folder: _FILES if (folder / _CONFIG).exists() else ()
)

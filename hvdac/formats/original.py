"""Finds the codec through which a new decoder encodes."""

import os
import re
from pathlib import Path
from typing import Any

from hvdac.formats.load import load_weights
from hvdac.formats.weights import Weights
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import TYPE, NewDecoder
from hvdac.util.errors import UserError

_CURE = (
    "It decodes without it. To encode, say where the original is now, with `hvdac export MODEL "
    "--original PATH --out NEW.safetensors`, or to its run with --init."
)


def place_of(source: str, original: Weights) -> dict[str, Any]:
    """Returns the settings by which a new decoder finds its original from any folder."""
    path = Path(source)
    step = original.step if path.is_dir() else None  # since a run may train on
    return {
        "original_source": str(path.resolve()) if path.exists() else source,
        "original_step": step,
    }


def encoder_of(codec: Codec) -> Codec:
    """Returns the codec itself, or for a new decoder its original, which is loaded at first use."""
    if not isinstance(codec, NewDecoder):
        return codec
    if not (original := codec.original()):
        own = codec.config
        original = _load(own.original_source, own.original_step, own.original.encoder).build()
        codec.set_original(original.requires_grad_(False))
    return original.to(codec.embed.weight.device)


def with_original(weights: Weights, source: str) -> Weights:
    """Returns a new decoder that looks for its original at `source`."""
    if weights.model["type"] != TYPE:
        raise UserError("This model has an encoder of its own. Leave --original out.")
    step = weights.model["original_step"] if Path(source, "checkpoints").is_dir() else None
    original = _load(source, step, weights.encoder_digest())
    return weights._replace(model=weights.model | place_of(source, original))


def for_folder(weights: Weights, folder: Path) -> Weights:
    """Returns weights to publish in `folder`, from which any original's path is then relative."""
    if weights.model["type"] != TYPE or not os.path.isabs(
        source := weights.model["original_source"]
    ):
        return weights
    relative = os.path.join(".", os.path.relpath(source, folder.resolve()))
    return weights._replace(model=weights.model | {"original_source": relative})


def _load(source: str, step: int | None, encoder: str) -> Weights:
    try:
        weights = load_weights(source, "latest" if step is None else str(step))
    except UserError as error:
        cause = re.split(r"\.\s", str(error))[0]
        raise UserError(f"This decoder's original cannot be loaded: {cause}. {_CURE}") from error
    if weights.encoder_digest() != encoder or weights.model["type"] == TYPE:
        raise UserError(f"{source} is not the codec whose codes this decoder takes. {_CURE}")
    return weights

"""Finds the codec through which a new decoder encodes."""

import re
from pathlib import Path

from hvdac.formats.load import load_weights
from hvdac.formats.weights import Weights
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import TYPE, NewDecoder
from hvdac.util.errors import UserError

_CURE = (
    "It decodes without it. To encode, say where the original is now, with: hvdac export MODEL "
    "--original PATH --out NEW.safetensors"
)


def lasting_name(source: str) -> str:
    """Returns a name that finds the model from any folder: its absolute path, or its hub name."""
    return str(Path(source).resolve()) if Path(source).exists() else source


def encoder_of(codec: Codec) -> Codec:
    """Returns the codec itself, or for a new decoder its original, which is loaded at first use."""
    if not isinstance(codec, NewDecoder):
        return codec
    if not (original := codec.original()):
        original = _load(codec.config.original.source, codec.config.original.encoder).build()
        codec.set_original(original.requires_grad_(False))
    return original.to(codec.embed.weight.device)


def with_original(weights: Weights, source: str) -> Weights:
    """Returns a new decoder that looks for its original at `source`."""
    if weights.model["type"] != TYPE:
        raise UserError("This model has an encoder of its own. Leave --original out.")
    _load(source, weights.encoder_digest())
    original = weights.model["original"] | {"source": lasting_name(source)}
    return weights._replace(model=weights.model | {"original": original})


def _load(source: str, encoder: str) -> Weights:
    try:
        weights = load_weights(source)
    except UserError as error:
        cause = re.split(r"\.\s", str(error))[0]
        raise UserError(f"This decoder's original cannot be loaded: {cause}. {_CURE}") from error
    if weights.encoder_digest() != encoder or weights.model["type"] == TYPE:
        raise UserError(f"{source} is not the codec whose codes this decoder takes. {_CURE}")
    return weights

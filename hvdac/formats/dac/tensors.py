"""Recognises a DAC's tensors under the names that other programs save them by."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdac.audio.loudness import LevelRule

_FIRST_LAYER = "encoder.block.0.weight_v"
_PARAMETRIZED = {  # the names of torch's newer weight norm
    ".parametrizations.weight.original0": ".weight_g",
    ".parametrizations.weight.original1": ".weight_v",
}


class Saved(NamedTuple):
    """What a file or folder says of a DAC."""

    arguments: dict[str, Any]  # of the package's `DAC`; it may give none, or only some
    tensors: dict[str, Tensor]
    loudness: LevelRule | None = None  # only hvdac's exports record it
    discriminator: dict[str, Tensor] | None = None


def renamed(tensors: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the tensors in fp32, with the older names of weight norm."""
    found = {}
    for key, value in tensors.items():
        name = str(key)
        for new, old in _PARAMETRIZED.items():
            name = name.replace(new, old)
        found[name] = value.detach().float() if isinstance(value, Tensor) else value
    return found


def parametrized(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors with the newer names of weight norm."""
    found = {}
    for name, tensor in tensors.items():
        for new, old in _PARAMETRIZED.items():
            name = name.replace(old, new)
        found[name] = tensor
    return found


def save_torch(values: Any, path: Path) -> None:
    packed = io.BytesIO()  # torch's own writer does not tell a full disk from any other fault
    torch.save(values, packed)
    path.write_bytes(packed.getbuffer())


def prefixes(tensors: Mapping[str, Any]) -> list[str]:
    """Returns the prefix of each DAC among the tensors, such as "module." or ""."""
    return [name.removesuffix(_FIRST_LAYER) for name in tensors if name.endswith(_FIRST_LAYER)]


def architecture(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Returns every argument of `DAC` but the sample rate, or None if a tensor is missing."""

    def shapes(pattern: str, first: int) -> list[Any]:
        found: list[Any] = []
        while (name := pattern.format(first + len(found))) in tensors:
            found.append(tensors[name].shape)
        return found

    try:
        codebooks = shapes("quantizer.quantizers.{}.codebook.weight", 0)
        decoder_dim, latent_dim, _ = tensors["decoder.model.0.weight_v"].shape
        return {  # each strided layer's kernel is twice its stride
            "encoder_dim": len(tensors[_FIRST_LAYER]),
            "encoder_rates": [s[2] // 2 for s in shapes("encoder.block.{}.block.4.weight_v", 1)],
            "latent_dim": latent_dim,
            "decoder_dim": decoder_dim,
            "decoder_rates": [s[2] // 2 for s in shapes("decoder.model.{}.block.1.weight_v", 1)],
            "n_codebooks": len(codebooks),
            "codebook_size": codebooks[0][0],
            "codebook_dim": codebooks[0][1],
        }
    except (LookupError, AttributeError, TypeError, ValueError):
        return None

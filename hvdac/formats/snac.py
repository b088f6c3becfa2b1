"""SNAC (Siuzdak et al., 2024): the folder that `snac.SNAC.from_pretrained` reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdac.formats.common import files
from hvdac.formats.common.repository import TRANSFORMERS_FILES
from hvdac.formats.common.translation import Translation
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.conv.attention import rotary_frequencies
from hvdac.models.conv.config import RvqConfig
from hvdac.util.settings import parse, plain

_WEIGHTS = "pytorch_model.bin"
_FREQUENCIES = "rel_pos.inv_freq"  # a constant that the package saves with each attention layer


@dataclass(frozen=True)
class SnacArguments:
    """The arguments of the package's `SNAC`, with its defaults."""

    sampling_rate: int = 44100
    encoder_dim: int = 64
    encoder_rates: tuple[int, ...] = (3, 3, 7, 7)
    latent_dim: int | None = None  # the package works only if it is the encoder's last width
    decoder_dim: int = 1536
    decoder_rates: tuple[int, ...] = (7, 7, 3, 3)
    attn_window_size: int | None = 32
    codebook_size: int = 4096
    codebook_dim: int = 8
    vq_strides: tuple[int, ...] = (8, 4, 2, 1)
    noise: bool = True
    depthwise: bool = True


_SHARED = (
    *("encoder_dim", "encoder_rates", "decoder_dim", "decoder_rates"),
    *("codebook_size", "codebook_dim", "noise", "depthwise"),
)


def to_arguments(config: RvqConfig) -> SnacArguments:
    strides = config.codebook_strides or (1,) * config.n_codebooks
    if any(strides[0] % stride for stride in strides):  # it pads audio for the first alone
        raise ValueError("each of model.codebook_strides must divide the first")
    return SnacArguments(
        sampling_rate=config.sample_rate,
        attn_window_size=config.attention_window,
        vq_strides=strides,
        **{key: getattr(config, key) for key in _SHARED},
    )


def to_settings(arguments: SnacArguments) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in _SHARED} | {
        "sample_rate": arguments.sampling_rate,
        "attention_window": arguments.attn_window_size,
        "n_codebooks": len(arguments.vq_strides),
        "codebook_strides": arguments.vq_strides,
        "encoder_head": "snac",
    }


TRANSLATION = Translation(RvqConfig, to_arguments, to_settings)


def locate(path: Path) -> Path | None:
    folder = path.parent if path.name in (_WEIGHTS, "config.json") else path
    return folder if "vq_strides" in files.read_json(folder / "config.json") else None


def read(folder: Path, sample_rate: int | None) -> Weights:
    arguments = parse(
        SnacArguments, files.read_json(folder / "config.json"), folder / "config.json"
    )
    tensors = files.read_tensors(folder, _WEIGHTS, "model.safetensors")
    return Weights(
        {"type": "rvq"} | to_settings(arguments),
        {name: tensor for name, tensor in tensors.items() if not name.endswith(_FREQUENCIES)},
    ).with_notes(files.read_json(folder / files.NOTES))


def write(weights: Weights, folder: Path) -> None:
    arguments, tensors = TRANSLATION.arguments(weights), weights.generator
    for new, old in files.PARAMETRIZED.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    attentions = [name.removesuffix("to_qkv.weight") for name in tensors if "to_qkv" in name]
    constants = {prefix + _FREQUENCIES: rotary_frequencies() for prefix in attentions}
    files.save_torch(tensors | constants, folder / _WEIGHTS)
    (folder / "config.json").write_text(json.dumps(plain(arguments), indent=2))
    (folder / files.NOTES).write_text(json.dumps(weights.notes()))


def build(arguments: SnacArguments) -> Any:
    """Returns the package's own module, with random weights."""
    return files.import_owner("snac").SNAC(**plain(arguments))


def reload(folder: Path, weights: Weights) -> Reloaded:
    model = files.import_owner("snac").SNAC.from_pretrained(str(folder))

    def encode(audio: Tensor) -> Tensor:
        pairs = zip(model.encode(audio), model.vq_strides, strict=True)
        return torch.stack([codes.repeat_interleave(stride, 1) for codes, stride in pairs], 1)

    def decode(codes: Tensor) -> Tensor:
        return model.decode([codes[:, i, ::stride] for i, stride in enumerate(model.vq_strides)])

    return Reloaded(encode, decode)


FORMAT = Format(
    locate,
    read,
    hub_files=lambda folder: TRANSFORMERS_FILES if locate(folder) else (),
    write=write,
    files=(_WEIGHTS, "config.json"),
    is_default_for_family=True,
    misfit=TRANSLATION.misfit,
    usage='from snac import SNAC\n\nmodel = SNAC.from_pretrained(".")',
    owner="the `snac` package",
    reload=reload,
)

"""Oobleck, the VAE of Stable Audio and ACE-Step: the folder of diffusers' `AutoencoderOobleck`."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.formats.common import files
from hvdac.formats.common.translation import Translation
from hvdac.formats.dac_transformers import layer_names
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.conv.config import VaeConfig
from hvdac.util.settings import parse, plain

_CLASS = "AutoencoderOobleck"
_WEIGHTS = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"


@dataclass(frozen=True)
class OobleckArguments:
    """The arguments of `AutoencoderOobleck`, with its defaults."""

    encoder_hidden_size: int = 128
    downsampling_ratios: tuple[int, ...] = (2, 4, 4, 8, 8)
    channel_multiples: tuple[int, ...] = (1, 2, 4, 8, 16)
    decoder_channels: int = 128
    decoder_input_channels: int = 64
    audio_channels: int = 2
    sampling_rate: int = 44100


def to_arguments(config: VaeConfig) -> OobleckArguments:
    if config.encoder_dim != 2 * config.latent_dim:
        raise ValueError("model.encoder_dim must be twice model.latent_dim")
    first, *widths = config.encoder_channels()
    return OobleckArguments(
        encoder_hidden_size=first,
        downsampling_ratios=config.encoder_rates,
        channel_multiples=tuple(math.ceil(width / first) for width in widths),
        decoder_channels=config.decoder_channels()[-1],
        decoder_input_channels=config.latent_dim,
        audio_channels=config.audio_channels,
        sampling_rate=config.sample_rate,
    )


def to_settings(arguments: OobleckArguments) -> dict[str, Any]:
    strides, multiples = arguments.downsampling_ratios, arguments.channel_multiples
    widest, *narrower = (arguments.decoder_channels * one for one in (*multiples[::-1], 1))
    return {
        "sample_rate": arguments.sampling_rate,
        "audio_channels": arguments.audio_channels,
        "encoder_dim": arguments.encoder_hidden_size,
        "encoder_rates": strides,
        "encoder_widths": [arguments.encoder_hidden_size * one for one in multiples],
        "latent_dim": arguments.decoder_input_channels,
        "decoder_dim": widest,
        "decoder_rates": strides[::-1],
        "decoder_widths": narrower,
        "activation": "snake_beta",
        "decoder_head": "linear",
        "output_padding": False,
        "scale": "softplus",
    }


TRANSLATION = Translation(VaeConfig, to_arguments, to_settings)


def locate(path: Path) -> Path | None:
    """Also finds the VAE within a whole pipeline's folder."""
    folders = [path.parent] if path.name in (*_WEIGHTS, "config.json") else [path, path / "vae"]
    for folder in folders:
        if files.read_json(folder / "config.json").get("_class_name") == _CLASS:
            return folder
    return None


def hub_files(folder: Path) -> list[str]:
    found = locate(folder)
    return [str(found.relative_to(folder) / name) for name in _WEIGHTS] if found else []


def read(folder: Path, sample_rate: int | None) -> Weights:
    saved, keys = files.read_json(folder / "config.json"), dataclasses.asdict(OobleckArguments())
    own = {key: value for key, value in saved.items() if key in keys}  # as diffusers does
    arguments = parse(OobleckArguments, own, folder / "config.json")
    names = {theirs: ours for ours, theirs in _names(arguments).items()}
    return Weights(
        {"type": "vae"} | to_settings(arguments),
        _with_layers_renamed(files.read_tensors(folder, *_WEIGHTS), names),
    ).with_notes(files.read_json(folder / files.NOTES))


def write(weights: Weights, folder: Path) -> None:
    arguments = TRANSLATION.arguments(weights)
    theirs = _with_layers_renamed(weights.generator, _names(arguments))
    (folder / _WEIGHTS[0]).write_bytes(safetensors.torch.save(theirs, {"format": "pt"}))
    config = {"_class_name": _CLASS} | plain(arguments)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / files.NOTES).write_text(json.dumps(weights.notes()))


def build(arguments: OobleckArguments) -> Any:
    """Returns diffusers' own module, with random weights."""
    return files.import_owner("diffusers").AutoencoderOobleck(**plain(arguments))


def reload(folder: Path, weights: Weights) -> Reloaded:
    kind = files.import_owner("diffusers").AutoencoderOobleck
    model = kind.from_pretrained(folder, low_cpu_mem_usage=False)  # which would need accelerate

    def encode(audio: Tensor) -> Tensor:
        padded = F.pad(audio, (0, -audio.shape[2] % model.hop_length))
        return model.encode(padded).latent_dist.mode()

    return Reloaded(encode, lambda latents: model.decode(latents).sample)


def _names(arguments: OobleckArguments) -> dict[str, str]:
    """Returns diffusers' name for each of our layers, which is that of transformers' DAC."""
    return layer_names(len(arguments.downsampling_ratios))


def _with_layers_renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    parts = ((*name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {f"{names.get(layer, layer)}.{kind}": tensor for layer, _, kind, tensor in parts}


FORMAT = Format(
    locate,
    read,
    hub_files=hub_files,
    write=write,
    files=(_WEIGHTS[0], "config.json"),
    is_default_for_family=True,
    misfit=TRANSLATION.misfit,
    usage='import diffusers\n\nmodel = diffusers.AutoencoderOobleck.from_pretrained(".")',
    owner="diffusers",
    reload=reload,
)

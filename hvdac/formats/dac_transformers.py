"""Reads and writes transformers' `DacModel`, whose layers have other names and no weight norm."""

import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from hvdac.formats import dac_file
from hvdac.formats.common.files import read_json, read_tensors
from hvdac.formats.common.repository import TRANSFORMERS_FILES
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.conv.config import RvqConfig
from hvdac.models.dac.model import DacConfig
from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers

_KEYS = {
    "sample_rate": "sampling_rate",
    "encoder_dim": "encoder_hidden_size",
    "encoder_rates": "downsampling_ratios",
    "latent_dim": "hidden_size",
    "decoder_dim": "decoder_hidden_size",
    "decoder_rates": "upsampling_ratios",
    "n_codebooks": "n_codebooks",
    "codebook_size": "codebook_size",
    "codebook_dim": "codebook_dim",
}
_NOTED = "hvdac_"  # begins each of our keys in config.json
_PARLERS_RATE = 44100  # the default of its `DACConfig`, which its published config.json leaves out


def locate(path: Path) -> Path | None:
    folder = path.parent if path.name == "model.safetensors" else path
    config = read_json(folder / "config.json")  # Parler-TTS's layout may not name its type
    is_another = config.keys() & {"_class_name", "vq_strides"}
    return folder if (folder / "config.json").exists() and not is_another else None


def hub_files(folder: Path) -> tuple[str, ...]:
    is_dac = read_json(folder / "config.json").get("model_type") in ("dac", "dac_on_the_hub")
    return TRANSFORMERS_FILES if is_dac else ()


def read(folder: Path, sample_rate: int | None) -> Weights:
    """Reads a `DacModel`, or Parler-TTS's layout, which has the package's own tensors.

    Neither library levels audio, so only a folder that hvdac has exported has a loudness.
    """
    try:
        config = read_json(folder / "config.json")
        saved = _read_tensors(folder)
        arguments = {ours: config[theirs] for ours, theirs in _KEYS.items() if theirs in config}
        if dac_file.prefixes(
            saved
        ):  # the config of that layout leaves most of the architecture out
            rate = config.get("sampling_rate", config.get("sample_rate", _PARLERS_RATE))
            return dac_file.described(Weights({"sample_rate": rate}, saved), folder, None)
        arguments.setdefault("decoder_rates", arguments["encoder_rates"][::-1])
        arguments.setdefault("sample_rate", 16000)  # as transformers would
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = first_line(error)
        raise UserError(
            f"{folder} is not a whole DacModel ({cause}). Write it again with save_pretrained."
        ) from error
    layers = {theirs: ours for ours, theirs in layer_names(len(arguments["encoder_rates"])).items()}
    tensors: dict[str, Tensor] = {}
    for name, tensor in saved.items():
        layer, _, kind = name.rpartition(".")
        name = f"{layers.get(layer, layer)}.{kind}"
        if kind == "weight" and tensor.ndim == 3:
            length = torch.norm_except_dim(tensor)
            tensors |= {f"{name}_g": length, f"{name}_v": tensor.where(length > 0, 1)}
        else:
            tensors[name] = tensor
    notes = {key.removeprefix(_NOTED): config[key] for key in config if key.startswith(_NOTED)}
    return Weights(arguments, tensors).with_notes(notes)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    shards = sorted(folder.glob("model-*.safetensors"))
    if shards and not (folder / "model.safetensors").exists():
        return {k: v for shard in shards for k, v in read_tensors(folder, shard.name).items()}
    return read_tensors(folder, "model.safetensors", "pytorch_model.bin")


def to_arguments(config: RvqConfig) -> DacConfig:
    if config.codebook_size.bit_count() != 1:
        raise ValueError("it takes only codebook sizes of 2^n")
    if config.decoder_rates != config.encoder_rates[::-1]:
        raise ValueError("it takes only a decoder that mirrors the encoder")
    return dac_file.to_arguments(config)


TRANSLATION = dac_file.TRANSLATION._replace(to_arguments=to_arguments)


def write(weights: Weights, folder: Path) -> None:
    """Writes a folder for `DacModel.from_pretrained` and `AutoFeatureExtractor`."""
    model, tensors = TRANSLATION.arguments(weights), weights.generator
    layers, folded = layer_names(len(model.encoder_rates)), {}
    for name, tensor in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind == "weight_v":
            # In this order, a weight that `read` split and training left alone keeps its bits.
            scale = tensors[f"{layer}.weight_g"] / torch.norm_except_dim(tensor)
            kind, tensor = "weight", tensor * scale
        if kind != "weight_g":
            folded[f"{layers.get(layer, layer)}.{kind}"] = tensor.contiguous()
    transformers, hop = import_transformers(), math.prod(model.encoder_rates)
    settings = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()}
    settings = {key: value for key, value in settings.items() if value is not None}
    settings |= {_NOTED + key: value for key, value in weights.notes().items()}
    config = transformers.DacConfig(**settings, architectures=["DacModel"])
    config.save_pretrained(folder)
    extractor = transformers.DacFeatureExtractor(sampling_rate=model.sample_rate, hop_length=hop)
    extractor.save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(folded, {"format": "pt"}))


def reload(folder: Path, weights: Weights) -> Reloaded:
    transformers = import_transformers()
    model = transformers.DacModel.from_pretrained(folder).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)

    def encode(audio: Tensor) -> Tensor:
        rate = weights.model["sample_rate"]
        inputs = extractor(audio[0, 0].numpy(), sampling_rate=rate, return_tensors="pt")
        return torch.as_tensor(model.encode(inputs["input_values"]).audio_codes)

    return Reloaded(encode, lambda codes: model.decode(audio_codes=codes).audio_values)


def layer_names(strides: int) -> dict[str, str]:
    """Returns transformers' name for each of the package's layers. The quantizer's are the same."""
    units = ["res_unit1", "res_unit2", "res_unit3"]
    names = {}
    for part, sequence, block in (
        ("encoder", "block", [*units, "snake1", "conv1"]),
        ("decoder", "model", ["snake1", "conv_t1", *units]),
    ):
        for i, name in ((0, "conv1"), (strides + 1, "snake1"), (strides + 2, "conv2")):
            names[f"{part}.{sequence}.{i}"] = f"{part}.{name}"
        for i in range(strides):
            for j, name in enumerate(block):
                ours, theirs = f"{part}.{sequence}.{i + 1}.block.{j}", f"{part}.block.{i}.{name}"
                names[ours] = theirs
                for k, inner in enumerate(("snake1", "conv1", "snake2", "conv2")):
                    names[f"{ours}.block.{k}"] = f"{theirs}.{inner}"
    return names


FORMAT = Format(
    locate,
    read,
    hub_files=hub_files,
    write=write,
    files=("model.safetensors", "config.json", "preprocessor_config.json"),
    misfit=TRANSLATION.misfit,
    usage='import transformers\n\nmodel = transformers.AutoModel.from_pretrained(".")',
    owner="transformers",
    reload=reload,
)

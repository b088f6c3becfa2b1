"""VoxCPM's causal VAE: the `audiovae.pth` or `audiovae.safetensors` beside its language model."""

import functools
import importlib.util
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hvdac.formats.common import files
from hvdac.formats.common.translation import Translation
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.conv.config import VaeConfig
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import plain

_FILES = "audiovae.safetensors", "audiovae.pth"  # in the order in which the package looks
_HEADS = "encoder.fc_mu", "encoder.fc_logvar"  # which are the two halves of our last layer
_KINDS = "weight_v", "weight_g", "bias"
_NOTES = "hvdac_notes"


@dataclass(frozen=True)
class VoxcpmArguments:
    """The package's `AudioVAEConfig`, with its defaults."""

    encoder_dim: int = 128
    encoder_rates: tuple[int, ...] = (2, 5, 8, 8)
    latent_dim: int = 64
    decoder_dim: int = 1536
    decoder_rates: tuple[int, ...] = (8, 8, 5, 2)
    depthwise: bool = True
    sample_rate: int = 16000
    use_noise_block: bool = False


def to_arguments(config: VaeConfig) -> VoxcpmArguments:
    shared = {
        key: getattr(config, key) for key in vars(VoxcpmArguments()) if key != "use_noise_block"
    }
    return VoxcpmArguments(**shared, use_noise_block=config.noise)


def to_settings(arguments: VoxcpmArguments) -> dict[str, Any]:
    settings = plain(arguments) | {"causal": True, "encoder_head": "voxcpm"}
    settings["noise"] = settings.pop("use_noise_block")
    return settings


TRANSLATION = Translation(VaeConfig, to_arguments, to_settings)


def locate(path: Path) -> Path | None:
    """Finds the file in VoxCPM's folder, or knows it by its tensors."""
    if path.is_dir():
        return next((path / name for name in _FILES if (path / name).is_file()), None)
    return path if f"{_HEADS[0]}.bias" in files.tensor_names(path) else None


def check_name(path: Path) -> None:
    if path.name == _FILES[1] and (first := path.with_name(_FILES[0])).exists():
        raise UserError(f"VoxCPM would read {first}, and not {path}. Export to that name.")


def read(path: Path, sample_rate: int | None) -> Weights:
    notes, tensors = _contents(path)
    tensors = files.renamed(tensors)
    if any("sr_cond_model" in name for name in tensors):
        raise UserError(
            f"{path} is VoxCPM 2's VAE, whose decoder is conditioned on a sample rate. hvdac has "
            "no such layer. Give the VAE of VoxCPM 1 or 1.5."
        )
    try:
        arguments = _shown_by(tensors)
        for kind in _KINDS:
            halves = [tensors.pop(f"{head}.{kind}") for head in _HEADS]
            tensors[f"{_last_layer(arguments)}.{kind}"] = torch.cat(halves)
    except (LookupError, RuntimeError) as error:
        raise UserError(f"{path} lacks part of VoxCPM's VAE ({error}). Fetch it again.") from error
    rate, beside = notes.get("sample_rate"), files.read_json(path.with_name("config.json"))
    if rate is None and (
        "audio_vae_config" in beside or (beside and arguments == VoxcpmArguments())
    ):
        rate = (beside.get("audio_vae_config") or {}).get(
            "sample_rate", VoxcpmArguments.sample_rate
        )
    usual = VoxcpmArguments.sample_rate if arguments == VoxcpmArguments() else None
    rate = rate or files.assumed_rate(path, sample_rate or usual, "config.json")
    section = {"type": "vae"} | to_settings(replace(arguments, sample_rate=rate))
    return Weights(section, tensors).with_notes(notes)


def write(weights: Weights, path: Path) -> None:
    arguments, theirs = TRANSLATION.arguments(weights), dict(weights.generator)
    for kind in _KINDS:
        halves = theirs.pop(f"{_last_layer(arguments)}.{kind}").chunk(2)
        theirs |= {f"{h}.{kind}": half.clone() for h, half in zip(_HEADS, halves, strict=True)}
    facts = weights.notes() | {"sample_rate": arguments.sample_rate}
    notes = {_NOTES: json.dumps(facts | {"digest": files.digest_of(theirs)})}
    if path.suffix == ".safetensors":
        path.write_bytes(safetensors.torch.save(theirs, notes))
    else:
        files.save_torch({"state_dict": theirs} | notes, path)


def build(arguments: VoxcpmArguments) -> Any:
    """Returns the package's own module, with random weights."""
    module = _import_vae()
    return module.AudioVAE(module.AudioVAEConfig(**plain(arguments)))


def reload(path: Path, weights: Weights) -> Reloaded:
    if (arguments := TRANSLATION.arguments(weights)) != VoxcpmArguments():
        needed = json.dumps({"audio_vae_config": plain(arguments)})
        say(f"This VAE does not have VoxCPM's default sizes, so its config.json needs: {needed}")
    model = build(arguments).eval()
    model.load_state_dict(_contents(path)[1])
    return Reloaded(lambda audio: model.encode(audio, arguments.sample_rate), model.decode)


@functools.cache
def _import_vae() -> Any:
    """Imports the VAE's file alone, since the rest of the package needs many heavy libraries."""
    package = importlib.util.find_spec("voxcpm")
    file = Path(package.origin or "" if package else "").parent / "modules/audiovae/audio_vae.py"
    spec = importlib.util.spec_from_file_location("voxcpm_audio_vae", file)
    if not (package and file.is_file() and spec and spec.loader):
        raise UserError("This needs VoxCPM's code. Run `pip install --no-deps 'voxcpm>=2'`.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _contents(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns an export's notes, and the file's tensors."""
    saved = files.read_saved(path)
    try:
        return dict(json.loads(saved.get(_NOTES, "{}"))), saved["state_dict"]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Fetch it again.") from error


def _last_layer(arguments: VoxcpmArguments) -> str:
    return f"encoder.block.{len(arguments.encoder_rates) + 1}"


def _shown_by(tensors: dict[str, Tensor]) -> VoxcpmArguments:
    """Returns every argument but the sample rate, from the shapes."""
    depthwise = "decoder.model.1.weight_v" in tensors
    first_block = 2 if depthwise else 1
    return VoxcpmArguments(
        encoder_dim=len(tensors["encoder.block.0.bias"]),
        encoder_rates=files.strides(tensors, "encoder.block.{}.block.4.weight_v", 1),
        latent_dim=len(tensors[f"{_HEADS[0]}.bias"]),
        decoder_dim=len(tensors[f"decoder.model.{first_block - 1}.bias"]),
        decoder_rates=files.strides(tensors, "decoder.model.{}.block.1.weight_v", first_block),
        depthwise=depthwise,
        use_noise_block=any(".linear." in name for name in tensors),
    )


FORMAT = Format(
    locate,
    read,
    hub_files=lambda folder: _FILES,
    write=write,
    is_export=lambda path: files.is_as_exported(*_contents(path)),
    check_name=check_name,
    is_default_for=lambda path: path.name == _FILES[0],
    is_default_for_family=True,
    misfit=TRANSLATION.misfit,
    owner="VoxCPM",
    reload=reload,
)

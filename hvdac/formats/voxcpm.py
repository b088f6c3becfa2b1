"""VoxCPM's causal VAE: the `audiovae.pth` or `audiovae.safetensors` beside its language model."""

import contextlib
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

from hvdac.audio.loudness import LevelRule
from hvdac.formats import common
from hvdac.formats.dac.tensors import renamed, save_torch
from hvdac.models.conv.config import VaeConfig
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import plain

OWNER, BOTTLENECK, FILES = "VoxCPM", VaeConfig, ()
STEM = "audiovae"
_HEADS = "encoder.fc_mu", "encoder.fc_logvar"  # which are the two halves of our last layer
_KINDS = "weight_v", "weight_g", "bias"
_NOTES = "hvdac_notes"


@dataclass(frozen=True)
class Arguments:
    """The package's `AudioVAEConfig`, with its defaults."""

    encoder_dim: int = 128
    encoder_rates: tuple[int, ...] = (2, 5, 8, 8)
    latent_dim: int = 64
    decoder_dim: int = 1536
    decoder_rates: tuple[int, ...] = (8, 8, 5, 2)
    depthwise: bool = True
    sample_rate: int = 16000
    use_noise_block: bool = False


def to_arguments(config: VaeConfig) -> Arguments:
    shared = {key: getattr(config, key) for key in vars(Arguments()) if key != "use_noise_block"}
    return Arguments(**shared, use_noise_block=config.noise)


def to_settings(arguments: Arguments) -> dict[str, Any]:
    settings = plain(arguments) | {"causal": True, "encoder_head": "voxcpm"}
    settings["noise"] = settings.pop("use_noise_block")
    return settings


def locate(path: Path) -> Path | None:
    """Finds the file in VoxCPM's folder, in that package's order, or knows it by its tensors."""
    if path.is_dir():
        files = (path / f"{STEM}{suffix}" for suffix in (".safetensors", ".pth"))
        return next(filter(Path.is_file, files), None)
    with contextlib.suppress(UserError):  # the reader of DAC's files says what is wrong with it
        if f"{_HEADS[0]}.bias" in _contents(path)[0]:
            return path
    return None


def is_export(path: Path) -> bool:
    """Tells a file that hvdac wrote from VoxCPM's own, which may be a training checkpoint."""
    return bool(locate(path)) and common.is_as_exported(*_contents(path)[::-1])


def read(path: Path, sample_rate: int | None) -> common.Model:
    tensors, notes = _contents(path)
    tensors = renamed(tensors)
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
    rate, beside = notes.get("sample_rate"), common.read_json(path.with_name("config.json"))
    if rate is None and ("audio_vae_config" in beside or (beside and arguments == Arguments())):
        rate = (beside.get("audio_vae_config") or {}).get("sample_rate", Arguments.sample_rate)
    if rate is None:
        rate = sample_rate or (Arguments.sample_rate if arguments == Arguments() else None)
        if rate is None:
            raise UserError(
                f"{path} does not state its sample rate. Put VoxCPM's config.json beside it, or "
                "give it to --init, which uses the config's rate, or to `export --sample-rate HZ`."
            )
        say(f"{path} does not state its sample rate, so it is taken to be {rate} Hz.")
    section = {"type": "vae"} | to_settings(replace(arguments, sample_rate=rate))
    return common.Model(section, tensors, common.noted_loudness(notes, path))


def write(
    arguments: Arguments, tensors: dict[str, Tensor], loudness: LevelRule, path: Path
) -> None:
    theirs = dict(tensors)
    for kind in _KINDS:
        halves = theirs.pop(f"{_last_layer(arguments)}.{kind}").chunk(2)
        theirs |= {f"{h}.{kind}": half.clone() for h, half in zip(_HEADS, halves, strict=True)}
    facts = {"loudness": loudness, "sample_rate": arguments.sample_rate}
    notes = {_NOTES: json.dumps(facts | {"digest": common.digest_of(theirs)})}
    if path.suffix == ".safetensors":
        path.write_bytes(safetensors.torch.save(theirs, notes))
    else:
        save_torch({"state_dict": theirs} | notes, path)


def build(arguments: Arguments) -> Any:
    """Returns the package's own module, with random weights."""
    module = _import_vae()
    return module.AudioVAE(module.AudioVAEConfig(**plain(arguments)))


def reload(path: Path, arguments: Arguments) -> common.Reloaded:
    if arguments != Arguments():
        needed = json.dumps({"audio_vae_config": plain(arguments)})
        say(f"This VAE does not have VoxCPM's default sizes, so its config.json needs: {needed}")
    model = build(arguments).eval()
    model.load_state_dict(_contents(path)[0])
    return common.Reloaded(lambda audio: model.encode(audio, arguments.sample_rate), model.decode)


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


def _contents(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the file's tensors, which are mapped and not yet read, and an export's notes."""
    saved: dict[str, Any]
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                saved = {"state_dict": safetensors.torch.load_file(path)} | (file.metadata() or {})
        else:
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        return dict(saved.get("state_dict", saved)), dict(json.loads(saved.get(_NOTES, "{}")))
    except Exception as error:  # what a damaged pickle raises has no common type
        raise UserError(f"{path} is not a whole file of weights. Fetch it again.") from error


def _last_layer(arguments: Arguments) -> str:
    return f"encoder.block.{len(arguments.encoder_rates) + 1}"


def _shown_by(tensors: dict[str, Tensor]) -> Arguments:
    """Returns every argument but the sample rate, from the shapes. A kernel is twice its stride."""

    def strides(pattern: str, first: int) -> tuple[int, ...]:
        found: list[int] = []
        while (name := pattern.format(first + len(found))) in tensors:
            found.append(tensors[name].shape[2] // 2)
        return tuple(found)

    depthwise = "decoder.model.1.weight_v" in tensors
    first_block = 2 if depthwise else 1
    return Arguments(
        encoder_dim=len(tensors["encoder.block.0.bias"]),
        encoder_rates=strides("encoder.block.{}.block.4.weight_v", 1),
        latent_dim=len(tensors[f"{_HEADS[0]}.bias"]),
        decoder_dim=len(tensors[f"decoder.model.{first_block - 1}.bias"]),
        decoder_rates=strides("decoder.model.{}.block.1.weight_v", first_block),
        depthwise=depthwise,
        use_noise_block=any(".linear." in name for name in tensors),
    )

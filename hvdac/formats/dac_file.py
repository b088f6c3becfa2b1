"""A DAC in one file: that of `dac.DAC.save`, or any state_dict that a training script has saved.

Reading avoids `DAC.load`, which would run code from a file and overlook missing weights.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hvdac.formats.common import files, repository, torch_package
from hvdac.formats.common.translation import Translation
from hvdac.formats.table import CHOICES
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.conv.config import RvqConfig
from hvdac.models.dac.model import DacConfig
from hvdac.sampling.sampler import Sampling
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import parse, plain

_FIRST_LAYER = "encoder.block.0.weight_v"
_ARGUMENTS = [field.name for field in dataclasses.fields(DacConfig)]


def locate(path: Path) -> Path | None:
    """Takes any file, and the one beside a config.json that no library would find by its name."""
    if (path / "config.json").exists():
        return repository.lone_file(path)
    is_in_a_folder = path.name == "model.safetensors" and path.with_name("config.json").exists()
    return path if path.is_file() and not is_in_a_folder else None


def read(path: Path, sample_rate: int | None) -> Weights:
    return described(read_stated(path), path, sample_rate)


def read_stated(path: Path) -> Weights:
    """Returns all of a file's tensors, with whichever of the DAC's arguments it states."""
    saved = torch_package.read(path) or files.read_saved(path)
    metadata, tensors = _section(saved, "metadata"), saved["state_dict"]
    # A training script may have put the DAC under a key of its own.
    sections = {key: files.renamed(_section(tensors, key)) for key in tensors}
    nested = {f"{k}.{n}": x for k, one in sections.items() if prefixes(one) for n, x in one.items()}
    arguments = _section(metadata, "kwargs")  # of which `DAC.load` too overlooks any others
    model = {name: arguments[name] for name in _ARGUMENTS if name in arguments}
    weights = Weights(model, nested or files.renamed(tensors), Sampling.loudness)
    return weights.with_notes(_section(metadata, "hvdac"))


def described(stated: Weights, path: Path, sample_rate: int | None) -> Weights:
    """Takes the DAC out of any wrapper, and completes its arguments from its tensors."""
    found, saved = prefixes(stated.generator), stated.generator
    if len(found) > 1:
        raise UserError(f"{path} holds several DACs: {', '.join(found)}. Save just one of them.")
    prefix = found[0] if found else ""
    tensors = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    if others := len(saved) - len(tensors):
        say(f"Using the DAC under {prefix!r} in {path}, and not its {others} other tensors.")
    model, shown = stated.model, _shown_by(tensors)
    if shown is None and not model:
        raise UserError(f"{path} holds tensors, but not all of those of a DAC. {CHOICES}")
    if shown and are_defaults(model, path) and shown != _shape(DacConfig()):
        model = {}  # Descript's trainer writes the class's defaults, whatever it has trained
    if shown and model.keys() <= {"sample_rate"}:
        model = shown | {
            "sample_rate": model.get("sample_rate") or files.assumed_rate(path, sample_rate)
        }
    return stated._replace(model=model, generator=tensors)


def are_defaults(arguments: dict[str, Any], path: Path) -> bool:
    """Tells whether a file states the arguments of `DAC()`."""
    config = parse(DacConfig, arguments, path)
    is_whole = len(arguments) > 1 and config.sample_rate == DacConfig.sample_rate
    return is_whole and _shape(config) == _shape(DacConfig())


def prefixes(tensors: Mapping[str, Any]) -> list[str]:
    """Returns the prefix of each DAC among the tensors, such as "module." or ""."""
    return [name.removesuffix(_FIRST_LAYER) for name in tensors if name.endswith(_FIRST_LAYER)]


def to_arguments(config: RvqConfig) -> DacConfig:
    return DacConfig(**{name: getattr(config, name) for name in _ARGUMENTS})


TRANSLATION = Translation(RvqConfig, to_arguments, lambda arguments: plain(arguments.as_rvq()))


def check_name(path: Path) -> None:
    if path.suffix == ".safetensors":
        raise UserError(
            f"{path} would not be a safetensors file. Name it .pth, or use --format transformers."
        )


def is_export(path: Path) -> bool:
    """Tells a file that hvdac wrote from one of the package, or of a training script."""
    saved = files.read_saved(path)
    notes = _section(_section(saved, "metadata"), "hvdac")
    return len(saved) == 2 and files.is_as_exported(notes, saved["state_dict"])


def write(weights: Weights, path: Path) -> None:
    notes = weights.notes() | {"digest": files.digest_of(weights.generator)}
    metadata = {"kwargs": plain(TRANSLATION.arguments(weights)), "hvdac": notes}
    files.save_torch({"state_dict": weights.generator, "metadata": metadata}, path)


def reload(path: Path, weights: Weights) -> Reloaded:
    import dac

    model = dac.DAC.load(path, strict=True).eval()
    return Reloaded(
        lambda audio: model.encode(model.preprocess(audio, None))[1],
        lambda codes: model.decode(model.quantizer.from_codes(codes)[0]),
    )


def _section(values: dict[Any, Any], key: str) -> dict[Any, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}


def _shown_by(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Returns every argument of `DAC` but the sample rate, or None if a tensor is missing."""
    try:
        codebooks = files.shapes(tensors, "quantizer.quantizers.{}.codebook.weight", 0)
        decoder_dim, latent_dim, _ = tensors["decoder.model.0.weight_v"].shape
        return {
            "encoder_dim": len(tensors[_FIRST_LAYER]),
            "encoder_rates": [*files.strides(tensors, "encoder.block.{}.block.4.weight_v", 1)],
            "latent_dim": latent_dim,
            "decoder_dim": decoder_dim,
            "decoder_rates": [*files.strides(tensors, "decoder.model.{}.block.1.weight_v", 1)],
            "n_codebooks": len(codebooks),
            "codebook_size": codebooks[0][0],
            "codebook_dim": codebooks[0][1],
        }
    except (LookupError, AttributeError, TypeError, ValueError):
        return None


def _shape(config: DacConfig) -> dict[str, Any]:
    """Returns what `_shown_by` would find in such a model's tensors."""
    values = plain(config) | {"latent_dim": config.latent_width()}
    del values["sample_rate"]
    return values


FORMAT = Format(
    locate,
    read,
    write=write,
    is_export=is_export,
    check_name=check_name,
    is_default_for_family=True,
    misfit=TRANSLATION.misfit,
    owner="the `dac` package",
    reload=reload,
)

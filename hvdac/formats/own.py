"""hvdac's own model file: one safetensors file that holds any codec. docs/formats.md has it."""

import json
from pathlib import Path

import safetensors
import safetensors.torch

from hvdac.audio.loudness import as_rule
from hvdac.formats.common.files import digest_of
from hvdac.formats.weights import Format, Weights
from hvdac.util.errors import UserError

_FORMAT = 1
_KEY = "hvdac_model"


def locate(path: Path) -> Path | None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return path if _KEY in (file.metadata() or {}) else None
    except (OSError, safetensors.SafetensorError):
        return None


def read(path: Path, sample_rate: int | None = None) -> Weights:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()[_KEY])
        if facts["format"] > _FORMAT:
            raise UserError(f"{path} is from a later hvdac. Upgrade hvdac.")
        weights = Weights(facts["model"], safetensors.torch.load_file(path)).with_notes(facts)
        if _digest(weights) != facts["digest"]:
            raise ValueError("it does not match its checksum")
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or export it again.") from error
    return weights


def write(weights: Weights, path: Path) -> None:
    facts = {"format": _FORMAT, "model": weights.model} | weights.notes()
    metadata = {_KEY: json.dumps(facts | {"digest": _digest(weights)})}
    path.write_bytes(safetensors.torch.save(weights.generator, metadata))


def _digest(weights: Weights) -> str:
    return digest_of(weights.generator, {"": [weights.model, as_rule(weights.loudness)]})


FORMAT = Format(
    locate,
    read,
    write=write,
    is_export=lambda path: bool(locate(path) and read(path)),
    is_default_for=lambda path: path.suffix == ".safetensors",
)

"""Reads the folders of transformers' Mimi and EnCodec."""

from pathlib import Path

import torch

from hvdac.formats.files import read_json
from hvdac.formats.repository import TRANSFORMERS_FILES
from hvdac.formats.weights import Format, Weights
from hvdac.models import hub_codec
from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers


def locate(path: Path) -> Path | None:
    folder = path.parent if path.name in TRANSFORMERS_FILES else path
    is_one = read_json(folder / "config.json").get("model_type") in ("mimi", "encodec")
    return folder if is_one else None


def read(folder: Path, sample_rate: int | None) -> Weights:
    try:
        with torch.random.fork_rng(devices=[]):
            model, loading = import_transformers().AutoModel.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        if missing := loading["missing_keys"]:
            raise ValueError(f"{min(missing)} is missing")
    except Exception as error:  # transformers, safetensors and torch share no type of error
        cause = first_line(error)
        raise UserError(f"{folder} is not a whole model ({cause}). Fetch it again.") from error
    config = model.config
    has_scales = getattr(config, "normalize", False) or getattr(config, "chunk_length_s", None)
    has_scales = has_scales or getattr(config, "norm_type", None) == "time_group_norm"
    if config.audio_channels != 1 or (config.model_type == "encodec" and has_scales):
        raise UserError(
            f"{folder} is stereo, or needs a scale beside its codes. Decode the recordings with it "
            "yourself, and score them as decoded:FOLDER."
        )
    section = {"type": hub_codec.TYPE, "sample_rate": config.sampling_rate}
    section["settings"] = read_json(folder / "config.json")
    return Weights(section, {f"model.{name}": x for name, x in model.state_dict().items()})


FORMAT = Format(locate, read, hub_files=lambda folder: TRANSFORMERS_FILES if locate(folder) else ())

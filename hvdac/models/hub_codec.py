"""transformers' codecs other than DAC, such as Mimi and EnCodec, for coding but not training."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers

TYPE = f"{__name__}:HubCodec"
_MODEL_TYPES = "mimi", "encodec"


class HubCodec(Codec):
    """Wraps the transformers model that `config.settings` describes."""

    scalable = True

    @dataclass(frozen=True)
    class Config:
        sample_rate: int
        settings: dict[str, Any]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        transformers = import_transformers()
        own = transformers.AutoConfig.for_model(**config.settings)
        self.model = transformers.AutoModel.from_config(own)
        self._is_encodec = own.model_type == "encodec"
        self.hop_length = (
            own.hop_length if self._is_encodec else round(own.sampling_rate / own.frame_rate)
        )
        self.codebook_sizes = [own.codebook_size] * own.num_quantizers

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        raise UserError("hvdac does not train transformers' codecs. Give a DAC, or your own class.")

    def encode(self, audio: Tensor) -> Tensor:
        if self._is_encodec:  # its codes have one more axis, for chunks
            bandwidth = max(self.model.config.target_bandwidths)
            return self.model.encode(audio, bandwidth=bandwidth).audio_codes[0]
        return self.model.encode(audio).audio_codes

    def decode(self, codes: Tensor) -> Tensor:
        arguments = (codes[None], [None]) if self._is_encodec else (codes,)
        audio = self.model.decode(*arguments).audio_values
        return F.pad(audio, (0, codes.shape[2] * self.hop_length - audio.shape[2]))


def recognises(path: Path) -> bool:
    """Tells whether a folder holds one of these codecs."""
    try:
        return json.loads((path / "config.json").read_bytes())["model_type"] in _MODEL_TYPES
    except (OSError, ValueError, LookupError, TypeError):
        return False


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the `model` section and the state_dict of a `HubCodec`."""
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
    if config.audio_channels != 1 or (config.model_type == "encodec" and has_scales):
        raise UserError(
            f"{folder} is stereo, or needs a scale beside its codes. Decode the recordings with it "
            "yourself, and score them as decoded:FOLDER."
        )
    settings = json.loads((folder / "config.json").read_bytes())
    section = {"type": TYPE, "sample_rate": config.sampling_rate, "settings": settings}
    return section, {f"model.{name}": tensor for name, tensor in model.state_dict().items()}

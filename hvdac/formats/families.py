"""The formats that other libraries own, and which of them can hold a given codec."""

import json
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from hvdac.audio.loudness import LevelRule
from hvdac.formats import oobleck, own, snac, stable_audio, voxcpm
from hvdac.formats.common import Model, Reloaded
from hvdac.formats.dac import package_file, transformers_folder
from hvdac.models.conv.codecs import ConvCodec, RvqCodec, Vae
from hvdac.models.conv.config import ConvConfig, RvqConfig, VaeConfig
from hvdac.models.interfaces import Codec
from hvdac.util.errors import UserError
from hvdac.util.settings import plain, validate


class Family(Protocol):
    """A module that writes one format. Its `arguments` describe a model in the owner's terms."""

    OWNER: str

    @property
    def FILES(self) -> tuple[str, ...]:
        """The names that it writes into a folder. A format that is one file has none."""

    @property
    def BOTTLENECK(self) -> type[ConvConfig]: ...

    def locate(self, path: Path, /) -> Path | None:
        """Returns the file or folder of a model in this format, if `path` is or holds one."""

    def to_arguments(self, config: Any) -> Any:
        """Describes the nearest model that the format holds, or raises `ValueError`."""

    def to_settings(self, arguments: Any) -> dict[str, Any]:
        """Describes that model in our terms again."""

    def write(
        self, arguments: Any, tensors: dict[str, Tensor], loudness: LevelRule, path: Path, /
    ) -> None: ...

    def reload(self, path: Path, arguments: Any, /) -> Reloaded:
        """Loads what `write` has written, with the owner's code."""


FAMILIES: dict[str, Family] = {
    "dac": package_file,
    "transformers": transformers_folder,
    "snac": snac,
    "diffusers": oobleck,
    "voxcpm": voxcpm,
}
_CODECS: dict[type, Any] = {RvqConfig: RvqCodec, VaeConfig: Vae}


def read(path: Path, checkpoint: str, sample_rate: int | None) -> Model | None:
    """Reads a model in any format but DAC's. `sample_rate` is for a file that states none."""
    for reader in (own, snac, oobleck, voxcpm, stable_audio):
        if found := reader.locate(path):
            if checkpoint != "latest":
                raise UserError(f"{path} is not a run's folder. Leave --checkpoint out.")
            model: Model = reader.read(found, sample_rate)
            return model
    return None


def family_of(codec: Codec) -> str | None:
    """Returns the name of the first format that can hold the codec, if there is one."""
    return next((name for name, family in FAMILIES.items() if not misfit(codec, family)), None)


def misfit(codec: Codec, family: Family) -> str | None:
    """Returns the reason why a format cannot hold the codec, if there is one."""
    if not isinstance(codec, ConvCodec):
        return f"{type(codec).__name__} is no DAC, nor one of its descendants"
    if problem := config_misfit(codec.architecture, family):
        return problem
    with torch.device("meta"):
        unchanged = _CODECS[family.BOTTLENECK](codec.architecture)
    if [*map(repr, codec.children())] != [*map(repr, unchanged.children())]:
        return f"{type(codec).__name__} has other layers than the format describes"
    return None


def config_misfit(config: ConvConfig, family: Family) -> str | None:
    """Translates the settings into the owner's terms and back, and names one that has changed."""
    if not isinstance(config, family.BOTTLENECK):
        return f"it holds only {'a VAE' if family.BOTTLENECK is VaeConfig else 'a residual VQ'}"
    if config.upsampling() > 1:
        return "it has no decoder with a higher rate than the encoder's"
    try:
        held = validate(family.BOTTLENECK, family.to_settings(family.to_arguments(config)))
    except ValueError as error:
        return str(error)
    wanted, found = _spelt_out(config), _spelt_out(held)
    for key in (key for key in wanted if wanted[key] != found[key]):
        return f"model.{key} is {json.dumps(wanted[key])}, where it has {json.dumps(found[key])}"
    return None


def _spelt_out(config: ConvConfig) -> dict[str, Any]:
    """Returns the settings in one spelling for each model, with nothing left to a default."""
    loses_nothing = config.causal or not any(stride % 2 for stride in config.decoder_rates)
    settings = plain(config) | {
        "output_rate": None,
        "encoder_widths": config.encoder_channels()[1:],
        "decoder_widths": config.decoder_channels()[1:],
        "output_padding": config.output_padding or loses_nothing,
    }
    if isinstance(config, RvqConfig):
        settings["latent_dim"] = config.latent_width()
        settings["codebook_strides"] = [*config.codebook_strides] or [1] * config.n_codebooks
    return settings

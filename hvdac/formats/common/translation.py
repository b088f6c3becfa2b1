"""Tells whether another library's class can be a given convolutional codec."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hvdac.formats.weights import Weights
from hvdac.models import parts
from hvdac.models.conv.codecs import ConvCodec, RvqCodec, Vae
from hvdac.models.conv.config import ConvConfig, RvqConfig, VaeConfig
from hvdac.models.interfaces import Codec
from hvdac.util.settings import plain, validate


class Translation(NamedTuple):
    """Turns hvdac's settings into the arguments of the library's class, and back."""

    bottleneck: type[ConvConfig]
    to_arguments: Callable[[Any], Any]  # those of the nearest model; it may raise `ValueError`
    to_settings: Callable[[Any], dict[str, Any]]

    def arguments(self, weights: Weights) -> Any:
        """Returns the arguments for weights that fit."""
        with torch.device("meta"):
            return self.to_arguments(parts.codec_part(weights.model).build().architecture)

    def misfit(self, codec: Codec) -> str | None:
        """Returns the reason why the library cannot hold the codec, if there is one."""
        if not isinstance(codec, ConvCodec):
            return f"{type(codec).__name__} is no DAC, nor one of its descendants"
        if problem := self.config_misfit(codec.architecture):
            return problem
        kind: Any = Vae if self.bottleneck is VaeConfig else RvqCodec
        with torch.device("meta"):
            unchanged = kind(codec.architecture)
        if [*map(repr, codec.children())] != [*map(repr, unchanged.children())]:
            return f"{type(codec).__name__} has other layers than the format describes"
        return None

    def config_misfit(self, config: ConvConfig) -> str | None:
        """Translates the settings there and back, and names one that has changed."""
        if not isinstance(config, self.bottleneck):
            return f"it holds only {'a VAE' if self.bottleneck is VaeConfig else 'a residual VQ'}"
        if config.upsampling() > 1:
            return "it has no decoder with a higher rate than the encoder's"
        try:
            held = validate(self.bottleneck, self.to_settings(self.to_arguments(config)))
        except ValueError as error:
            return str(error)
        wanted, found = _spelt_out(config), _spelt_out(held)
        for key in (key for key in wanted if wanted[key] != found[key]):
            ours, theirs = json.dumps(wanted[key]), json.dumps(found[key])
            return f"model.{key} is {ours}, where it has {theirs}"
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

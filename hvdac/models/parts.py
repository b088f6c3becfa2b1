"""Turns a section of a config into a codec, a discriminator or a loss.

A section's `type` is a built-in's name or `module:Class`. Its other keys are that class's `Config`.
Mistakes raise `ValueError`, to which the caller adds the name of the file.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from hvdac.models.conv.codecs import FsqCodec, RvqCodec, Vae
from hvdac.models.dac.model import DAC
from hvdac.models.interfaces import Codec, Discriminator, Loss
from hvdac.models.losses import MelLoss, StftLoss, WaveformLoss
from hvdac.models.perceptual import IntelligibilityLoss, PerceptualLoss
from hvdac.models.spectral.causal import CausalSpectralCodec
from hvdac.models.spectral.codec import SpectralCodec
from hvdac.models.spectral.new_decoder import NewDecoder
from hvdac.models.stft_discriminator import MultiScaleStftDiscriminator
from hvdac.models.teaching import DistillationLoss, TeacherLoss
from hvdac.util import imports
from hvdac.util.settings import plain, validate

BUILT_IN: dict[type, dict[str, type]] = {
    Codec: {
        "dac": DAC,
        "rvq": RvqCodec,
        "fsq": FsqCodec,
        "vae": Vae,
        "spectral": SpectralCodec,
        "causal-spectral": CausalSpectralCodec,
        "new-decoder": NewDecoder,
    },
    Discriminator: {"stft": MultiScaleStftDiscriminator},
    Loss: {
        "mel": MelLoss,
        "stft": StftLoss,
        "waveform": WaveformLoss,
        "perceptual": PerceptualLoss,
        "intelligibility": IntelligibilityLoss,
        "teacher": TeacherLoss,
        "distillation": DistillationLoss,
    },
}


class Part(NamedTuple):
    """A class, the name that the config gives it, and its checked settings."""

    name: str
    module_class: Any
    config: Any

    def section(self) -> dict[str, Any]:
        """Returns the whole section as plain values, with the defaults filled in."""
        return {"type": self.name} | plain(self.config)

    def build(self, *arguments: Any) -> Any:
        return self.module_class(self.config, *arguments)


def codec_part(section: Mapping[str, Any]) -> Part:
    """Reads the `model` section."""
    part = read_part(Codec, "model", section, "dac")
    if not isinstance(getattr(part.config, "sample_rate", None), int):
        raise ValueError(f"the Config of {part.name} has no `sample_rate: int`. Add it")
    return part


def read_part(base: type, key: str, section: Mapping[str, Any], default_type: str) -> Part:
    """Reads the section at `key`, which names a subclass of `base`."""
    settings = dict(section)
    name, module_class = find_type(base, key, settings.pop("type", default_type))
    return Part(name, module_class, validate(module_class.Config, settings, f"{key}."))


def find_type(base: type, key: str, named: Any) -> tuple[str, Any]:
    """Returns a `type`'s name and its class. From Python, it may be given as the class itself."""
    built_in = BUILT_IN[base]
    if isinstance(named, type):
        names = {module_class: name for name, module_class in built_in.items()}
        named = names.get(named, f"{named.__module__}:{named.__qualname__}")
    if str(named) in built_in:
        return named, built_in[named]
    if not imports.CLASS_NAME.fullmatch(str(named)):
        raise ValueError(
            f"{key}.type is {named!r}. Write {', '.join(built_in)} or module:Class, for a class "
            "at the top level of its module"
        )
    found = imports.find_class(named)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{key}.type is {named}. Name a subclass of hvdac.{base.__name__}")
    if not dataclasses.is_dataclass(getattr(found, "Config", None)):
        raise ValueError(f"{named} has no `Config` dataclass. Add one, with its settings")
    return named, found

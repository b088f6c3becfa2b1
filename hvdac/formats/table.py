"""The table of weights formats. It imports none of them, so that `--help` can read it at once."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hvdac.formats.weights import Format


class Row(NamedTuple):
    """A module of this folder, which defines a `FORMAT`."""

    module: str
    holds: str  # for help texts and messages, if hvdac reads it
    is_written: bool = False  # whether `export --format` takes it
    shares: str = ""  # the `--format` under which it is written, for the codecs that fit it

    def load(self) -> "Format":
        found: Format = importlib.import_module(f"hvdac.formats.{self.module}").FORMAT
        return found


# A path is read by the first row that locates it. `dac` takes any file, so new rows go above it.
FORMATS = {
    "run": Row("checkpoint", "a run's folder or checkpoint"),
    "hvdac": Row("own", "an export", is_written=True),
    "mimi": Row("hub_model", "another codec of transformers, such as Mimi", shares="transformers"),
    "snac": Row("snac", "SNAC", is_written=True),
    "diffusers": Row("oobleck", "diffusers' Oobleck", is_written=True),
    "voxcpm": Row("voxcpm", "VoxCPM's VAE", is_written=True),
    "stable-audio": Row("stable_audio", "stable-audio-tools' Oobleck"),
    "descript": Row("dac_trainer", "a folder of Descript's trainer"),
    "dac": Row("dac_file", "a DAC's weights", is_written=True),
    "transformers": Row("dac_transformers", "transformers' DAC", is_written=True),
    "onnx": Row("onnx_graphs", "", is_written=True),
}
WRITTEN = [name for name, row in FORMATS.items() if row.is_written]
# Descript's models, with the arguments of `dac.utils.download`.
RELEASED = {
    "dac-44khz": ("44khz", "8kbps"),
    "dac-44khz-16kbps": ("44khz", "16kbps"),
    "dac-24khz": ("24khz", "8kbps"),
    "dac-16khz": ("16khz", "8kbps"),
}
_READ = [row.holds for row in FORMATS.values() if row.holds]
CHOICES = (
    f"Give one of these, as a path or a hub name: {'; '.join(_READ)}. "
    f"Or name a released model: {', '.join(RELEASED)}."
)

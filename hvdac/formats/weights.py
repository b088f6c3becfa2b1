"""`Weights`, which every format reads to and writes from, and what a `Format` consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdac.audio.loudness import UNLEVELLED, LevelRule
from hvdac.audio.signals import MonoRule
from hvdac.formats.common.files import digest_of
from hvdac.models import checks, hub_codec, parts
from hvdac.models.interfaces import Codec
from hvdac.models.spectral import new_decoder
from hvdac.util.errors import UserError
from hvdac.util.settings import plain

NOTED = "loudness", "mono", "credit"
# Settings that change a built-in codec's codes, but none of its tensors.
_NOT_IN_TENSORS = "causal attention_window codebook_strides levels stft_hop split_quantizer".split()


@dataclass(frozen=True)
class Origin:
    """The weights that a run started from, as its checkpoints remember them."""

    source: str  # as --init named it
    digest: str
    discriminator_updates: int  # 0 if the discriminator is fresh
    encoder: str | None = None  # its `encoder_digest`, if the run learns from stored codes
    credit: dict[str, Any] | None = None  # as `Weights` has it


class Weights(NamedTuple):
    """A codec as plain values and tensors, which can be sent to other ranks."""

    model: dict[str, Any]  # the `model` section of a config
    generator: dict[str, Tensor]  # the codec's state_dict
    loudness: LevelRule = UNLEVELLED  # of the audio that it was trained on
    step: int | None = None
    discriminator: dict[str, Tensor] | None = None  # only a trained one
    discriminator_settings: dict[str, Any] | None = None  # None if its file does not say
    discriminator_updates: int | None = 0  # likewise
    losses: dict[str, Tensor] | None = None  # what a run's losses have learned
    origin: Origin | None = None  # what its run started from
    mono: MonoRule = "mix"  # the `data.mono` that it was trained with
    credit: dict[str, Any] | None = None  # the `name` and `licence` of the model that it comes from

    def build(self) -> Codec:
        """Returns the module, on the CPU and in eval mode."""
        codec = build_codec(self.model, "The weights")
        codec.load_state_dict(self.generator)
        return codec.float().eval()

    def notes(self) -> dict[str, Any]:
        """Returns what an export keeps beside its tensors."""
        credit = {"credit": self.credit} if self.credit else {}
        return {"loudness": self.loudness, "mono": self.mono} | credit

    def with_notes(self, notes: Mapping[str, Any]) -> "Weights":
        """Takes back what `notes` gave, or as much of it as a file has."""
        return self._replace(**{key: notes[key] for key in NOTED if key in notes})

    def digest(self) -> str:
        """Identifies the whole codec."""
        kind = self.model["type"]
        if kind == "dac":  # whose tensors show all of its architecture but the sample rate
            return self._digest(self.generator, {})
        # Defaults are left out, so that a release with a new option keeps the digests of old files.
        defaults = {} if ":" in kind else plain(parts.codec_part({"type": kind}).config)
        chosen = {k: v for k, v in self.model.items() if k not in defaults or v != defaults[k]}
        if kind == new_decoder.TYPE:
            chosen = {k: v for k, v in chosen.items() if k not in new_decoder.PLACE}
        return self._digest(self.generator, {"": chosen})

    def decoder_prefixes(self) -> tuple[str, ...]:
        """Returns how the names begin of the tensors that only decoding uses."""
        if self.model["type"] == hub_codec.TYPE:
            return hub_codec.decoder_prefixes(self.model["settings"]["model_type"])
        return ("decoder.",)

    def has_encoder(self, digest: str) -> bool:
        """Tells whether codes with this `encoder_digest` are this codec's.

        Up to release 0.2.0, that of a transformers model covered its decoder too.
        """
        return digest == self.encoder_digest() or digest == self._digest(self.generator, {})

    def encoder_digest(self) -> str:
        """Identifies the weights that decide the codes, which are all but the decoder's."""
        if self.model["type"] == new_decoder.TYPE:
            return str(self.model["original"]["encoder"])
        decoder = self.decoder_prefixes()
        tensors = {k: v for k, v in self.generator.items() if not k.startswith(decoder)}
        keys = () if ":" in self.model["type"] else _NOT_IN_TENSORS
        unseen = {key: self.model[key] for key in keys if self.model.get(key)}
        if set(unseen.get("codebook_strides", ())) == {1}:
            del unseen["codebook_strides"]
        return self._digest(tensors, unseen)

    def _digest(self, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> str:
        return digest_of(tensors, {"sample_rate": self.model["sample_rate"]} | settings)


class Reloaded(NamedTuple):
    """An export, as its owner's code runs it. The shapes are those of `Codec`."""

    encode: Callable[[Tensor], Tensor] | None  # takes audio of any length
    decode: Callable[[Tensor], Tensor]
    draws_noise: bool = True  # from torch's random numbers, if the decoder adds any


@dataclass(frozen=True)
class Format:
    """How one kind of file or folder is read, or written, or both."""

    locate: Callable[[Path], Path | None] = lambda path: None
    """Returns the model's file or folder, if the path is, holds or is a part of one."""
    read: Callable[[Path, int | None], Weights] | None = None
    """Takes what was located, and a sample rate for a file that states none."""
    choose: Callable[[Path, str], Path] | None = None
    """For a run's folder: returns the checkpoint of a name, such as "latest"."""
    hub_files: Callable[[Path], Sequence[str]] = lambda folder: ()
    """Given a repository's JSON files, returns patterns for its weights, the preferred first."""

    write: Callable[[Weights, Path], None] | None = None
    files: tuple[str, ...] = ()
    """The names that `write` puts into a folder. A format that is one file has none."""
    is_export: Callable[[Path], bool] = lambda path: False
    """For one file: tells whether it is as hvdac wrote it, and so may be replaced."""
    check_name: Callable[[Path], None] = lambda path: None
    """Refuses a name under which the file would not be read."""
    is_default_for: Callable[[Path], bool] = lambda path: False
    """Tells whether the output's name alone chooses this format."""
    is_default_for_family: bool = False
    """Whether a codec that fits is exported so, when neither --format nor the name chooses."""
    misfit: Callable[[Codec], str | None] = lambda codec: None
    """Returns the reason why the format cannot hold a codec, if there is one."""
    owner: str = "hvdac"
    usage: str = ""
    """For a folder's model card: Python that loads the `model` in the present folder."""
    reload: Callable[[Path, Weights], Reloaded] | None = None
    """Loads an export with its `owner`'s code. Without this, `read` checks it."""


def build_codec(section: Mapping[str, Any], origin: object) -> Codec:
    """Builds a codec with random weights, and leaves torch's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        codec: Codec = parts.codec_part(completed(section, origin)).build()
    checks.check_codec(codec)
    return codec


def misfits(module: nn.Module, tensors: Mapping[str, Any]) -> dict[str, str]:
    """Returns what is wrong with each tensor that is missing, surplus or unfit for the module."""
    wanted, problems = module.state_dict(), {}
    for name in sorted(wanted.keys() | tensors.keys(), key=str):
        if name not in tensors:
            problems[name] = "is missing"
        elif name not in wanted:
            problems[name] = f"is no part of a {type(module).__name__}"
        elif not isinstance(tensors[name], Tensor) or tensors[name].shape != wanted[name].shape:
            problems[name] = f"is not of the shape {list(wanted[name].shape)}"
        elif wanted[name].isfinite().all() and not tensors[name].isfinite().all():
            problems[name] = "is not finite"
    return problems


def completed(section: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """Returns a `model` section with its defaults filled in. An error names `origin`."""
    try:
        return parts.codec_part(section).section()
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from error

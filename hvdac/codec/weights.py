"""Loads a codec's weights from wherever they are: strictly, and without running a file's code."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdac.audio.loudness import UNLEVELLED, LevelRule, as_rule
from hvdac.codec import checks
from hvdac.engine import checkpoints
from hvdac.formats import export, families
from hvdac.formats.common import Model, noted_loudness
from hvdac.formats.dac import sources
from hvdac.models import hub_codec, parts
from hvdac.models.interfaces import Codec
from hvdac.sampling.sampler import Sampling
from hvdac.torchkit.arrays import to_numpy, to_torch
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs
from hvdac.util.settings import plain

# Settings that change a built-in codec's codes, but none of its tensors.
_NOT_IN_TENSORS = "causal", "attention_window", "codebook_strides", "levels", "stft_hop"


@dataclass(frozen=True)
class Origin:
    """The weights that a run started from, as its checkpoints remember them."""

    source: str  # as --init named it
    digest: str
    discriminator_updates: int  # 0 if the discriminator is fresh


class Weights(NamedTuple):
    """A codec as plain values and tensors, which can be sent to other ranks."""

    model: dict[str, Any]  # the `model` section of a config
    generator: dict[str, Tensor]  # the codec's state_dict
    loudness: LevelRule = Sampling.loudness  # of the audio that it was trained on
    step: int | None = None
    discriminator: dict[str, Tensor] | None = None  # only a trained one
    discriminator_settings: dict[str, Any] | None = None  # None if its file does not say
    discriminator_updates: int | None = 0  # likewise
    losses: dict[str, Tensor] | None = None  # what a run's losses have learned
    origin: Origin | None = None  # what its run started from

    def build(self) -> Codec:
        """Returns the module, on the CPU and in eval mode."""
        codec = build_codec(self.model, "The weights")
        codec.load_state_dict(self.generator)
        return codec.float().eval()

    def as_model(self) -> Model:
        """Returns what an export holds."""
        return Model(self.model, self.generator, self.loudness)

    def digest(self) -> str:
        """Identifies the whole codec."""
        kind = self.model["type"]
        if kind == "dac":  # whose tensors show all of its architecture but the sample rate
            return self._digest(self.generator, {})
        # Defaults are left out, so that a release with a new option keeps the digests of old files.
        defaults = {} if ":" in kind else plain(parts.codec_part({"type": kind}).config)
        chosen = {k: v for k, v in self.model.items() if k not in defaults or v != defaults[k]}
        return self._digest(self.generator, {"": chosen})

    def encoder_digest(self) -> str:
        """Identifies the weights that decide the codes, which are all but the `decoder`'s."""
        tensors = {k: v for k, v in self.generator.items() if not k.startswith("decoder.")}
        keys = () if ":" in self.model["type"] else _NOT_IN_TENSORS
        unseen = {key: self.model[key] for key in keys if self.model.get(key)}
        if set(unseen.get("codebook_strides", ())) == {1}:
            del unseen["codebook_strides"]
        return self._digest(tensors, unseen)

    def _digest(self, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> str:
        arrays = {name: to_numpy(tensor) for name, tensor in tensors.items()}
        return checkpoints.digest(arrays | {"sample_rate": self.model["sample_rate"]} | settings)


def load_weights(
    source: str | Path, checkpoint: str = "latest", sample_rate: int | None = None
) -> Weights:
    """Loads a run, any family's files, or a hub codec. `sample_rate` is for files without one."""
    file = path = sources.locate(str(source))
    is_run = bool(checkpoints.peek(path))
    if path.name in ("model.safetensors", "pytorch_model.bin") and hub_codec.recognises(
        path.parent
    ):
        path = path.parent
    if not is_run and hub_codec.recognises(path) and checkpoint == "latest":
        return Weights(*hub_codec.read(path), UNLEVELLED)
    if not is_run and (model := families.read(path, checkpoint, sample_rate)):
        weights = Weights(_completed(model.section, path), model.tensors, model.loudness)
    elif is_run or not sources.recognises(path):
        file = checkpoints.choose(path, checkpoint)
        weights = _from_checkpoint(file)
        if file != path:
            start = " It is the model that the run started from." if weights.step == 0 else ""
            say(f"Using step {weights.step:,} of {source}.{start}")
    else:
        saved = sources.read(path, checkpoint, sample_rate)
        loudness = Sampling.loudness if saved.loudness is None else saved.loudness
        weights = Weights(
            model=_completed(saved.arguments, file),
            generator=saved.tensors,
            loudness=noted_loudness({"loudness": loudness}, file),
            discriminator=saved.discriminator,
            discriminator_updates=None if saved.discriminator else 0,
        )
    if problems := misfits(build_codec(weights.model, file), weights.generator):
        name, problem = next(iter(problems.items()))
        raise UserError(
            f"{file}: the weights do not fit the model described: {name} {problem}. Save the model "
            "again, or choose another. If its class has changed since, restore the class."
        )
    return weights


def check_replaceable(out: Path, format_name: str, outputs: Outputs, origin: Origin | None) -> None:
    """Refuses an export that would destroy anything, such as the `origin` of its own run."""
    if export.check_destination(out, format_name, outputs) and origin:
        try:
            present = load_weights(out)
        except UserError:  # a damaged export is nobody's start
            return
        if present.digest() == origin.digest:
            outputs.refuse(out, "holds the weights that the run started from, its --init")


def build_codec(section: Mapping[str, Any], origin: object) -> Codec:
    """Builds a codec with random weights, and leaves torch's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        codec: Codec = parts.codec_part(_completed(section, origin)).build()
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


def is_codec(state: Mapping[str, Any]) -> bool:
    """Tells whether the codec task, or a subclass of it, saved this state."""
    return {"model", "discriminator", "origin"} <= state.keys()


def _completed(section: Mapping[str, Any], origin: object) -> dict[str, Any]:
    try:
        return parts.codec_part(section).section()
    except ValueError as error:
        raise UserError(f"{origin}: {error}.") from error


def _from_checkpoint(path: Path) -> Weights:
    saved = checkpoints.read(path)
    state = saved.state
    if not is_codec(state):
        raise UserError(f"{path} is a checkpoint of another task than the codec. {sources.CHOICES}")

    def under(prefix: str) -> dict[str, Tensor]:
        names = (name for name in state if name.startswith(prefix))
        return {name.removeprefix(prefix): to_torch(state[name]) for name in names}

    ema = under("generator_adamw/average/")
    generator = {name: ema.get(name, tensor) for name, tensor in under("generator/").items()}
    # Release 0.1.0 kept the loudness only among the run's settings.
    loudness = state.get("loudness", saved.definition.get("data.loudness", Sampling.loudness))
    weights = Weights(_completed(state["model"], path), generator, as_rule(loudness), saved.step)
    origin = Origin(**state["origin"]) if state["origin"] else None
    weights = weights._replace(losses=under("losses/"), origin=origin)
    if "discriminator_adamw/updates" not in state:
        return weights
    earlier = origin.discriminator_updates if origin else 0
    if not (updates := earlier + int(state["discriminator_adamw/updates"])):
        return weights
    return weights._replace(
        discriminator=under("discriminator/"),
        discriminator_settings=state["discriminator"],
        discriminator_updates=updates,
    )

"""Decides what a run starts from: random weights, those of --init, or its own checkpoint."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvdac.cluster.protocol import Cluster
from hvdac.engine.checkpoints import Checkpoint, peek
from hvdac.engine.run import different_run
from hvdac.models import parts
from hvdac.tasks.codec.config import CodecConfig, Origin
from hvdac.tasks.codec.weights import Weights, build_codec, load_weights, misfits
from hvdac.tasks.context import Init
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import dotted, parse, plain

_LISTED = 12  # tensors that are named in a message


@dataclass(frozen=True)
class Start:
    """The config with the architecture to train, and the weights to begin with."""

    config: CodecConfig
    origin: Origin | None = None
    weights: Weights | None = None  # only on rank 0, and only until the run has begun
    partial: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        """Returns what a resume may not change, besides the config and the stores."""
        return {"--init": self.origin and self.origin.digest}

    def load_into(self, codec: nn.Module, discriminator: nn.Module) -> None:
        assert self.weights
        codec.load_state_dict(self.weights.generator, strict=not self.partial)
        if self.weights.discriminator:
            discriminator.load_state_dict(self.weights.discriminator)


def plan_start(config: CodecConfig, init: Init | None, run: Path, cluster: Cluster) -> Start:
    """Only rank 0 reads the run and the weights, since the other nodes may not see them."""
    if init is None and config.freeze:
        raise UserError("A frozen part would keep its random weights. Give --init too.")
    start = Start(config)
    if cluster.rank == 0:
        if begun := peek(run):
            _refuse_added_settings(config, begun, run, has_init=init is not None)
        if init:
            start = _find_origin(config, init, begun, run)
    origin, model = cluster.broadcast((start.origin, start.config.model))
    if init and cluster.rank > 0:
        return Start(_with_model(config, model, init.source), origin)
    return start


def _refuse_added_settings(
    config: CodecConfig, begun: Checkpoint, run: Path, has_init: bool
) -> None:
    """The engine compares the keys that a checkpoint has. Any other must have its default."""
    if "loss.mel" not in begun.definition:  # the run of another task, which the engine refuses
        return
    defaults, given = dotted(plain(CodecConfig())), dotted(plain(config))
    added = {
        key: value
        for key, value in given.items()
        if key not in begun.definition and value != defaults.get(key)
        if key.startswith(("loss.", "discriminator.", "data."))
        or (key == "model.type" and not has_init)
    }
    if added:
        raise different_run(run, {key: defaults.get(key) for key in added}, added)


def _find_origin(config: CodecConfig, init: Init, begun: Checkpoint | None, run: Path) -> Start:
    """A run that has begun needs its source no more, which may since have gone or trained on."""
    state = begun.state if begun else {}
    saved = Origin(**state["origin"]) if state.get("origin") else None
    weights = None
    if not (saved and saved.source == init.source):
        weights = load_weights(init.source, sample_rate=config.model["sample_rate"])
    if saved and (weights is None or weights.digest() == saved.digest):
        resumed = config if init.partial else _with_model(config, state["model"], run)
        return Start(resumed, saved)
    assert weights

    digest = weights.digest()
    if init.partial:
        weights = _what_fits(weights, config, init.source)
    else:
        _check_architecture(weights, config, init)
        config = _with_model(config, weights.model, init.source)
    if weights.discriminator and not _discriminator_fits(weights, config):
        say(f"The discriminator of {init.source} is not the config's, so a fresh one is trained.")
        weights = weights._replace(discriminator=None, discriminator_updates=0)
    updates = weights.discriminator_updates
    if updates is None:  # Descript's trainer saves its discriminator only once it is trained
        updates = config.phases.discriminator
    return Start(config, Origin(init.source, digest, updates), weights, init.partial)


def _check_architecture(weights: Weights, config: CodecConfig, init: Init) -> None:
    """The weights' architecture replaces the config's, unless the user has asked for another."""
    differing = {k: v for k, v in weights.model.items() if config.model.get(k) != v}
    if weights.model["type"] == config.model["type"] == "dac":
        widths = {parts.codec_part(m).config.latent_width() for m in (weights.model, config.model)}
        if len(widths) == 1 or "latent_dim" not in init.overridden.get("model", {}):
            differing.pop("latent_dim", None)  # null and a number may be the same width
    for key, value in differing.items():
        names_own_class = key == "type" and config.model["type"] != "dac"
        if names_own_class or key in init.overridden.get("model", {}):
            raise UserError(
                f"model.{key} is {config.model.get(key)}, but {init.source} has {value}. Leave "
                "that setting out, or add --partial-init to load only the weights that fit."
            )
    if differing:
        changes = ", ".join(f"{key} {value}" for key, value in differing.items())
        say(f"The architecture is that of {init.source}, and not the config's: {changes}.")


def _what_fits(weights: Weights, config: CodecConfig, source: str) -> Weights:
    """Keeps the tensors that the config's codec has in the same shape, and lists the others."""
    codec = build_codec(config.model, "The config")
    problems, wanted = misfits(codec, weights.generator), codec.state_dict()
    fitting = {name: tensor for name, tensor in weights.generator.items() if name not in problems}
    if not fitting:
        raise UserError(f"No weight of {source} fits the config's model. Leave --init out.")
    fresh = [name for name in problems if name in wanted]
    for part in config.freeze:
        if unfit := [name for name in fresh if name.startswith(f"{part}.")]:
            raise UserError(
                f"{part} is frozen, but {unfit[0]} would keep random values, since {source} has "
                "nothing that fits it. Do not freeze that part."
            )
    say(f"Loaded {len(fitting)} of the model's {len(wanted)} tensors from {source}.")
    unused = [name for name in problems if name not in wanted]
    for title, names in (("These start from random values", fresh), ("These are left out", unused)):
        if names:
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            more = f", and {len(layers) - _LISTED} more" if len(layers) > _LISTED else ""
            say(f"{title}: {', '.join(layers[:_LISTED])}{more}.")
    return weights._replace(generator=fitting)


def _discriminator_fits(weights: Weights, config: CodecConfig) -> bool:
    if weights.discriminator_settings is not None:
        return weights.discriminator_settings == config.discriminator
    own, *named = config.discriminator_parts().values()
    with torch.random.fork_rng(devices=[]):
        built = own.build(config.model["sample_rate"])
    return not named and not misfits(built, weights.discriminator or {})


def _with_model(config: CodecConfig, model: dict[str, Any], source: object) -> CodecConfig:
    """Returns the config with another `model`, whose own losses replace the old model's."""
    values = plain(config) | {"model": model}
    if model.get("type", "dac") != config.model["type"]:
        old_losses = config.codec_part().module_class.loss_weights
        values["loss"] = {k: v for k, v in config.loss.items() if old_losses.get(k) != v}
    given = {field.name: values[field.name] for field in dataclasses.fields(config)}
    return parse(type(config), given, f"The config, with {source}")

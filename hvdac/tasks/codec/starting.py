"""Decides what a run starts from: random weights, those of --init, or a checkpoint."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from hvdac.audio.loudness import UNLEVELLED, LevelRule, as_rule, describe_rule
from hvdac.cluster.protocol import Cluster
from hvdac.codec.weights import Origin, Weights, build_codec, is_codec, load_weights, misfits
from hvdac.engine.checkpoints import Checkpoint, peek
from hvdac.engine.run import LINEAGE, refuse_added_settings
from hvdac.models import hub_codec, parts
from hvdac.models.interfaces import Codec
from hvdac.sampling.sampler import EARLIER_DEFAULTS, Sampling
from hvdac.tasks.codec.config import DAC_DISCRIMINATOR, CodecConfig, data_rate, state_name
from hvdac.tasks.context import Init
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import dotted, parse, plain

_LISTED = 12  # tensors that are named in a message
_CONVOLUTIONAL = "dac", "rvq", "fsq", "vae"
# Settings for whose sake a config is chosen, so that other weights may not silently undo them.
_PURPOSES = {"causal": False, "audio_channels": 1, "channelwise": False, "output_rate": None}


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

    def load_into(self, codec: nn.Module, discriminator: nn.Module, losses: nn.Module) -> None:
        """Gives the modules their starting weights. A loss takes those that still fit it."""
        assert self.weights
        codec.load_state_dict(self.weights.generator, strict=not self.partial)
        discriminator.load_state_dict(self.weights.discriminator or {}, strict=False)
        learned = self.weights.losses or {}
        unfit = misfits(losses, learned)
        losses.load_state_dict({k: v for k, v in learned.items() if k not in unfit}, strict=False)


def plan_start(
    config: CodecConfig, init: Init, run: Path, parent: Checkpoint | None, cluster: Cluster
) -> Start:
    """Only rank 0 reads the run and the weights, since the other nodes may not see them."""
    start = _plan(config, init, run, parent) if cluster.rank == 0 else Start(config)
    origin, model, data = cluster.broadcast((start.origin, start.config.model, start.config.data))
    if cluster.rank == 0:
        return start
    # Only what rank 0 may have changed is taken over, so that any other difference is noticed.
    keys = [key.removeprefix("data.") for key in EARLIER_DEFAULTS]
    keys += ["loudness", "loudness_range"] if origin else []
    own = dataclasses.replace(config.data, **{key: getattr(data, key) for key in keys})
    config = dataclasses.replace(config, data=own)
    return Start(_with_model(config, model, origin.source) if origin else config, origin)


def _plan(config: CodecConfig, init: Init, run: Path, parent: Checkpoint | None) -> Start:
    begun = peek(run)
    if earlier := begun or parent:
        config = _with_earlier_defaults(config, earlier, init)
    is_branch = parent is not None or (begun is not None and LINEAGE in begun.definition)
    source = init.source
    if source is None and is_branch and earlier and earlier.state.get("origin"):
        source = earlier.state["origin"]["source"]  # a branch need not repeat it
    if source is None and not is_branch:
        if config.freeze:
            raise UserError("A frozen part would keep its random weights. Give --init too.")
        if config.phases.adversarial_freeze and config.phases.reconstruction == 0:
            raise UserError(
                "The parts in phases.adversarial_freeze would keep their random weights. Set "
                "phases.reconstruction to the steps in which they learn, or give --init."
            )
    if begun:
        _refuse_added_settings(config, begun, run, has_init=source is not None)
    return _find_origin(config, source, init, earlier, run) if source else Start(config)


def _with_earlier_defaults(config: CodecConfig, earlier: Checkpoint, init: Init) -> CodecConfig:
    """Returns the config with a run's own rules, where it has only today's defaults for them."""
    kept: dict[str, Any] = {}
    for key, old in EARLIER_DEFAULTS.items():
        name = key.removeprefix("data.")
        is_default = getattr(config.data, name) == getattr(Sampling, name)
        is_asked = name in init.overridden.get("data", {})
        if is_default and not is_asked and earlier.definition.get(key, old) == old:
            kept[name] = old
            say(
                f"The checkpoint has {key}={old}, which is kept. A branch can change it with --set."
            )
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **kept))


def _refuse_added_settings(
    config: CodecConfig, begun: Checkpoint, run: Path, has_init: bool
) -> None:
    if not is_codec(begun.state):  # the engine refuses the run of another task
        return
    defaults = dotted(plain(CodecConfig())) | EARLIER_DEFAULTS
    for field in dataclasses.fields(config.codec_part().config):  # a user's class may have grown
        if field.default is not dataclasses.MISSING:
            defaults[f"model.{field.name}"] = to_jsonable_python(field.default)
    sections: tuple[str, ...] = ("loss.", "discriminator.", "data.", "phases.")
    if not has_init:  # with --init, the model is that of the checkpoint
        sections += ("model.",)
    given = {key: value for key, value in dotted(plain(config)).items() if key.startswith(sections)}
    refuse_added_settings(run, begun, given, defaults)


def _find_origin(
    config: CodecConfig, source: str, init: Init, begun: Checkpoint | None, run: Path
) -> Start:
    """A run that has begun needs its source no more, which may since have gone or trained on."""
    state = begun.state if begun else {}
    saved = Origin(**state["origin"]) if state.get("origin") else None
    is_default = config.data.level_rule() in (Sampling.loudness, UNLEVELLED)
    given = init.overridden.get("data", {}).keys()
    takes_loudness = is_default and not given & {"loudness", "loudness_range"}
    if config.data.loudness_range and init.partial and "encoder" not in config.freeze:
        takes_loudness = False  # a new model, such as a causal one, keeps its own rule
    weights = None
    if not (saved and saved.source == source):
        weights = load_weights(source, sample_rate=config.model["sample_rate"])
    if saved and (weights is None or weights.digest() == saved.digest):
        if begun and takes_loudness:
            rule = begun.definition.get("data.loudness_range") or begun.definition["data.loudness"]
            if as_rule(rule) != config.data.level_rule():
                say(f"The checkpoint was trained at {describe_rule(as_rule(rule))}, which is kept.")
            config = _with_loudness(config, as_rule(rule))
        if init.partial:
            return Start(config, saved)
        resumed = _with_model(config, state["model"], run)
        # Release 0.1.0 began runs whose `--set model.KEY` had no effect, and those must resume.
        _check_architecture(resumed.model, config, set(), "the checkpoint")
        return Start(resumed, saved)
    assert weights
    if weights.model["type"] == hub_codec.TYPE:
        raise UserError(f"hvdac can score and tokenize with {source}, but cannot train it.")

    if weights.loudness != config.data.level_rule():
        trained = f"{source} was trained at {describe_rule(weights.loudness)}"
        if takes_loudness:
            say(f"{trained}, so this run is too.")
            config = _with_loudness(config, weights.loudness)
        elif not config.data.loudness_range or "encoder" in config.freeze:
            say(f"Warning: {trained}. At this run's data.loudness, its codes will be others.")
    digest = weights.digest()
    if init.partial:
        weights = _what_fits(weights, config, source)
    else:
        _check_architecture(weights.model, config, set(init.overridden.get("model", {})), source)
        config = _with_model(config, weights.model, source)
    if not config.is_adversarial():
        weights = weights._replace(discriminator=None, discriminator_updates=0)
    elif weights.discriminator:
        weights = _with_matching_discriminators(weights, config, source)
    updates = weights.discriminator_updates
    if updates is None:  # Descript's trainer saves its discriminator only once it is trained
        updates = config.phases.discriminator
    return Start(config, Origin(source, digest, updates), weights, init.partial)


def _check_architecture(
    model: dict[str, Any], config: CodecConfig, asked: set[str], source: str
) -> None:
    """The source's `model` replaces the config's, unless that undoes a key that was `asked` for."""
    differing = {k: v for k, v in model.items() if config.model.get(k) != v}
    for key in asked - model.keys():  # as a DAC lacks `noise`
        differing[key] = "no such setting"
    for key, usual in _PURPOSES.items():
        if config.model.get(key, usual) not in (usual, model.get(key, usual)):
            differing = {key: model.get(key, usual)} | differing
            asked = asked | {key}
    if model["type"] == config.model["type"] == "dac":
        widths = {parts.codec_part(m).config.latent_width() for m in (model, config.model)}
        if len(widths) == 1 or "latent_dim" not in asked:
            differing.pop("latent_dim", None)  # null and a number may be the same width
    for key, value in differing.items():
        names_own_class = key == "type" and config.model["type"] not in _CONVOLUTIONAL
        if names_own_class or key in asked:
            raise UserError(
                f"model.{key} is {config.model.get(key)}, but {source} has {value}. Leave "
                "that setting out, or add --partial-init to load only the weights that fit."
            )
    if differing:
        changes = ", ".join(f"{key} {value}" for key, value in differing.items())
        say(f"The architecture is that of {source}, and not the config's: {changes}.")


def _what_fits(weights: Weights, config: CodecConfig, source: str) -> Weights:
    """Keeps the tensors that the config's codec has in the same shape, and lists the others."""
    codec = build_codec(config.model, "The config")
    problems, wanted = misfits(codec, weights.generator), codec.state_dict()
    fitting = {name: tensor for name, tensor in weights.generator.items() if name not in problems}
    if not fitting:
        raise UserError(f"No weight of {source} fits the config's model. Leave --init out.")
    fresh = [name for name in problems if name in wanted]
    for part in (*config.freeze, *config.phases.adversarial_freeze):
        if unfit := [name for name in fresh if name.startswith(f"{part}.")]:
            raise UserError(
                f"{part} is frozen, but {unfit[0]} would keep random values, since {source} has "
                "nothing that fits it. Do not freeze that part."
            )
    if (rate := weights.model["sample_rate"]) != codec.sample_rate:
        say(f"Warning: {source} was trained at {rate} Hz, and this run is at {codec.sample_rate}.")
    say(f"Loaded {len(fitting)} of the model's {len(wanted)} tensors from {source}.")
    unused = [name for name in problems if name not in wanted]
    for title, names in (("These start from random values", fresh), ("These are left out", unused)):
        if names:
            layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
            more = f", and {len(layers) - _LISTED} more" if len(layers) > _LISTED else ""
            say(f"{title}: {', '.join(layers[:_LISTED])}{more}.")
    return weights._replace(generator=fitting)


def _with_matching_discriminators(weights: Weights, config: CodecConfig, source: str) -> Weights:
    """Keeps the discriminators that the config has too. Any other must first learn alone."""
    tensors, theirs = weights.discriminator or {}, weights.discriminator_settings
    kept: dict[str, torch.Tensor] = {}
    fresh = []
    for name, part in config.discriminator_parts().items():
        own = {k: v for k, v in tensors.items() if k.startswith(f"{state_name(name)}.")}
        if name != DAC_DISCRIMINATOR:
            matches = theirs is not None and theirs.get(name) == part.section()
        elif theirs is not None:
            matches = all(theirs[key] == value for key, value in plain(part.config).items())
        else:  # Descript's trainer does not record its settings, so go by the shapes
            with torch.random.fork_rng(devices=[]):
                matches = not misfits(part.build(config.data_rate()), own)
        if matches and data_rate(weights.model) == config.data_rate():
            kept |= own
        else:
            fresh.append(name)
    if not fresh:
        return weights._replace(discriminator=kept)
    say(f"{source} has no discriminator like the config's {', '.join(fresh)}, so it is fresh.")
    return weights._replace(discriminator=kept, discriminator_updates=0)


def _with_loudness(config: CodecConfig, rule: LevelRule) -> CodecConfig:
    if isinstance(rule, tuple):
        data = dataclasses.replace(config.data, loudness_range=rule)
    else:
        data = dataclasses.replace(config.data, loudness=rule, loudness_range=None)
    return dataclasses.replace(config, data=data)


def _with_model(config: CodecConfig, model: dict[str, Any], source: object) -> CodecConfig:
    """Returns the config with another `model`, whose own losses replace the old model's."""
    values = plain(config) | {"model": model}
    if model.get("type", "dac") != config.model["type"]:
        old_losses = config.codec_part().module_class.loss_weights
        values["loss"] = {k: v for k, v in config.loss.items() if old_losses.get(k) != v}
        if parts.codec_part(model).module_class.codebooks is Codec.codebooks:
            values["codebooks"] = {}
    given = {field.name: values[field.name] for field in dataclasses.fields(config)}
    return parse(type(config), given, f"The config, with {source}")

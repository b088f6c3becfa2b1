"""Decides what a codec's run starts from: random weights, or those of --init."""

import dataclasses
from typing import Any

import torch

from hvdac.audio.loudness import UNLEVELLED, LevelRule, as_rule, describe_rule
from hvdac.audio.signals import MonoRule
from hvdac.engine.checkpoints import Checkpoint
from hvdac.formats.load import load_weights
from hvdac.formats.original import place_of
from hvdac.formats.weights import Origin, Weights, build_codec, misfits
from hvdac.models import hub_codec, parts
from hvdac.models.interfaces import Codec
from hvdac.models.spectral import new_decoder
from hvdac.sampling.sampler import Sampling
from hvdac.tasks.codec.bandwidth import note_missing_band
from hvdac.tasks.codec.config import (
    CONVOLUTIONAL,
    DAC_DISCRIMINATOR,
    SPECTRAL,
    CodecConfig,
    can_upsample,
    data_rate,
    state_name,
)
from hvdac.tasks.codec.new_decoder import for_codes_of
from hvdac.tasks.planner import Init
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import parse, plain

_LISTED = 12  # tensors that are named in a message
# A config is chosen for the sake of these, so --init may not undo them. Each has its usual value.
_KEYS_KEPT_FROM_CONFIG = {
    "causal": False,
    "audio_channels": 1,
    "channelwise": False,
    "output_rate": None,
}


def find_start(
    config: CodecConfig, init: Init, earlier: Checkpoint | None
) -> tuple[CodecConfig, Origin | None, Weights | None]:
    """Loads --init, and returns the config with its architecture, its record, and its weights.

    A run that carries on from an `earlier` checkpoint uses that checkpoint's record instead, since
    the file may have gone or trained on.
    """
    saved = earlier.state.get("origin") if earlier else None
    origin = Origin(**saved) if saved else None
    source = init.source or (origin.source if origin and init.is_branch else None)
    if source is None:
        if config.from_codes.track or not init.is_branch:
            _check_nothing_stays_random(config)
        return config, None, None
    place = {}  # where a new decoder's original has moved to
    if not (earlier and origin and origin.source == source):
        weights = load_weights(source, sample_rate=config.model["sample_rate"])
        if not (earlier and origin and origin.digest == weights.digest()):
            return _fine_tuned(config, init, weights, source)
        if _replaces_decoder({"type": "dac"} | earlier.state["model"], weights):
            place = place_of(source, weights)
    if bool(config.from_codes.track) != bool(origin.encoder):
        raise UserError(
            "A run learns from stored codes either throughout or not at all, so from_codes.track "
            "cannot change. Give the run's own config, or start a new run from it with --init."
        )
    rule = as_rule(earlier.state["loudness"])
    if _takes_loudness(config, init) and rule != config.data.level_rule():
        say(f"The checkpoint was trained at {describe_rule(rule)}, which is kept.")
        config = with_loudness(config, rule)
    config = _with_mono(config, init, earlier.definition["data.mono"])
    if not init.partial:
        carried_on = _with_model(config, earlier.state["model"] | place, "the checkpoint")
        cure = "start a new run with --init and --partial-init"
        _check_architecture(carried_on.model, config, init, "the checkpoint", cure)
        config = carried_on
    return config, origin, None


def _check_nothing_stays_random(config: CodecConfig) -> None:
    if config.from_codes.track:
        raise UserError("This config trains a decoder for a trained codec. Name that with --init.")
    if config.model["type"] == new_decoder.TYPE:
        raise UserError(new_decoder.ONLY_FROM_CODES)
    if config.freeze:
        raise UserError("A frozen part would keep its random weights. Give --init too.")
    if config.phases.adversarial_freeze and config.phases.reconstruction == 0:
        raise UserError(
            "The parts in phases.adversarial_freeze would keep their random weights. Set "
            "phases.reconstruction to the steps in which they learn, or give --init."
        )


def _takes_loudness(config: CodecConfig, init: Init) -> bool:
    """Tells whether the run levels its audio as its starting weights were trained to expect."""
    if config.data.loudness_range and init.partial and "encoder" not in config.freeze:
        return False  # a new model, such as a causal one, keeps its own rule
    is_asked = init.overridden.get("data", {}).keys() & {"loudness", "loudness_range"}
    return config.data.level_rule() in (Sampling.loudness, UNLEVELLED) and not is_asked


def _fine_tuned(
    config: CodecConfig, init: Init, weights: Weights, source: str
) -> tuple[CodecConfig, Origin, Weights]:
    """Fits the config and the weights to each other, for a new run."""
    if weights.model["type"] == hub_codec.TYPE and not config.from_codes.track:
        raise UserError(f"{source}: {hub_codec.ONLY_DECODER}")
    is_new_decoder = new_decoder.TYPE in (weights.model["type"], config.model["type"])
    if is_new_decoder and not config.from_codes.track:
        raise UserError(new_decoder.ONLY_FROM_CODES)
    if weights.loudness != config.data.level_rule():
        trained = f"{source} was trained at {describe_rule(weights.loudness)}"
        if _takes_loudness(config, init):
            say(f"{trained}, so this run is too.")
            config = with_loudness(config, weights.loudness)
        elif not config.from_codes.track and (
            not config.data.loudness_range or "encoder" in config.freeze
        ):
            say(f"Warning: {trained}. At this run's data.loudness, its codes will be others.")
    config = _with_mono(config, init, weights.mono)
    if config.from_codes.track:
        _check_same_input(config.data, weights, source)
    digest = weights.digest()
    encoder = weights.encoder_digest() if config.from_codes.track else None
    if _replaces_decoder(config.model, weights):
        new = for_codes_of(weights, source, config, init.train)
        note_missing_band(init.train, data_rate(weights.model), data_rate(new.model))
        origin = Origin(source, digest, 0, encoder, weights.credit)
        return _with_model(config, new.model, source), origin, new
    if rate := config.from_codes.output_rate:
        config = _with_model(config, _upsampled(weights.model, rate, source), source)
        note_missing_band(init.train, data_rate(weights.model), rate)
    if init.partial or (rate and rate != data_rate(weights.model)):
        weights = _what_fits(weights, config, source)
    else:
        cure = "add --partial-init to load only the weights that fit"
        _check_architecture(weights.model, config, init, source, cure)
        config = _with_model(config, weights.model, source)
    if not config.is_adversarial():
        weights = weights._replace(discriminator=None, discriminator_updates=0)
    elif weights.discriminator:
        weights = _with_matching_discriminators(weights, config, source)
    updates = weights.discriminator_updates
    if updates is None:  # Descript's trainer saves its discriminator only once it is trained
        updates = config.phases.discriminator
    return config, Origin(source, digest, updates, encoder, weights.credit), weights


def _replaces_decoder(model: dict[str, Any], weights: Weights) -> bool:
    """Tells whether a `model` section is a new decoder, and the weights are not one already."""
    return bool(model["type"] == new_decoder.TYPE and weights.model["type"] != new_decoder.TYPE)


def _with_mono(config: CodecConfig, init: Init, rule: MonoRule) -> CodecConfig:
    """Has the run take kept channels as its starting weights did, unless it asks otherwise."""
    if config.data.mono != Sampling.mono or "mono" in init.overridden.get("data", {}):
        return config
    return dataclasses.replace(config, data=dataclasses.replace(config.data, mono=rule))


def _check_same_input(data: Sampling, weights: Weights, source: str) -> None:
    """Refuses settings under which the tuned codec would give other codes for the same audio."""
    is_any_level = data.loudness_range and isinstance(weights.loudness, tuple)
    if not is_any_level and data.level_rule() != weights.loudness:
        key = "loudness_range" if data.loudness_range else "loudness"
    elif (data.mono == "mix") != (weights.mono == "mix"):
        key = "mono"
    else:
        return
    raise UserError(
        f"With this data.{key}, the codec would give other codes than {source} does, and only its "
        "decoder learns. Leave that setting out."
    )


def _upsampled(model: dict[str, Any], rate: int, source: str) -> dict[str, Any]:
    """Returns a `model` section whose decoder writes `rate`, by one more stage or more bins."""
    if rate == data_rate(model):
        return model
    if not can_upsample(model, rate):
        raise UserError(
            f"The decoder of {source} cannot be brought to {rate} Hz. That takes a codec of "
            f"hvdac's own families, and a multiple of its {data_rate(model)} Hz. Leave "
            "from_codes.output_rate out."
        )
    if model["type"] in SPECTRAL:
        return model | {"output_rate": rate}
    if model["type"] == "dac":
        model = {"type": "rvq"} | plain(parts.codec_part(model).config.as_rvq())
    widths, strides = list(model["decoder_widths"]), list(model["decoder_rates"])
    return model | {
        "output_rate": rate,
        "decoder_rates": [*strides, rate // data_rate(model)],
        "decoder_widths": widths and [*widths, max(widths[-1] // 2, 1)],
    }


def _check_architecture(
    model: dict[str, Any], config: CodecConfig, init: Init, source: str, cure: str
) -> None:
    """Says how the source's `model` differs from the config's. Refuses to undo what was asked."""
    asked = set(init.overridden.get("model", {}))
    differing = {k: v for k, v in model.items() if config.model.get(k) != v}
    for key in asked - model.keys():  # as a DAC lacks `noise`
        differing[key] = "no such setting"
    for key, usual in _KEYS_KEPT_FROM_CONFIG.items():
        if config.model.get(key, usual) not in (usual, model.get(key, usual)):
            differing = {key: model.get(key, usual)} | differing
            asked = asked | {key}
    if model["type"] == config.model["type"] == "dac":
        widths = {parts.codec_part(m).config.latent_width() for m in (model, config.model)}
        if len(widths) == 1 or "latent_dim" not in asked:
            differing.pop("latent_dim", None)  # null and a number may be the same width
    for key, value in differing.items():
        names_own_class = key == "type" and config.model["type"] not in CONVOLUTIONAL
        if names_own_class or key in asked:
            raise UserError(
                f"model.{key} is {config.model.get(key)}, but {source} has {value}. Leave "
                f"that setting out, or {cure}."
            )
    if differing and not config.from_codes.track:  # whose config has no model to speak of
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
    if config.from_codes.track and (unfit := [x for x in fresh if not x.startswith("decoder.")]):
        raise UserError(
            f"Only the decoder learns from stored codes, but {source} has nothing that fits "
            f"{unfit[0]}. Give the config's model the encoder and the quantizer of {source}."
        )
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


def with_loudness(config: CodecConfig, rule: LevelRule) -> CodecConfig:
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

"""The codec task's settings. The defaults are those of the DAC paper at 44.1 kHz."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdac.formats.weights import Origin
from hvdac.models import parts
from hvdac.models.dac.discriminator import DacDiscriminator
from hvdac.models.interfaces import Codec, Discriminator, Loss
from hvdac.models.parts import Part
from hvdac.sampling.sampler import Sampling
from hvdac.scores.spectral import LONGEST_WINDOW
from hvdac.scores.table import SCORES
from hvdac.store.store import Store
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.errors import UserError
from hvdac.util.settings import (
    Count,
    Decay,
    Positive,
    SampleRate,
    Seconds,
    Share,
    Weight,
    Whole,
    merge,
    plain,
    unknown_key,
)
from hvdac.util.settings import validate as validate_section

DAC_DISCRIMINATOR = "dac"
CONVOLUTIONAL = "dac", "rvq", "fsq", "vae"
SPECTRAL = "spectral", "causal-spectral", "new-decoder"
_LOSS_WEIGHTS = {"mel": 15.0, "features": 2.0, "adversarial": 1.0}
_FROM_DISCRIMINATORS = "features", "adversarial"
_DAC_DISCRIMINATOR_KEYS = "periods", "fft_sizes"


@dataclass(frozen=True)
class MaxNorms:
    """The norms to which each model's gradient is clipped."""

    generator: Positive = 1000
    discriminator: Positive = 10


@dataclass(frozen=True)
class Optimizers(OptimizerConfig):
    """The generator's optimizer, and the settings in which the discriminator's differs from it."""

    discriminator: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked = plain(self.of("discriminator"))
        object.__setattr__(self, "discriminator", {key: checked[key] for key in self.discriminator})

    def of(self, model: str) -> OptimizerConfig:
        """Returns the settings of the generator's or the discriminator's optimizer."""
        if model == "generator":
            return self
        shared = {key: value for key, value in vars(self).items() if key != "discriminator"}
        return validate_section(OptimizerConfig, shared | self.discriminator, "discriminator.")


@dataclass(frozen=True)
class Phases:
    """The steps at a run's start in which one model learns alone, and the adversarial rest."""

    # Only the generator, if it starts from random weights. With None, no run has a discriminator.
    reconstruction: Whole | None = 0
    discriminator: Whole = 1000  # only a fresh discriminator, if the generator is from --init
    discriminator_every: Count = 1  # the adversarial phase updates it on every Nth step
    adversarial_freeze: tuple[str, ...] = ()  # parts of the codec that then stop learning

    def __post_init__(self) -> None:
        if self.adversarial_freeze and self.reconstruction is None:
            raise ValueError("adversarial_freeze needs a number of steps as `reconstruction`")


@dataclass(frozen=True)
class Codebooks:
    """A code is revived once no frame has chosen it for `revive_after` steps."""

    revive_after: Count | None = None


@dataclass(frozen=True)
class FromCodes:
    """With a `track`, only the decoder learns, from the codes that the training stores hold."""

    track: str | None = None  # "auto" is the one that the encoder of --init has made
    context: Seconds | None = None  # of codes to each side; by default all that the decoder sees
    output_rate: SampleRate | None = None  # a higher rate for the decoder


@dataclass(frozen=True)
class _Weighted:
    weight: Weight


@dataclass(frozen=True)
class CodecConfig:
    """The first three sections name their own classes. They are checked and completed here."""

    model: dict[str, Any] = field(default_factory=dict)
    discriminator: dict[str, Any] = field(default_factory=dict)
    loss: dict[str, Any] = field(default_factory=dict)
    optimizer: Optimizers = Optimizers()
    clip: MaxNorms = MaxNorms()
    quantizer_dropout: Share = 0.5
    data: Sampling = field(default_factory=Sampling)
    freeze: tuple[str, ...] = ()
    phases: Phases = Phases()
    codebooks: Codebooks = Codebooks()
    average: Decay | None = None  # the EMA decay of the generator's weights
    # In bf16, so many of a convolutional decoder's last stages stay in fp32. Their rounding would
    # be white noise in the audio, where that of earlier stages is shaped as the signal is.
    fp32_stages: Whole = 1
    from_codes: FromCodes = FromCodes()
    score: str = "mel_distance"  # which ranks checkpoints and stops early
    recogniser: str | None = None  # for the scores of words and pnmi, in place of the usual one
    labels: str | None = None  # for pnmi, a track of the validation store, in place of a recogniser

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise ValueError(f"score is {self.score!r}. Choose from: {', '.join(SCORES)}")
        if not self.from_codes.track and self.from_codes != FromCodes():
            raise ValueError("from_codes needs a track. Set from_codes.track to auto")
        discriminators, losses = self.discriminator_parts(), self.loss_parts()
        dac_settings = plain(discriminators.pop(DAC_DISCRIMINATOR).config)
        if self.is_adversarial() and not discriminators and not any(dac_settings.values()):
            raise ValueError(
                "discriminator: give at least one period, FFT size or named section, or to train "
                "with none set phases.reconstruction to null"
            )
        coding = (
            {"encoder"} if self.model.get("type") in ("fsq", "vae") else {"encoder", "quantizer"}
        )
        if self.from_codes.track or coding <= set(self.freeze):
            self._check_tokens_may_stay(losses)
        weights = self.loss_weights()
        sections = {
            name: {"weight": weights[name]} | part.section()
            for name, part in losses.items()
            if part.name != name or part.config != part.module_class.Config()
        }
        # A resume compares these values, so each has one spelling, with its defaults filled in.
        completed = {
            "model": self.codec_part().section(),
            "discriminator": dac_settings | {k: v.section() for k, v in discriminators.items()},
            "loss": weights | sections,
            "freeze": tuple(sorted(set(self.freeze))),
        }
        for name, value in completed.items():
            object.__setattr__(self, name, value)
        self._check_lengths()

    @staticmethod
    def merge_layer(base: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
        """Applies a file or an override to the settings that it builds on."""
        model = layer.get("model")
        if isinstance(model, dict) and "type" in model:
            base = _inherited_by(model["type"], base)
        merged = merge(_with_loss_sections(base), _with_loss_sections(layer))
        data = layer.get("data")
        if isinstance(data, dict) and "loudness" in data and "loudness_range" not in data:
            merged["data"] = merged["data"] | {"loudness_range": None}  # one level replaces it
        for key in ("loss", "discriminator"):  # null removes an entry
            if isinstance(merged.get(key), dict):
                merged[key] = {k: v for k, v in merged[key].items() if v is not None}
        return merged

    def data_rate(self) -> int:
        """Returns the rate of the stores, which is that of the decoder's output."""
        return data_rate(self.model)

    def is_adversarial(self) -> bool:
        """Tells whether the run has a discriminator."""
        return self.phases.reconstruction is not None

    def is_stereo(self) -> bool:
        return self.model.get("audio_channels") == 2

    def codec_part(self) -> Part:
        return parts.codec_part(self.model)

    def discriminator_parts(self) -> dict[str, Part]:
        """Returns the discriminators by name. DAC's has its keys directly in the section."""
        own = {k: v for k, v in self.discriminator.items() if k in _DAC_DISCRIMINATOR_KEYS}
        settings = validate_section(DacDiscriminator.Config, own, "discriminator.")
        found = {DAC_DISCRIMINATOR: Part("dac", DacDiscriminator, settings)}
        for name, section in self.discriminator.items():
            if name not in own:
                found[name] = _named_part(
                    Discriminator, "discriminator", name, section, _DAC_DISCRIMINATOR_KEYS
                )
        return found

    def loss_parts(self) -> dict[str, Part]:
        """Returns the losses that are modules: not the codec's own, nor the adversarial ones."""
        others = [*_FROM_DISCRIMINATORS, *self.codec_part().module_class.loss_weights]
        found = {}
        for name, value in (_LOSS_WEIGHTS | self.loss).items():
            section = dict(value) if isinstance(value, dict) else {}
            section.pop("weight", None)
            if name not in others:
                found[name] = _named_part(Loss, "loss", name, section, others)
            elif section:
                raise ValueError(f"loss.{name} has only a weight. Give it a number")
        return found

    def loss_weights(self) -> dict[str, float]:
        """Returns the weight of every loss, of whatever kind."""
        weights = {}
        defaults = _LOSS_WEIGHTS | dict(self.codec_part().module_class.loss_weights)
        for name, value in (defaults | self.loss).items():
            section = value if isinstance(value, dict) else {"weight": value}
            weight = section.get("weight", defaults.get(name))
            given = {} if weight is None else {"weight": weight}
            weights[name] = validate_section(_Weighted, given, f"loss.{name}.").weight
        return weights

    def sampling(self) -> Sampling:
        """Returns the `data` section, with the tracks that the losses need among its own."""
        losses = self.loss_parts().values()
        needed = (name for x in losses for name in x.module_class.needed_tracks(x.config))
        return dataclasses.replace(
            self.data, tracks=(*dict.fromkeys([*self.data.tracks, *needed]),)
        )

    def first_steps(self, origin: Origin | None) -> dict[str, int]:
        """Returns the first step at which each of the run's models is updated.

        With `phases.discriminator` at 1,000, an --init whose discriminator has had 400 updates
        leaves it 600 steps alone.
        """
        if self.phases.reconstruction is None:
            return {"generator": 0}
        if origin is None:
            return {"generator": 0, "discriminator": self.phases.reconstruction}
        still_alone = max(self.phases.discriminator - origin.discriminator_updates, 0)
        return {"generator": still_alone, "discriminator": 0}

    def _check_tokens_may_stay(self, losses: Mapping[str, Part]) -> None:
        """Refuses what is of use only if the tokens change, in a run that keeps them."""
        for name in (name for name, part in losses.items() if part.name == "distillation"):
            raise ValueError(
                f"loss.{name} shapes the tokens, which this run keeps. Set it to null;"
                " loss.teacher teaches a decoder"
            )
        if SCORES[self.score].kind == "tokens":
            raise ValueError(
                f"{self.score} scores the tokens, which this run keeps. Choose another score"
            )

    def _check_lengths(self) -> None:
        windows = [LONGEST_WINDOW]  # validation measures the mel distance
        for part in [*self.discriminator_parts().values(), *self.loss_parts().values()]:
            if ":" not in part.name:
                windows += getattr(part.config, "fft_sizes", ())
        shortest = max(max(windows) / self.data_rate(), 0.04)
        if min(self.data.seconds, self.data.valid_seconds) < shortest:
            raise ValueError(f"data.seconds and data.valid_seconds must exceed {shortest:.3f}")


def data_rate(model: Mapping[str, Any]) -> int:
    """Returns the rate of the decoder's output, for a config's `model` section."""
    return int(model.get("output_rate") or model["sample_rate"])


def can_upsample(model: Mapping[str, Any], rate: int) -> bool:
    """Tells whether a model's decoder can be changed to write a higher rate."""
    is_ours = model["type"] in (*CONVOLUTIONAL, *SPECTRAL)
    return is_ours and rate > data_rate(model) and not rate % data_rate(model)


def state_name(name: str) -> str:
    """Returns the prefix of a discriminator's or a loss's tensors in a checkpoint.

    DAC's is that of the package. The others cannot collide with an attribute of a `ModuleDict`.
    """
    return "discriminators" if name == DAC_DISCRIMINATOR else f"named_{name}"


def _inherited_by(codec_type: Any, base: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that only their earlier type of codec has.

    A key that neither type has is a mistake, and stays so that it is reported.
    """
    inherited, new = dict(base), parts.find_type(Codec, "model", codec_type)[1]
    if isinstance(model := base.get("model"), dict):
        old = parts.find_type(Codec, "model", model.get("type", "dac"))[1]
        had, has = ({one.name for one in dataclasses.fields(kind.Config)} for kind in (old, new))
        inherited["model"] = {key: value for key, value in model.items() if key not in had - has}
    if new.codebooks is Codec.codebooks:
        inherited.pop("codebooks", None)
    return inherited


def _with_loss_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    """Writes each bare weight as a section, so that it merges with the loss's other settings."""
    if not isinstance(values.get("loss"), dict):
        return dict(values)
    sections = {}
    for name, value in values["loss"].items():
        if value is None and name in _LOSS_WEIGHTS:
            raise ValueError(f"loss.{name} cannot be removed. Give it a weight of 0")
        sections[name] = value if value is None or isinstance(value, dict) else {"weight": value}
    return {**values, "loss": sections}


def _named_part(base: type, key: str, name: str, section: Any, others: Any) -> Part:
    """Reads the entry `name` of the section `key`, whose `others` entries are no modules."""
    built_in = parts.BUILT_IN[base]
    if name not in built_in and not (isinstance(section, dict) and "type" in section):
        known = [f"{key}.{one}" for one in (*built_in, *others)]
        problem = unknown_key(f"{key}.{name}", known)
        raise ValueError(
            f"{problem}{'' if problem.endswith('?') else '.'} For a {key} of your own, set "
            f"{key}.{name}.type to module:Class"
        )
    if not isinstance(section, dict):
        raise ValueError(f"{key}.{name} is {section!r}, but it is a section: give it keys, or {{}}")
    if not re.fullmatch(r"[\w-]+", name) or name in ("discriminator", DAC_DISCRIMINATOR):
        raise ValueError(f"{key}.{name} needs another name, of letters, digits, - and _")
    return parts.read_part(base, f"{key}.{name}", section, name)


def check_store(store: Store, config: CodecConfig) -> None:
    """Refuses a store that the config's codec cannot learn from."""
    store.require_audio()
    if store.sample_rate != (rate := config.data_rate()):
        verb = "takes" if rate == config.model["sample_rate"] else "writes"
        other = "choose another model"
        if config.from_codes.track and can_upsample(config.model, store.sample_rate):
            other = (
                f"train a decoder for that with --set from_codes.output_rate={store.sample_rate}"
            )
        raise UserError(
            f"{store.path} holds {store.sample_rate} Hz audio, but the model {verb} {rate} "
            f"Hz. Extract it again with --sample-rate {rate}, or {other}."
        )
    if config.is_stereo():
        check_stereo(store)


def check_stereo(store: Store) -> None:
    """Refuses a store whose audio a stereo codec cannot take as it was recorded."""
    if store.header["channels"] != "keep":
        raise UserError(
            f"{store.path} holds mono audio, where stereo is needed. Extract it again with "
            "--channels keep."
        )
    if (channels := store.column("channels")).max() > 2:
        raise UserError(
            f"{store.recording(int(channels.argmax())).id} in {store.path} has {channels.max()} "
            "channels, where stereo is needed. Mix such files down to two, and extract again."
        )

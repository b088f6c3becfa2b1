"""The codec's settings. The defaults are the paper's recipe at 44.1 kHz."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from hvdac.data.sampler import Sampling
from hvdac.data.store import Store
from hvdac.torchkit.optimizer import AdamW
from hvdac.util.errors import UserError
from hvdac.util.settings import Count, Decay, Positive, SampleRate, Share, Weight, Whole

SHORTEST = 2048  # samples: the longest window of the losses
_Strides = Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)]


@dataclass(frozen=True)
class Model:
    """The arguments of `dac.DAC`."""

    sample_rate: SampleRate = 44100
    encoder_dim: Count = 64
    encoder_rates: _Strides = (2, 4, 8, 8)
    latent_dim: Count | None = None
    decoder_dim: Count = 1536
    decoder_rates: _Strides = (8, 8, 4, 2)
    n_codebooks: Count = 9
    codebook_size: Annotated[int, Field(ge=2, le=65536)] = 1024
    codebook_dim: Count = 8

    def __post_init__(self) -> None:
        if math.prod(self.decoder_rates) != math.prod(self.encoder_rates):
            raise ValueError(
                f"decoder_rates must undo encoder_rates, as {list(self.encoder_rates[::-1])}"
            )
        if self.decoder_dim < 2 ** len(self.decoder_rates):
            raise ValueError("decoder_dim is too small to be halved at each stride")

    def check(self, store: Store) -> None:
        store.require_audio()
        if store.sample_rate != (rate := self.sample_rate):
            raise UserError(
                f"{store.path} holds {store.sample_rate} Hz audio, but the model takes {rate} Hz. "
                f"Extract it again with --sample-rate {rate}, or choose a model for its rate."
            )


@dataclass(frozen=True)
class Discriminators:
    """The arguments of `dac.model.Discriminator`."""

    periods: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (2, 3, 5, 7, 11)
    fft_sizes: tuple[Annotated[int, Field(ge=32, multiple_of=4)], ...] = (2048, 1024, 512)

    def __post_init__(self) -> None:
        if not self.periods and not self.fft_sizes:
            raise ValueError("give at least one period or FFT size")


@dataclass(frozen=True)
class LossWeights:
    mel: Weight = 15
    features: Weight = 2
    adversarial: Weight = 1
    commitment: Weight = 0.25
    codebook: Weight = 1


@dataclass(frozen=True)
class MaxNorms:
    generator: Positive = 1000
    discriminator: Positive = 10


@dataclass(frozen=True)
class Phases:
    """Steps at the start in which one model learns alone."""

    reconstruction: Whole = 0  # the generator, if it starts from random weights
    discriminator: Whole = 1000  # a fresh discriminator, against a generator from --init


@dataclass(frozen=True)
class Codebooks:
    revive_after: Count | None = None  # steps in which no frame of the batch chose the code


@dataclass(frozen=True)
class Origin:
    """The weights that a run started from, as its checkpoints remember them."""

    source: str  # as --init named it
    digest: str
    discriminator_updates: int  # 0 if the discriminator is fresh


@dataclass(frozen=True)
class CodecConfig:
    model: Model = Model()
    discriminator: Discriminators = Discriminators()
    loss: LossWeights = LossWeights()
    optimizer: AdamW = AdamW()
    clip: MaxNorms = MaxNorms()
    quantizer_dropout: Share = 0.5
    data: Sampling = field(default_factory=Sampling)
    freeze: tuple[Literal["encoder", "quantizer", "decoder"], ...] = ()
    phases: Phases = Phases()
    codebooks: Codebooks = Codebooks()
    average: Decay | None = None  # an update's factor on the moving average of the weights

    def __post_init__(self) -> None:
        shortest = max(
            max((SHORTEST, *self.discriminator.fft_sizes)) / self.model.sample_rate, 0.04
        )
        if min(self.data.seconds, self.data.valid_seconds) < shortest:
            raise ValueError(f"data.seconds and data.valid_seconds must exceed {shortest:.3f}")
        object.__setattr__(self, "freeze", tuple(sorted(set(self.freeze))))  # a resume compares it
        if len(self.freeze) == 3:
            raise ValueError("freeze leaves nothing to learn: name two parts at most")

    def first_steps(self, origin: Origin | None) -> dict[str, int]:
        """The steps that each model sits out."""
        if origin is None:
            return {"generator": 0, "discriminator": self.phases.reconstruction}
        warm_up = max(self.phases.discriminator - origin.discriminator_updates, 0)
        return {"generator": warm_up, "discriminator": 0}

    def revival(self) -> int:
        """The idle steps after which a code is replaced, or 0 for never."""
        return 0 if "quantizer" in self.freeze else self.codebooks.revive_after or 0

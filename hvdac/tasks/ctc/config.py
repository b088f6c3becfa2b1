"""The recogniser's settings."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.settings import (
    Decay,
    Positive,
    Repeats,
    Share,
    Whole,
    Width,
    check_parameters,
)


@dataclass(frozen=True)
class Model:
    """The recogniser's architecture."""

    width: Width = 128
    layers: Repeats = 6
    context: Annotated[Whole, Field(le=1024)] = (
        0  # frames on each side that are joined to each input frame
    )
    frame_rate: Positive = 50  # outputs in a second, as nearly as a whole stride gives it

    def __post_init__(self) -> None:
        check_parameters(8 * self.layers * self.width**2)


@dataclass(frozen=True)
class Masks:
    """The largest shares of an utterance that training hides, in two spans each."""

    time: Share = 0.1
    bands: Share = 0.15  # of log-mel frames
    codes: Share = 0.2  # instead, the chance that any one code is hidden


@dataclass(frozen=True)
class CtcConfig:
    """The keys of the `ctc` task."""

    model: Model = Model()
    masks: Masks = Masks()
    vocabulary: str | None = None  # a file with a character a line
    optimizer: OptimizerConfig = OptimizerConfig(
        learning_rate=2e-3, decay=0.9995, betas=(0.9, 0.98), warmup=100
    )
    clip: Positive = 5  # the norm to which the gradient is clipped
    average: Decay | None = 0.99  # the EMA decay

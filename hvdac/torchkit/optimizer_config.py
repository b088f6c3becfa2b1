"""An optimizer's settings, with the schedule of its learning rate."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from hvdac.util.settings import Decay, Positive, Share, Weight, Whole


@dataclass(frozen=True)
class OptimizerConfig:
    """The defaults are the DAC paper's: AdamW, with an exponential decay of the learning rate."""

    type: Literal["adamw", "muon"] = "adamw"  # Muon takes the matrices, and AdamW the rest
    learning_rate: Positive = 1e-4
    warmup: Whole = 0  # steps of linear warm-up, under every schedule
    schedule: Literal["exponential", "cosine", "wsd"] = "exponential"
    decay: Share = 0.999996  # exponential: multiplies the learning rate at every step
    cooldown: Annotated[Share, Field(gt=0)] = 0.2  # wsd: the last share of the run
    betas: tuple[Decay, Decay] = (0.8, 0.99)  # AdamW's
    momentum: Decay = 0.9  # Muon's
    weight_decay: Weight = 0.01

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate after `step` earlier updates, of `steps` in all."""
        if self.schedule == "exponential":
            factor = self.decay**step
        elif self.schedule == "cosine":
            factor = (1 + math.cos(math.pi * min(step / max(steps, 1), 1))) / 2
        else:  # warm-up, stable, and a linear decay to zero
            factor = min(max(steps - step, 0) / self.cooldown_steps(steps), 1)
        return self.learning_rate * factor * min((step + 1) / (self.warmup + 1), 1)

    def cooldown_steps(self, steps: int) -> int:
        """Returns the length of wsd's cool-down, in a run of so many steps."""
        return max(round(self.cooldown * steps), 1)

"""When a run logs, validates, saves and ends. None of it changes what a step computes."""

import re
from dataclasses import dataclass, field

from hvdac.util.settings import Count, Positive


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: Count | None = None
    epochs: Count | None = None
    log_every: Count = 50
    valid_every: Count = 1000
    save_every: Count | None = None
    save_minutes: Positive = 10
    keep: Count = 3
    milestones: dict[str, Count] = field(default_factory=dict)  # name: step
    patience: Count | None = None  # validations without a new best
    max_skips: Count = 20  # updates skipped in a row
    step_timeout: Positive = 300  # seconds
    max_time: Positive | None = None  # seconds

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        for name, value in vars(self).items():  # a config's are checked before, but not a program's
            if isinstance(value, int | float) and not value > 0:
                raise ValueError(f"{name} must be above 0")
        for name in self.milestones:
            if not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"name the milestone {name!r} with letters, digits, - and _ only")

    def length(self, steps_per_epoch: int) -> int:
        """Of the whole run, in steps."""
        return self.steps or (self.epochs or 0) * steps_per_epoch

"""When a run logs, validates, saves and ends. None of it changes what a step computes."""

import re
from dataclasses import dataclass, field

from hvdac.util.settings import Count, Positive


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a run logs, validates, saves and ends. Give either `steps` or `epochs`.

    The `..._every` settings are in steps, and `keep` is the number of recent checkpoints to keep.
    All of them may change when a run resumes. A value that is not allowed raises `ValueError`.
    """

    steps: Count | None = None
    epochs: Count | None = None
    log_every: Count = 50
    valid_every: Count = 1000
    save_every: Count | None = None
    save_minutes: Positive = 10
    keep: Count = 3
    milestones: dict[str, Count] = field(default_factory=dict)  # steps to save and keep, by name
    patience: Count | None = None  # stop early after so many validations with no new best
    max_skips: Count = 20  # give up after so many updates in a row are skipped
    step_timeout: Positive = 300  # seconds before a rank counts as frozen in a step
    max_time: Positive | None = None  # seconds after which this launch saves and stops

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        for name, value in vars(self).items():  # pydantic checks only those from a config
            if isinstance(value, int | float) and not value > 0:
                raise ValueError(f"{name} must be above 0")
        for name in self.milestones:
            if not re.fullmatch(r"[\w-]{1,40}", name):
                raise ValueError(f"name the milestone {name!r} with letters, digits, - and _ only")

    def length(self, steps_per_epoch: int) -> int:
        """Returns the length of the whole run, in steps."""
        return self.steps or (self.epochs or 0) * steps_per_epoch

"""What a run's length means for a learning rate that depends on it."""

from collections.abc import Mapping
from dataclasses import replace

from hvdac.engine.schedule import Schedule
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.console import say

Optimizers = Mapping[str, tuple[OptimizerConfig, int]]  # by model, each with its first step
_MILESTONE = "cooldown"


def keeping_cooldown(schedule: Schedule, optimizers: Optimizers, steps: int) -> Schedule:
    """Adds a milestone before any model's cool-down, from which a longer run can branch."""
    starts = [
        steps - optimizer.cooldown_steps(steps - first)
        for optimizer, first in optimizers.values()
        if optimizer.schedule == "wsd" and first < steps
    ]
    if not starts or min(starts) <= 0 or _MILESTONE in schedule.milestones:
        return schedule
    return replace(schedule, milestones=schedule.milestones | {_MILESTONE: min(starts)})


def warn_of_jumps(optimizers: Optimizers, step: int, old_steps: int | None, steps: int) -> None:
    """Warns if a run that had `old_steps` carries on from `step` at another learning rate."""
    for name, (optimizer, first) in optimizers.items():
        if not old_steps or not first < step < steps:
            continue
        before, now = (optimizer.rate(step - first, n - first) for n in (old_steps, steps))
        if before != now:
            text = (
                f"Warning: the run's length was {old_steps:,} steps and is now {steps:,}, so at "
                f"step {step:,} the {name}'s learning rate is {now:.3g} and not {before:.3g}."
            )
            if optimizer.schedule == "wsd" and now > before:
                text += f" A branch from the checkpoint `{_MILESTONE}` would have no such jump."
            say(text)

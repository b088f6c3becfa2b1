"""What a run's length means for a learning rate that depends on it."""

from dataclasses import replace

from hvdac.engine.schedule import Schedule
from hvdac.tasks.hooks import BuiltInTask
from hvdac.util.console import say

_MILESTONE = "cooldown"


def keeping_cooldown(schedule: Schedule, task: BuiltInTask) -> Schedule:
    """Adds a milestone before any model's cool-down, from which a longer run can branch."""
    starts = [
        task.steps - optimizer.cooldown_steps(task.steps - first)
        for optimizer, first in task.optimizers().values()
        if optimizer.schedule == "wsd" and first < task.steps
    ]
    if not starts or min(starts) <= 0 or _MILESTONE in schedule.milestones:
        return schedule
    return replace(schedule, milestones=schedule.milestones | {_MILESTONE: min(starts)})


def warn_of_jumps(task: BuiltInTask, step: int, old_steps: int | None) -> None:
    """Warns if a run that had `old_steps` carries on from `step` at another learning rate."""
    for name, (optimizer, first) in task.optimizers().items():
        if not old_steps or not first < step < task.steps:
            continue
        before, now = (optimizer.rate(step - first, n - first) for n in (old_steps, task.steps))
        if before != now:
            text = (
                f"Warning: the run's length was {old_steps:,} steps and is now {task.steps:,}, so "
                f"at step {step:,} the {name}'s learning rate is {now:.3g} and not {before:.3g}."
            )
            if optimizer.schedule == "wsd" and now > before:
                text += f" A branch from the checkpoint `{_MILESTONE}` would have no such jump."
            say(text)

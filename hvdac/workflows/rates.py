"""What a run's length means for a learning rate that depends on it."""

from dataclasses import replace
from pathlib import Path

from hvdac.engine.run import read_status
from hvdac.engine.schedule import Schedule
from hvdac.tasks.hooks import UsesOptimizer
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.console import say

_MILESTONE = "cooldown"


def keeping_cooldown(
    schedule: Schedule, optimizer: OptimizerConfig, task: UsesOptimizer
) -> Schedule:
    """Adds a milestone at wsd's last stable step, from which a longer run can branch."""
    start = task.steps - optimizer.cooldown_steps(task.steps - task.learns_from)
    if optimizer.schedule != "wsd" or start <= 0 or _MILESTONE in schedule.milestones:
        return schedule
    return replace(schedule, milestones=schedule.milestones | {_MILESTONE: start})


def announce_new_length(optimizer: OptimizerConfig, task: UsesOptimizer, run: Path) -> None:
    """Warns if a resume has another length than the run had, and its learning rate so jumps."""
    status, first = read_status(run), task.learns_from
    step, old = status["step"], status["steps"]
    if not old or not first < step < task.steps:
        return
    before, now = (optimizer.rate(step - first, steps - first) for steps in (old, task.steps))
    if before != now:
        text = (
            f"Warning: the run's length was {old:,} steps and is now {task.steps:,}, so at step "
            f"{step:,} its learning rate goes from {before:.3g} to {now:.3g}."
        )
        if optimizer.schedule == "wsd" and now > before:
            text += f" A branch from its checkpoint `{_MILESTONE}` would have no such jump."
        say(text)

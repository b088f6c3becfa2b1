"""Carries a plan out: builds its task, trains it, and scores it on the test store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hvdac.engine import checkpoints
from hvdac.engine.definition import LINEAGE, describe_ancestor
from hvdac.engine.metrics import gather
from hvdac.engine.run import TEST_SCORES
from hvdac.engine.trackers import Tracker
from hvdac.engine.trainer import Outcome, Trainer
from hvdac.runs.plan import Plan, check_branch_length
from hvdac.runs.rates import keeping_cooldown, warn_of_jumps
from hvdac.runs.record import Record
from hvdac.store.stage import check_quickly
from hvdac.util.console import say
from hvdac.util.files import write_json


def build_task(plan: Plan) -> Any:
    """Returns the task, with the weights of --init or the state of --branch."""
    config, context, cluster = plan.config, plan.context, plan.context.cluster
    for store in filter(None, (*context.train, context.valid, plan.test)):
        is_checked = check_quickly(store.path, cluster.local_rank, cluster.local_size)
        if not is_checked and cluster.rank == 0:
            say(f"{store.path} is checked as it is read. `hvdac features verify` checks it whole.")
    task = config.planner.build(config.task_class, config.settings, context, plan.start)
    if plan.parent:
        check_branch_length(plan.step, config.schedule.length(task.steps_per_epoch))
        state = config.planner.branch_state(task, plan.parent) if cluster.rank == 0 else None
        task.restore(cluster.broadcast(state))
    return task


def train_task(plan: Plan, task: Any, trackers: Sequence[Tracker], profile: bool) -> Outcome:
    """Trains to the end of the run, or until it is asked to stop."""
    config, cluster, definition = plan.config, plan.context.cluster, plan.definition
    steps = config.schedule.length(task.steps_per_epoch)
    optimizers = config.planner.optimizers(config.settings, plan.start)
    if plan.parent and plan.earlier_steps not in (None, steps):
        *ancestors, parent = definition[LINEAGE]
        parent = parent | {"changed": [*parent["changed"], "steps"]}
        definition = definition | {LINEAGE: [*ancestors, parent]}
    if cluster.rank == 0:
        warn_of_jumps(optimizers, plan.step, plan.earlier_steps, steps)
        if plan.parent:
            say(describe_ancestor(definition[LINEAGE][-1]))
        if type(task).__str__ is not object.__str__:
            say(str(task))
    if is_profiled := profile and cluster.rank == 0:
        from hvdac.torchkit.profile import Profiled

        task = Profiled(task, plan.out / "trace.json")
    outcome = Trainer(
        task,
        plan.out,
        keeping_cooldown(config.schedule, optimizers, steps),
        cluster=cluster,
        definition=definition,
        trackers=[Record(config), *trackers],
        first_step=plan.step if plan.parent else 0,
    ).run()
    if is_profiled:
        task.finish()
    return outcome


def score_and_export(plan: Plan) -> None:
    """Validates the best checkpoint on the test store, and exports it."""
    config, cluster, saved, state = plan.config, plan.context.cluster, None, {}
    if cluster.rank == 0:
        folder = checkpoints.Checkpoints(plan.out)
        saved = folder.best() or folder.find("latest")
        state = checkpoints.read(saved.path).state
    task = config.task_class(config.settings, replace(plan.context, valid=plan.test))
    task.restore(cluster.broadcast(state))
    scores, _ = gather(cluster, task.evaluate())
    if saved:
        write_json(plan.out / TEST_SCORES, {"step": saved.step} | scores)
        say(f"Step {saved.step} on the test store: {task.score} {scores[task.score]:.4f}.")
        config.planner.export(config.settings, saved.path, plan.out)

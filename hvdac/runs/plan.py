"""Plans a run: new, resumed, branched or fine-tuned.

Whatever can be refused without building the models is refused here, so `hvdac submit` plans too.
Only rank 0 reads runs and weights, since the other nodes may not see them.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hvdac import __version__
from hvdac.cluster.protocol import Cluster, on_each_node, on_rank_zero
from hvdac.config.loading import Config
from hvdac.config.upgrade import with_earlier_rules
from hvdac.engine import checkpoints
from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.definition import LINEAGE, changes, refuse_resume
from hvdac.engine.run import TEST_SCORES, planned_steps
from hvdac.runs.branch import Branch, find_branch
from hvdac.runs.request import Request
from hvdac.sampling.mix import shuffles_without_table
from hvdac.store.folder import read_header, versions
from hvdac.store.overlap import overlap
from hvdac.store.store import Store
from hvdac.tasks.context import Context
from hvdac.tasks.planner import Init, Start
from hvdac.util.console import say
from hvdac.util.credentials import holds_secret
from hvdac.util.errors import UserError
from hvdac.util.outputs import Outputs, begins_with
from hvdac.util.settings import dotted

_BATCH_HOURS = 2  # the most audio in one rank's batch


@dataclass(frozen=True)
class Plan:
    """All that a run's task and trainer are built from."""

    config: Config  # with the architecture of --init, and the rules that the run began with
    out: Path
    context: Context
    test: Store | None
    definition: dict[str, Any]  # what a resume may not change
    start: Start
    parent: Checkpoint | None  # of a branch that has not begun; its arrays are on rank 0 alone
    step: int  # from which the run carries on
    earlier_steps: int | None  # the length that the run, or its parent, was last given

    def without_arrays(self) -> "Plan":
        parent = self.parent and replace(self.parent, state={})
        return replace(self, start=replace(self.start, weights=None), parent=parent)


class _Past(NamedTuple):
    """What rank 0 has found in the run's folder, in --branch and in --init."""

    begun: Checkpoint | None  # the run's newest checkpoint, without its arrays
    branch: Branch
    start: Start
    settings: Any  # the task's, if they differ from the config's
    steps: int | None

    def without_arrays(self) -> "_Past":
        parent = self.branch.parent and replace(self.branch.parent, state={})
        branch, start = replace(self.branch, parent=parent), replace(self.start, weights=None)
        return self._replace(branch=branch, start=start)


def plan_run(
    config: Config, request: Request, cluster: Cluster, ranks: int, opened: ExitStack
) -> Plan:
    """Plans the run as it would be on so many `ranks`. Its stores stay open until `opened` ends."""
    request.check()
    check_batch(config, ranks)
    if config.schedule.patience and not request.valid:
        raise UserError("Early stopping counts validations. Give a store to --valid.")
    _check_ranks_agree(cluster, _flat(config) | asdict(config.schedule) | {"hvdac": __version__})
    own = _read_past(config, request) if cluster.rank == 0 else None
    shared = on_rank_zero(cluster, lambda: own and own.without_arrays())
    past = own or shared
    assert past
    config, branch = replace(config, settings=past.settings or config.settings), past.branch

    saved = past.begun.definition if past.begun else {}
    begun_on = [*saved.get("--train", []), saved.get("--valid")]
    train = [opened.enter_context(_open(path, begun_on, cluster)) for path in request.train]
    valid = opened.enter_context(_open(request.valid, begun_on, cluster)) if request.valid else None
    test = opened.enter_context(Store(request.test)) if request.test else None
    config.planner.check_stores(config.settings, train, [one for one in (valid, test) if one])
    shuffle = {"shuffle": "keyed"} if shuffles_without_table(train) else {}
    stores: dict[str, Any] = {"--train": [_identity(store) | shuffle for store in train]}
    stores |= {"--valid": _identity(valid)} if valid else {}
    carried_on = saved or (branch.parent.definition if branch.parent else {})
    settings, tracks = config.planner.with_tracks(config.settings, past.start, train, carried_on)
    config, stores = replace(config, settings=settings), stores | tracks
    _check_ranks_agree(cluster, stores | {"--test": test and _identity(test)})

    given = _flat(config) | past.start.definition | stores | _fetch_pretrained(config, cluster)
    definition = _compared(config, request, past, given)
    # A run that has begun keeps the stores that it began with, and has to be able to carry on.
    held_out = [one for one in (None if "--valid" in saved else valid, test) if one]
    if not request.allow_overlap:
        on_rank_zero(cluster, lambda: _check_held_out(train, held_out, test if saved else None))
    first_position = branch.first_position(config.stream.batch_size)
    if branch.parent and first_position and config.schedule.epochs:
        raise UserError(
            "With another batch size, a branch's steps make no whole epochs. Give --steps."
        )
    context = replace(make_context(cluster, config, train, valid), first_position=first_position)
    step = earlier.step if (earlier := past.begun or branch.parent) else 0
    if branch.parent and config.schedule.steps:
        check_branch_length(step, config.schedule.steps)
    return Plan(
        config, request.out, context, test, definition, past.start, branch.parent, step, past.steps
    )


def make_context(
    cluster: Cluster, config: Config, train: Sequence[Store], valid: Store | None
) -> Context:
    """Returns what the config's task is built from."""
    return Context(
        cluster=cluster,
        train=train,
        valid=valid,
        batch_size=config.stream.batch_size,
        seed=config.stream.seed,
        compute=config.compute,
        schedule=config.schedule,
    )


def check_batch(config: Config, ranks: int) -> None:
    """Refuses a batch that is too large or too small for so many ranks."""
    size = config.stream.batch_size
    hours = size * config.planner.example_seconds(config.settings) / 3600
    if hours > _BATCH_HOURS * ranks:
        raise UserError(
            f"A batch would hold about {hours:,.0f} hours of audio, and the limit is "
            f"{_BATCH_HOURS} for each rank. Lower --batch-size or data.seconds."
        )
    if size < ranks:
        raise UserError(
            f"The batch of {size} is the whole job's, and leaves some of the {ranks} ranks no "
            f"example. Start {size} ranks or fewer, or raise --batch-size."
        )


def check_branch_length(step: int, steps: int) -> None:
    if steps <= step:
        raise UserError(
            f"The branch starts at step {step:,}, so a run of {steps:,} steps leaves it nothing to "
            "do. --steps counts from step 0: raise it, or choose an earlier --checkpoint."
        )


def _read_past(config: Config, request: Request) -> _Past:
    begun, planner, settings = checkpoints.peek(request.out), config.planner, config.settings
    for key, value in _flat(config).items():
        if holds_secret(key, value) and not begun:
            raise UserError(
                f"{key} holds a password, key or token, and a run keeps its settings in every "
                "checkpoint. Have your class read it from an environment variable instead."
            )
    branch = find_branch(request, begun, config.task)
    if earlier := begun or branch.parent:
        settings = with_earlier_rules(config, earlier.definition)
    init = Init(
        request.init, request.partial_init, config.overridden, bool(branch.lineage), request.train
    )
    settings, start = planner.find_start(settings, init, earlier)
    if request.test:
        is_own = begins_with(rb'\{\n "step": ')
        Outputs().check_in_run(request.out / TEST_SCORES, "a test's scores", is_own)
        planner.check_export(settings, start, request.out)
    steps = planned_steps(branch.parent_run or request.out)
    return _Past(begun, branch, start, None if settings is config.settings else settings, steps)


def _fetch_pretrained(config: Config, cluster: Cluster) -> dict[str, Any]:
    first, *others = on_each_node(cluster, lambda: config.planner.fetch_pretrained(config.settings))
    for key in (key for own in others for key in first if own[key] != first[key]):
        raise UserError(f"The nodes have different weights as {key}. Give all of them one folder.")
    return first


def _compared(
    config: Config, request: Request, past: _Past, given: dict[str, Any]
) -> dict[str, Any]:
    """Refuses what a resume or a branch may not change, and adds the lineage to `given`."""
    defaults, lineage = config.planner.defaults(config.settings), past.branch.lineage
    if past.branch.parent:
        changed = changes(past.branch.parent.definition, given, defaults)
        changed.pop(LINEAGE, None)
        for key, (before, now) in changed.items():
            if key.startswith(config.planner.fixed_in_branch):
                raise UserError(
                    f"A branch cannot change {key}, which is {json.dumps(before)} in "
                    f"{lineage[-1]['run']} and {json.dumps(now)} now. Give that run's "
                    "config.yaml as the config, or start from its weights alone with --init."
                )
        lineage = [*lineage[:-1], lineage[-1] | {"changed": list(changed)}]
    definition = given | ({LINEAGE: lineage} if lineage else {})
    if past.begun:
        defaults["--valid"] = given.get("--valid")  # a run may gain a validation store
        # A difference may be damage, which only reading the checkpoints whole can tell.
        if changes(past.begun.definition, definition, defaults):
            saved = checkpoints.Checkpoints(request.out).intact_definition()
            refuse_resume(request.out, changes(saved or definition, definition, defaults))
    return definition


def _check_held_out(
    train: Sequence[Store], held_out: Sequence[Store], spared: Store | None
) -> None:
    """Refuses a store that shares audio with a training store, unless it plainly is that store.

    It only warns of the `spared` one.
    """
    for own, other in itertools.product(held_out, train):
        if own.header["digest"] != other.header["digest"] and (pairs := overlap(own, other)):
            ours, theirs = own.recording(pairs[0][0]).id, other.recording(pairs[0][1]).id
            problem = (
                f"{len(pairs):,} of the {len(own):,} recordings of {own.path} are in {other.path} "
                f"too, such as {ours} (there {theirs}), so its scores would flatter the model. "
                "Extract both at once, into a new folder, with --valid-fraction, or add "
                "--allow-overlap."
            )
            if own is not spared:
                raise UserError(problem)
            say(f"Warning: {problem}")


def _flat(config: Config) -> dict[str, Any]:
    return dotted(config.definition())


def _open(path: Path, begun_on: Sequence[Any], cluster: Cluster) -> Store:
    """Opens a store as it was when the run began, if it has been appended to since."""
    known = [store["digest"] for store in begun_on if store]
    digests = [version["digest"] for version in versions(read_header(path))]
    digest = next((one for one in digests if one in known), digests[0])
    if digest != digests[0] and cluster.rank == 0:
        say(
            f"{path} has grown since this run began, and the run carries on with its earlier "
            "contents. To train on all of it, start a new run with --branch."
        )
    return Store(path, digest=digest)


def _identity(store: Store) -> dict[str, Any]:
    """Identifies a store by its content, so that it may move between resumes."""
    groups = list(store.groups.values())
    return {"recordings": len(store), "digest": store.header["digest"], "weights": groups}


def _check_ranks_agree(cluster: Cluster, values: Mapping[str, Any]) -> None:
    first, *others = cluster.allgather(values)
    for rank, own in enumerate(others, 1):
        for key, (theirs, ours) in changes(first, own, {}).items():
            raise UserError(
                f"The ranks differ in {key}: {theirs} on rank 0, {ours} on rank {rank}. Give every "
                "node the same hvdac, config and stores."
            )

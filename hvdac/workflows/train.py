"""Trains a task: joins a config, stores and a cluster into a run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hvdac import __version__
from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.config.loading import Config, ConfigSource, load_config
from hvdac.engine import checkpoints
from hvdac.engine.metrics import gather
from hvdac.engine.run import TEST_SCORES, read_status
from hvdac.engine.services import named_tracker
from hvdac.engine.trackers import Tracker
from hvdac.engine.trainer import Outcome
from hvdac.runs.rates import keeping_cooldown, warn_of_jumps
from hvdac.runs.record import Record
from hvdac.sampling.mix import shuffles_without_table
from hvdac.store.folder import read_header, versions
from hvdac.store.stage import check_quickly
from hvdac.store.store import Store
from hvdac.tasks.context import Context
from hvdac.tasks.hooks import BuiltInTask, FineTunes
from hvdac.torchkit.compute import explaining_out_of_memory
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import write_json
from hvdac.util.settings import dotted
from hvdac.workflows.common import PathLike, workflow
from hvdac.workflows.request import Request, check_batch, check_request, default_settings


def train(
    config: ConfigSource,
    *,
    train: PathLike | Sequence[PathLike],
    out: PathLike,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    init: PathLike | None = None,
    partial_init: bool = False,
    branch: PathLike | None = None,
    checkpoint: str | int = "latest",
    profile: bool = False,
    trackers: Sequence[str | Tracker] = (),
    tracker_audio: bool = False,
    overrides: Sequence[str] = (),
    **settings: Any,
) -> Outcome:
    """Trains in the folder `out`, or resumes the run that is there, as `hvdac train` does.

    Args:
        config: A preset's name, a YAML file, or a mapping with the keys of such a file.
        train: The store to train on, or several.
        out: The run's folder.
        valid: The store on which checkpoints are ranked.
        test: A store on which the best checkpoint is scored when the run finishes.
        init: The weights to fine-tune: anything that `load` takes.
        partial_init: Keeps the config's architecture, and loads only the weights that fit it.
        branch: A run to carry on from, with its optimizers, discriminator and step.
        checkpoint: Which of that run's checkpoints: "latest", "best", a step or a milestone.
        profile: Writes a torch trace of a few steps into `out`.
        trackers: Where metrics go besides TensorBoard: "wandb", "mlflow", or any `Tracker`.
        tracker_audio: Also sends "wandb" the validation clips and transcripts.
        overrides: Settings as "KEY=VALUE", as for --set.
        **settings: Any top-level key of the config, such as `steps=100` or `loss={"stft": 1}`.

    Returns:
        The run's `step`, and whether it is `finished`. After Ctrl-C it has saved, and is not.
    """
    with workflow(horovod=True) as cluster, ExitStack() as stores:
        request = Request.of(train, out, valid, test, init, partial_init, branch, checkpoint)
        if isinstance(settings.get("freeze"), str):
            settings["freeze"] = [settings["freeze"]]
        loaded = load_config(config, overrides, **settings)
        trackers = [trackers] if isinstance(trackers, str) else trackers
        if tracker_audio and "wandb" not in trackers:
            raise UserError("--tracker-audio is for Weights & Biases. Give --tracker wandb too.")
        own = [named_tracker(x, tracker_audio) if isinstance(x, str) else x for x in trackers]
        share = -(-loaded.stream.batch_size // cluster.size)
        with explaining_out_of_memory(min(loaded.compute.micro_batch or share, share)):
            return _run(cluster, loaded, request, profile, own, stores)


def make_context(
    cluster: Cluster, config: Config, train: Sequence[Store], valid: Store | None
) -> Context:
    """Returns what the config's task is built from."""
    check_batch(config, cluster.size)
    return Context(
        cluster=cluster,
        train=train,
        valid=valid,
        batch_size=config.stream.batch_size,
        seed=config.stream.seed,
        compute=config.compute,
    )


def _run(
    cluster: Cluster,
    config: Config,
    request: Request,
    profile: bool,
    trackers: Sequence[Tracker],
    stores: ExitStack,
) -> Outcome:
    config, start, branch = check_request(config, request, cluster, cluster.size)
    begun_on = on_rank_zero(cluster, lambda: _digests_of_run(request.out))
    train = [stores.enter_context(_open(cluster, path, begun_on)) for path in request.train]
    valid, test = (
        stores.enter_context(_open(cluster, path, digests)) if path else None
        for path, digests in ((request.valid, begun_on), (request.test, []))
    )
    # The shuffle is named only where it differs from release 0.1.0's, whose runs do not name it.
    shuffle = {"shuffle": "keyed"} if shuffles_without_table(train) else {}
    definition = dotted(config.definition())
    definition["--train"] = [_identity(one) | shuffle for one in train]
    if start:
        definition |= start.definition
    if valid:  # a run may gain a validation store, but the scores of two cannot be compared
        definition["--valid"] = _identity(valid)
    others = {"--test": test and _identity(test), "hvdac": __version__}
    _check_ranks_agree(cluster, definition | asdict(config.schedule) | others)

    context = make_context(cluster, config, train, valid)
    context = replace(context, first_position=branch.first_position(context.batch_size))
    task = config.task_class(config.settings, context)
    steps, schedule = config.schedule.length(task.steps_per_epoch), config.schedule
    if start:
        task.start_from(start, steps)
        del start  # frees the starting weights
    if isinstance(task, BuiltInTask):
        task.steps = steps
        schedule = keeping_cooldown(schedule, task)
        if cluster.rank == 0 and branch.parent:
            warn_of_jumps(task, branch.parent.step, branch.parent_steps)
        elif cluster.rank == 0:
            status = read_status(request.out)
            warn_of_jumps(task, status["step"], status["steps"])
    definition |= branch.definition(definition, default_settings(config), steps)
    make_trainer = branch.trainer(task, steps, definition, cluster)
    del branch  # frees the parent's checkpoint
    if cluster.rank == 0 and type(task).__str__ is not object.__str__:
        say(str(task))
    if profile and cluster.rank == 0:
        from hvdac.torchkit.profile import Profiled

        task = Profiled(task, request.out / "trace.json")
    trainer = make_trainer(
        task,
        request.out,
        schedule,
        cluster=cluster,
        definition=definition,
        trackers=[Record(config), *trackers],
    )
    del make_trainer
    outcome = trainer.run()
    if profile and cluster.rank == 0:
        task.finish()
    if outcome.finished and test:
        del task, trainer  # frees their device memory
        _test_and_export(config, replace(context, valid=test), request.out)
    return outcome


def _digests_of_run(run: Path) -> list[str]:
    """Returns the digests of the stores that a run has begun on. A new run has none."""
    definition = saved.definition if (saved := checkpoints.peek(run)) else {}
    stores = [*definition.get("--train", []), definition.get("--valid")]
    return [store["digest"] for store in stores if store]


def _open(cluster: Cluster, path: Path, begun_on: Sequence[str]) -> Store:
    """Opens a store as it was when the run began, if it has been appended to since."""
    if not check_quickly(path, cluster.local_rank, cluster.local_size) and cluster.rank == 0:
        say(f"{path} is checked as it is read. `hvdac features verify` checks it whole.")
    digests = [version["digest"] for version in versions(read_header(path))]
    digest = next((one for one in digests if one in begun_on), digests[0])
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
        for key in sorted(first.keys() | own.keys()):
            if own.get(key) != first.get(key):
                raise UserError(
                    f"The ranks differ in {key}: {first.get(key)} on rank 0, {own.get(key)} on "
                    f"rank {rank}. Give every node the same hvdac, config and stores."
                )


def _test_and_export(config: Config, context: Context, run: Path) -> None:
    cluster, saved, state = context.cluster, None, {}
    if cluster.rank == 0:
        folder = checkpoints.Checkpoints(run)
        saved = folder.best() or folder.find("latest")
        state = checkpoints.read(saved.path).state
    task = config.task_class(config.settings, context)
    task.restore(cluster.broadcast(state))
    scores, _ = gather(cluster, task.evaluate())
    if saved:
        write_json(run / TEST_SCORES, {"step": saved.step} | scores)
        say(f"Step {saved.step} on the test store: {task.score} {scores[task.score]:.4f}.")
        if isinstance(task, FineTunes):
            task.export(saved.path, run)

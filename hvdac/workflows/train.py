"""Wires a config, stores and a cluster into a run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hvdac import __version__
from hvdac.cluster.protocol import Cluster
from hvdac.config.loading import Config
from hvdac.data.stage import check_quickly
from hvdac.data.store import Store
from hvdac.engine import checkpoints
from hvdac.engine.metrics import gather
from hvdac.engine.trainer import Trainer
from hvdac.tasks.context import Context
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import write_json

if TYPE_CHECKING:
    from hvdac.tasks.codec.config import Origin
    from hvdac.tasks.codec.weights.sources import Weights


class Paths(NamedTuple):
    train: Sequence[Path]
    valid: Path | None
    test: Path | None
    out: Path
    init: str | None = None  # a path, or a model's name

    def stores(self) -> list[Path]:
        return [*self.train, *filter(None, (self.valid, self.test))]


def fine_tuning(config: Config, paths: Paths) -> tuple[Config, "Origin | None", "Weights | None"]:
    """The config with the architecture of --init, and its weights unless the run has begun."""
    if paths.init is None:
        if config.task == "codec" and config.settings.freeze:
            raise UserError("A frozen part would keep its random weights. Give --init too.")
        return config, None, None
    if config.task != "codec":
        raise UserError(f"--init takes a codec, but the task is {config.task}. Leave it out.")
    from hvdac.tasks.codec.origin import find_origin

    settings, origin, weights = find_origin(paths.init, config.settings, paths.out)
    return replace(config, settings=settings), origin, weights


def check_request(config: Config, paths: Paths, ranks: int) -> None:
    """What can be refused before any rank has started."""
    _check_batch(config, ranks)
    if config.schedule.patience and not paths.valid:
        raise UserError("Patience counts validations. Give a store to --valid.")
    for path in paths.stores():
        with Store(path) as store:
            if config.task == "codec":
                config.settings.model.check(store)
            elif config.task == "ctc" and path == paths.test:  # the task checks the others at once
                from hvdac.tasks.ctc.evaluation import check_store
                from hvdac.tasks.ctc.inputs import Features

                with Store(paths.train[0]) as first:
                    check_store(Features.of(first), store)


def run_training(cluster: Cluster, config: Config, paths: Paths, profile: bool) -> bool:
    """Returns whether the run is finished."""
    origin = weights = None
    if cluster.rank == 0:  # the other nodes need not see the weights
        config, origin, weights = fine_tuning(config, paths)
    if origin := cluster.broadcast(origin):
        model = cluster.broadcast(config.settings.model)
        config = replace(config, settings=replace(config.settings, model=model))
    check_request(config, paths, cluster.size)
    train = [_open(cluster, path) for path in paths.train]
    valid, test = (_open(cluster, path) if path else None for path in (paths.valid, paths.test))
    definition = _dotted(config.definition()) | {"--train": [_identity(one) for one in train]}
    if config.task == "codec":
        definition["--init"] = origin and origin.digest
    if valid:  # a run may gain a validation store, but scores of two cannot be compared
        definition["--valid"] = _identity(valid)
    others = {"--test": test and _identity(test), "hvdac": __version__}
    _check_ranks_agree(cluster, definition | asdict(config.schedule) | others)

    context = make_context(cluster, config, train, valid)
    task = config.task_class(config.settings, context, **{"origin": origin} if origin else {})
    if weights:
        task.start_from(weights.generator, weights.critics)
        del weights
    length = config.schedule.length(task.steps_per_epoch)
    if origin and cluster.rank == 0 and length <= task.learns_from:
        say(
            f"Warning: the run ends within the {task.learns_from:,} steps in which the "
            "discriminator learns alone, so the codec will not change. Train for longer, or lower "
            "phases.discriminator."
        )
    if cluster.rank == 0 and type(task).__str__ is not object.__str__:
        say(str(task))
    if profile and cluster.rank == 0:
        from hvdac.torchkit.profile import Profiled

        task = Profiled(task, paths.out / "trace.json")
    trainer = Trainer(task, paths.out, config.schedule, cluster=cluster, definition=definition)
    finished = trainer.run().finished
    if profile and cluster.rank == 0:
        task.finish()
    if finished and test:
        del task, trainer  # frees their device memory
        _test_and_export(config, replace(context, valid=test), paths.out)
    return finished


def make_context(
    cluster: Cluster, config: Config, train: Sequence[Store], valid: Store | None
) -> Context:
    _check_batch(config, cluster.size)
    size, seed = config.stream.batch_size, config.stream.seed
    return Context(
        cluster=cluster,
        train=train,
        valid=valid,
        batch_size=size,
        seed=seed,
        compute=config.compute,
    )


def _check_batch(config: Config, ranks: int) -> None:
    if (size := config.stream.batch_size) < ranks:
        raise UserError(
            f"The batch of {size} is the whole job's, and leaves some of the {ranks} ranks no "
            f"example. Start {size} ranks or fewer, or raise --batch-size."
        )


def _open(cluster: Cluster, path: Path) -> Store:
    store = Store(path)
    if not check_quickly(path, cluster.local_rank, cluster.local_size) and cluster.rank == 0:
        say(f"{path} is checked as it is read. `hvdac features verify` checks it whole.")
    return store


def _identity(store: Store) -> dict[str, Any]:
    """By content, so that a store may move."""
    groups = list(store.groups.values())
    return {"recordings": len(store), "digest": store.header["digest"], "weights": groups}


def _dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Sections' keys side by side, so that a difference is shown alone."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and value
        flat |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return flat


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
        write_json(run / "test.json", {"step": saved.step} | scores)
        say(f"Step {saved.step} on the test store: {task.score} {scores[task.score]:.4f}.")
        if config.task == "codec":
            from hvdac.tasks.codec.weights.export import export_dac
            from hvdac.tasks.codec.weights.sources import load

            export_dac(load(saved.path), run / "weights.pth")
            say(f"Exported it to {run / 'weights.pth'}.")

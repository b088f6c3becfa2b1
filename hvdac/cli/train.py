"""hvdac train, and the commands that take the same config."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hvdac.cli.options import COUNT, PATH, Duration, as_json
from hvdac.cluster.launcher import joined
from hvdac.util.errors import INTERRUPTED

if TYPE_CHECKING:
    from hvdac.config.loading import Config


def _config_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.option("--batch-size", type=COUNT, help="Examples in an update, over all ranks."),
        click.option("--micro-batch", type=COUNT, help="Examples that a rank holds at once."),
        click.option("--precision", type=click.Choice(["auto", "fp32", "bf16"])),
        click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Any setting."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def load(name: str, sets: tuple[str, ...], **flags: Any) -> "Config":
    from hvdac.config.loading import load_config
    from hvdac.util.settings import override

    given = {key: value for key, value in flags.items() if value not in (None, ())}
    return load_config(name, *map(override, sets), given)


@click.command()
@click.argument("name", metavar="CONFIG")
@click.option("--train", "stores", multiple=True, required=True, type=PATH, help="One or more.")
@click.option("--valid", type=PATH, help="The store that ranks checkpoints.")
@click.option("--test", type=PATH, help="At the end, score the best checkpoint here and export it.")
@click.option("--out", required=True, type=PATH, help="The run's folder.")
@click.option(
    "--init",
    metavar="WEIGHTS",
    help="Fine-tune: a run, a `dac` file, a transformers folder or hub name, or a released "
    "model, such as dac-44khz.",
)
@click.option(
    "--freeze",
    type=click.Choice(["encoder", "quantizer", "decoder"]),
    multiple=True,
    help="A part of the codec to leave as it is. Repeatable.",
)
@click.option("--steps", type=COUNT, help="Updates in the whole run.")
@click.option("--epochs", type=COUNT, help="Instead: passes' worth of the training audio.")
@click.option("--log-every", type=COUNT, help="In steps.")
@click.option("--valid-every", type=COUNT, help="In steps.")
@click.option("--save-every", type=COUNT, help="In steps, besides every 10 minutes.")
@click.option("--patience", type=COUNT, help="Finish after this many validations with no best.")
@click.option("--max-time", type=Duration(), help="Save and stop after this long, as in 12h.")
@click.option("--profile", is_flag=True, help="Write a torch trace of a few steps to OUT.")
@_config_options
def train(
    name: str,
    stores: tuple[Path, ...],
    valid: Path | None,
    test: Path | None,
    out: Path,
    init: str | None,
    profile: bool,
    **settings: Any,
) -> int:
    """Train CONFIG, a preset or a YAML file; alone, or under horovodrun or mpirun.

    The presets are dac-44khz, dac-44khz-16kbps, dac-24khz, dac-16khz, tiny and ctc. The same
    command resumes the run. Exits with 0 when the run is finished, 75 when it was stopped and
    saved, 2 on a mistake, and 1 on a crash.
    """
    if settings["steps"] and settings["epochs"]:
        raise click.UsageError("Give either --steps or --epochs.")
    with joined() as cluster:
        from hvdac.workflows.train import Paths, run_training

        paths = Paths(stores, valid, test, out, init)
        finished = run_training(cluster, load(name, **settings), paths, profile)
    # mpirun kills the others as soon as one rank fails, so only rank 0 gives the status.
    return 0 if finished or cluster.rank else INTERRUPTED


@click.command()
@click.argument("name", metavar="CONFIG")
@_config_options
def config(name: str, **settings: Any) -> None:
    """Print every setting of CONFIG, as a YAML file that `train` takes."""
    from hvdac.util.settings import to_yaml

    click.echo(to_yaml(load(name, **settings).values()), nl=False)


@click.command()
@click.argument("name", metavar="[CONFIG]", default="dac-44khz")
@click.option("--train", "store", type=PATH, help="A store to draw from.  [default: noise]")
@click.option("--steps", "timed", type=COUNT, default=4, show_default=True, help="Timed steps.")
@click.option(
    "--baseline",
    "baselines",
    type=click.Choice(["stock", "autocast", "compile", "none"]),
    multiple=True,
    default=["stock"],
    show_default=True,
    help="The stock classes in fp32, under bf16 autocast, or under torch.compile. Repeatable.",
)
@_config_options
@as_json
def benchmark(
    name: str,
    store: Path | None,
    timed: int,
    baselines: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Time hvdac's step beside the stock classes', alone or under a launcher.

    The batch is 4 for each rank, unless --batch-size is given.
    """
    with joined() as cluster:
        from hvdac.workflows.benchmark import compare, describe

        loaded = load(name, (f"batch_size={4 * cluster.size}", *settings.pop("sets")), **settings)
        figures = compare(cluster, loaded, store, timed, [b for b in baselines if b != "none"])
        if cluster.rank == 0:
            click.echo(json.dumps(figures) if as_json else describe(figures))

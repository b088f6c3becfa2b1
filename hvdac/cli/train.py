"""`hvdac train`, and the commands that take the same config."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import COUNT, PATH, Duration, as_json, checkpoint
from hvdac.cluster.launcher import joined
from hvdac.formats.table import CHOICES
from hvdac.util.console import table
from hvdac.util.errors import INTERRUPTED


def _config_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.option("--batch-size", type=COUNT, help="Examples in one update, over all ranks."),
        click.option(
            "--micro-batch",
            type=COUNT,
            help="The most examples that a rank holds at once. Gradients are accumulated.",
        ),
        click.option(
            "--precision",
            type=click.Choice(["auto", "fp32", "bf16"]),
            help="The default, auto, is bf16 if every rank has it in hardware.",
        ),
        click.option(
            "--set",
            "overrides",
            multiple=True,
            metavar="KEY=VALUE",
            help="Change any setting, as in optimizer.learning_rate=3e-4. May be repeated.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user gave, so that the others leave the config alone."""
    return {key: value for key, value in flags.items() if value not in (None, ())}


@click.command()
@click.argument("config")
@click.option(
    "--train", multiple=True, required=True, type=PATH, help="A store to train on. May be repeated."
)
@click.option("--valid", type=PATH, help="The store on which checkpoints are ranked.")
@click.option(
    "--test",
    type=PATH,
    help="At the end, validate the best checkpoint on this store. A DAC is also exported.",
)
@click.option(
    "--allow-overlap",
    is_flag=True,
    help="Accept a --valid or --test store that has some of the training audio.",
)
@click.option("--out", required=True, type=PATH, help="The run's folder.")
@click.option(
    "--init",
    metavar="WEIGHTS",
    help=f"Fine-tune these weights. {CHOICES}",
)
@click.option(
    "--partial-init",
    is_flag=True,
    help="Keep the config's architecture, and load only the weights of --init that fit it.",
)
@click.option(
    "--branch",
    type=PATH,
    metavar="RUN",
    help="Start from this run's checkpoint, with its optimizers, discriminator and step. The rate, "
    "schedule, losses, batch and stores may differ from that run's.",
)
@checkpoint
@click.option(
    "--freeze",
    metavar="PART",
    multiple=True,
    help="Do not train this submodule of the codec, such as encoder, quantizer or decoder. May be "
    "repeated.",
)
@click.option("--steps", type=COUNT, help="The run's length, in updates.")
@click.option("--epochs", type=COUNT, help="The run's length, in passes over the training audio.")
@click.option("--log-every", type=COUNT, help="Steps between log lines.")
@click.option("--valid-every", type=COUNT, help="Steps between validations.")
@click.option("--save-every", type=COUNT, help="Steps between checkpoints, besides the timed ones.")
@click.option(
    "--patience", type=COUNT, help="Stop early after so many validations with no new best."
)
@click.option("--max-time", type=Duration(), help="Save and stop after this long, as in 12h.")
@click.option("--profile", is_flag=True, help="Write a torch trace of a few steps into the run.")
@click.option(
    "--tracker",
    "trackers",
    type=click.Choice(["wandb", "mlflow"]),
    multiple=True,
    help="Also send the metrics to Weights & Biases or to MLflow. May be repeated.",
)
@click.option(
    "--tracker-audio",
    is_flag=True,
    help="Also send Weights & Biases the validation clips, originals included, and transcripts.",
)
@_config_options
def train(config: str, **flags: Any) -> int:
    """Train CONFIG, which is a preset or a YAML file.

    Among the presets are dac-44khz, dac-24khz, dac-16khz, snac-24khz, oobleck-44khz and ctc, and
    for a CPU tiny-fast and tiny-spectral. The command is the same alone and under horovodrun or
    mpirun, and running it again resumes the run. It exits with 0 when the run is finished, 75 when
    it was stopped and saved, 2 on a mistake, and 1 on a crash.
    """
    with joined() as cluster:
        from hvdac.workflows.train import train as run_training

        outcome = run_training(config, **given(flags))
    # mpirun kills the others as soon as one rank fails, so only rank 0 gives the status.
    return 0 if outcome.finished or cluster.rank > 0 else INTERRUPTED


@click.command()
@click.argument("name", metavar="CONFIG")
@_config_options
def config(name: str, overrides: tuple[str, ...], **flags: Any) -> None:
    """Print every setting of CONFIG, as a YAML file that `train` takes."""
    from hvdac.config.loading import load_config
    from hvdac.util.settings import to_yaml

    click.echo(to_yaml(load_config(name, overrides, **given(flags)).values()), nl=False)


@click.command()
@click.argument("name", metavar="[CONFIG]", default="dac-44khz")
@click.option("--train", "store", type=PATH, help="A store to draw batches from.  [default: noise]")
@click.option("--init", metavar="MODEL", help="The codec whose decoder the config tunes.")
@click.option("--steps", type=COUNT, default=4, show_default=True, help="The steps to time.")
@click.option(
    "--baseline",
    "baselines",
    type=click.Choice(["stock", "autocast", "compile", "none"]),
    multiple=True,
    default=["stock"],
    show_default=True,
    help="The owner's own classes in fp32, under bf16 autocast, or under torch.compile. May be "
    "repeated.",
)
@click.option(
    "--count",
    is_flag=True,
    help="Count the launches, bytes and FLOP of one GPU's step instead. This needs no GPU.",
)
@_config_options
@as_json
def benchmark(
    name: str,
    store: Path | None,
    init: str | None,
    steps: int,
    baselines: tuple[str, ...],
    count: bool,
    as_json: bool,
    overrides: tuple[str, ...],
    **flags: Any,
) -> None:
    """Time hvdac's training step beside that of the codec's own package, such as `dac` or `snac`.

    It runs alone or under a launcher. Unless --batch-size is given, each rank gets 9 examples on a
    GPU, as in the paper on 8 GPUs, and 4 on a CPU.
    """
    kinds = [kind for kind in baselines if kind != "none"]
    if count:
        from hvdac.workflows.benchmarking.count import count as count_work

        figures = count_work(name, overrides, given(flags), store, init, with_stock=bool(kinds))
        click.echo(json.dumps(figures) if as_json else _describe_counts(figures))
        return
    with joined() as cluster:
        from hvdac.workflows.benchmarking.timing import benchmark as run_benchmark

        figures = run_benchmark(name, overrides, given(flags), store, init, steps, kinds)
        if cluster.rank == 0:
            click.echo(json.dumps(figures) if as_json else _describe_timing(figures))


def _describe_counts(figures: dict[str, Any]) -> str:
    rows = [["step", "launches", "host dispatches", "GB moved", "TFLOP"]]
    for name, step in figures["steps"].items():
        precision = "fp32" if name == "stock" else figures["precision"]
        counts = f"{step['launches']:,}", f"{step['host_dispatches']:,}"
        sizes = f"{step['bytes'] / 1e9:.1f}", f"{step['flop'] / 1e12:.2f}"
        rows.append([f"{name} ({precision})", *counts, *sizes])
    title = f"One GPU's step with {figures['batch_size']} examples, counted on the meta device:"
    return f"{title}\n{table(rows)}"


def _describe_timing(figures: dict[str, Any]) -> str:
    ours = figures["hvdac"]
    rows = [["", "s/step", "peak GiB", "hvdac's speed", "hvdac's memory"]]
    rows.append(
        [f"hvdac {ours['precision']}", f"{ours['step_seconds']:.3f}", f"{ours['peak_gib']:.2f}"]
    )
    for kind, stock in figures["baselines"].items():
        if not stock["fits"]:
            rows.append([kind, "out of memory"])
            continue
        ratios = f"{stock['speedup']:.2f}x", f"{stock['memory_ratio']:.0%}"
        rows.append([kind, f"{stock['step_seconds']:.3f}", f"{stock['peak_gib']:.2f}", *ratios])
    title = "{device}; batch: {batch_size}; ranks: {ranks}; threads for each rank: {threads}"
    return f"{title.format(**figures)}\n{table(rows)}"

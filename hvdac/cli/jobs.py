"""Commands that start jobs: here, or through Slurm."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from hvdac.cli import train
from hvdac.cli.options import COUNT, Duration
from hvdac.util.console import say

_PASS_ON = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


@click.command(context_settings=_PASS_ON | {"allow_interspersed_args": False})
@click.option("--restarts", type=click.IntRange(0), default=0, help="Times to start again.")
@click.option("--horovodrun", is_flag=True, help="Launch with horovodrun, and not mpirun.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def launch(restarts: int, horovodrun: bool, arguments: tuple[str, ...]) -> int:
    """Run mpirun or horovodrun with the right flags, and stop the job cleanly on a signal.

    ARGUMENTS are the launcher's own, then the command:

    \b
      hvdac launch --restarts 3 -np 16 --hostfile hosts hvdac train ...

    A crash is restarted; a mistake or a requested stop is not.
    """
    from hvdac.cluster.supervisor import Supervisor, launcher_command

    # These two may also come after the launcher's flags, up to the command.
    rest = list(arguments)
    end = next((i for i, word in enumerate(rest) if Path(word).name == "hvdac"), 0)
    for i in reversed(range(end)):
        flag, _, value = rest[i].partition("=")
        if flag == "--horovodrun":
            horovodrun = bool(rest.pop(i))
        elif flag == "--restarts":
            restarts = click.IntRange(0)(value or rest.pop(i + 1)) or 0
            del rest[i]
    return Supervisor(launcher_command(horovodrun, rest)).run(restarts)


@click.command(context_settings=_PASS_ON)
@click.option("--name", "--job-name", help="The job's name.  [default: the run's]")
@click.option("--nodes", type=COUNT, default=1, show_default=True)
@click.option("--gpus", type=click.IntRange(0), default=0, help="A node; one rank each.")
@click.option("--ranks", type=COUNT, help="A node, without GPUs.  [default: 1]")
@click.option("--cpus", type=COUNT, help="A rank.")
@click.option("--memory", "--mem", help="A node, as in 200G.")
@click.option("--time", "seconds", type=Duration(), default="24h", show_default=True)
@click.option("--partition")
@click.option("--account")
@click.option(
    "--lead", type=Duration(), help="Save this long before the time limit.  [default: 5m]"
)
@click.option("--retries", type=click.IntRange(0), default=3, show_default=True, help="Of crashes.")
@click.option("--stage", metavar="FOLDER", help="Copy the stores to this node-local folder first.")
@click.option("--dry-run", is_flag=True, help="Print the script, and submit nothing.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def submit(arguments: tuple[str, ...], stage: str | None, dry_run: bool, **resources: Any) -> None:
    """Submit a run to Slurm. ARGUMENTS are those of `hvdac train`.

    The job saves before its time limit, and requeues itself until the run is finished.
    """
    from hvdac.cluster import slurm
    from hvdac.data.store import read_header
    from hvdac.util.files import fingerprint
    from hvdac.workflows.train import Paths, check_request, fine_tuning

    words = list(arguments[arguments[0] == "train" :])
    with train.train.make_context("hvdac train", list(words)) as parsed:
        given = dict(parsed.params)
    paths = Paths(*(given.pop(key) for key in ("stores", "valid", "test", "out", "init")))
    run = Path(os.path.abspath(paths.out))
    job = slurm.Job(resources.pop("name") or run.name, **resources)
    del given["profile"]
    # A mistake shows now, and not after a day in the queue.
    config, *_ = fine_tuning(train.load(**given), paths)
    check_request(config, paths, job.nodes * (job.gpus or job.ranks or 1))
    # Copies are named by content, so that jobs share one and never meet a stale one.
    copies = {
        str(store): f"{stage}/hvdac-{fingerprint(read_header(store))[:16]}"
        for store in paths.stores()
        if stage
    }
    hvdac = [sys.executable, "-m", "hvdac"]
    script = slurm.script(job, run, hvdac, _with_copies(words, copies), copies)
    if dry_run:
        click.echo(script, nl=False)
    else:
        say(f"Submitted job {slurm.submit(script, run)}. See `hvdac status` and `hvdac logs`.")


def _with_copies(words: list[str], copies: dict[str, str]) -> list[str]:
    """The arguments, with each store's path replaced by its copy's."""
    flags, result = ("--train", "--valid", "--test"), []
    for before, word in zip(["", *words], words, strict=False):
        flag, _, value = word.partition("=")
        if before in flags:
            word = copies.get(str(Path(word)), word)
        elif flag in flags and value:
            word = f"{flag}={copies.get(str(Path(value)), value)}"
        result.append(word)
    return result

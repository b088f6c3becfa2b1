"""The commands that start jobs, directly or through Slurm."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hvdac.cli import train
from hvdac.cli.options import COUNT, Duration
from hvdac.util.console import say

_PASS_ON = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
# Those of sbatch's options that take no value, or take one only after an equals sign.
_SBATCH_FLAGS = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe parsable propagate quiet reboot requeue spread-job test-only use-min-nodes
    verbose wait
""".split()


@click.command(context_settings=_PASS_ON | {"allow_interspersed_args": False})
@click.option(
    "--restarts", type=click.IntRange(0), default=0, help="How often to restart a crashed job."
)
@click.option("--horovodrun", is_flag=True, help="Launch with horovodrun instead of mpirun.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def launch(restarts: int, horovodrun: bool, arguments: tuple[str, ...]) -> int:
    """Run mpirun or horovodrun with the right flags, and stop the job cleanly on a signal.

    ARGUMENTS are the launcher's own, then the command:

    \b
      hvdac launch --restarts 3 -np 16 --hostfile hosts hvdac train ...

    A crash is restarted; a mistake or a requested stop is not.
    """
    from hvdac.cluster.supervisor import Supervisor, launcher_command

    # This command's two options may also stand among the launcher's, before the command.
    rest = list(arguments)
    end = next((i for i, word in enumerate(rest) if Path(word).name == "hvdac"), 0)
    for i in reversed(range(end)):
        flag, _, value = rest[i].partition("=")
        if flag == "--horovodrun":
            horovodrun = True
            del rest[i]
        elif flag == "--restarts":
            restarts = click.IntRange(0)(value or rest.pop(i + 1)) or 0
            del rest[i]
    return Supervisor(launcher_command(horovodrun, rest)).run(restarts)


@click.command(context_settings=_PASS_ON)
@click.option("--name", "--job-name", help="The job's name.  [default: the run's]")
@click.option("--nodes", type=COUNT, default=1, show_default=True, help="The number of nodes.")
@click.option(
    "--gpus", type=click.IntRange(0), default=0, help="GPUs on each node. Each gets a rank."
)
@click.option(
    "--ranks", type=COUNT, help="Ranks on each node, in a job with no GPUs.  [default: 1]"
)
@click.option("--cpus", type=COUNT, help="CPU cores for each rank.  [default: 4 with --gpus]")
@click.option(
    "--memory", "--mem", help="Memory on each node, as in 200G.  [default: 16G for each GPU]"
)
@click.option("--time", "seconds", type=Duration(), help="The time limit.  [default: 24h]")
@click.option("--partition", help="The Slurm partition to run in.")
@click.option("--account", help="The Slurm account to charge.")
@click.option(
    "--lead", type=Duration(), help="Save this long before the time limit.  [default: 5m]"
)
@click.option(
    "--retries",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="How often in a row to requeue a job that has saved nothing new.",
)
@click.option(
    "--stage", metavar="FOLDER", help="First copy the stores to this folder on each node."
)
@click.option(
    "--launcher",
    type=click.Choice(["mpirun", "srun"]),
    help="What starts the ranks.  [default: mpirun, where there is one]",
)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def submit(arguments: tuple[str, ...], stage: str | None, dry_run: bool, **resources: Any) -> None:
    """Submit a run to Slurm. ARGUMENTS are those of `hvdac train`.

    Any other long option, such as --qos or --constraint, is passed on to sbatch. The job saves
    before its time limit, and requeues itself until the run is finished.
    """
    from hvdac.cluster import slurm
    from hvdac.config.loading import load_config
    from hvdac.engine.services import named_tracker
    from hvdac.runs.request import Request
    from hvdac.workflows.submit import job_script

    if arguments[0] == "train":
        arguments = arguments[1:]
    for_train, for_sbatch = _separated(arguments)
    with train.train.make_context("hvdac train", list(for_train)) as parsed:
        flags = dict(parsed.params)
    request = Request(*(flags.pop(name) for name in Request._fields))
    del flags["profile"], flags["tracker_audio"]
    for name in flags.pop("trackers"):
        named_tracker(name)  # which refuses one that is not installed
    config = load_config(flags.pop("config"), flags.pop("overrides"), **train.given(flags))
    run = Path(os.path.abspath(request.out))
    job = slurm.Job(**resources, options=for_sbatch)
    script = job_script(job, config, request, for_train, stage, dry_run)
    if dry_run:
        click.echo(script.text, nl=False)
        if names := sorted(name for name in os.environ if name.startswith("SBATCH_")):
            say(
                f"If you run sbatch yourself, {', '.join(names)} will beat the script's directives."
            )
    else:
        say(f"Submitted job {slurm.submit(script, run)}. See `hvdac status` and `hvdac logs`.")


def _separated(arguments: Sequence[str]) -> tuple[list[str], dict[str, str | None]]:
    """Returns the arguments of `train`, and sbatch's options with their values."""
    options = [one for one in train.train.params if isinstance(one, click.Option)]
    known = {name: option for option in options for name in option.opts}
    for_train: list[str] = []
    for_sbatch: dict[str, str | None] = {}
    words = list(arguments)
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        is_misspelt = flag != "--hint" and difflib.get_close_matches(flag, known, cutoff=0.82)
        if not re.fullmatch(r"--[a-z][a-z-]+", flag) or is_misspelt:
            for_train.append(word)
            if flag in known and not (equals or known[flag].is_flag) and words:
                for_train.append(words.pop(0))
        elif equals or flag[2:] in _SBATCH_FLAGS:
            for_sbatch[flag[2:]] = value if equals else None
        elif words and not words[0].startswith("--"):
            for_sbatch[flag[2:]] = words.pop(0)
        else:
            raise click.UsageError(f"No such option: {flag}. If it is sbatch's, give it a value.")
    return for_train, for_sbatch

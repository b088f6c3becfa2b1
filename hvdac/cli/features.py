"""hvdac features: make, inspect, check and copy stores."""

import json
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import COUNT, PATH, as_json
from hvdac.cluster.launcher import joined
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError


@click.group()
def features() -> None:
    """Make, inspect, check and copy feature stores."""


@features.command()
@click.argument("sources", nargs=-1, type=PATH)
@click.option("--out", required=True, type=PATH, help="The store's folder.")
@click.option("--sample-rate", type=int, help="In Hz: the rate of the model to train.")
@click.option("--recipe", type=PATH, help="A YAML file of groups and settings, for SOURCES.")
@click.option("--root", type=PATH, help="Where a recipe's sources are.  [default: beside it]")
@click.option(
    "--channels",
    type=click.Choice(["mix", "split"]),
    help="Average a file's channels, or keep each as a recording.  [default: mix]",
)
@click.option("--mel", type=COUNT, help="Add log-mel frames of this many bands.")
@click.option("--valid-fraction", type=float, help="Put this share of the files in OUT-valid.")
@click.option("--limit", type=COUNT, help="Take only this many recordings, for a trial.")
@click.option("--strict", is_flag=True, help="Fail on a file that would be skipped.")
@click.option("--overwrite", is_flag=True, help="Replace a store of other sources or settings.")
@click.option("--workers", type=COUNT, help="Processes, without mpirun.  [default: cores + 1]")
def extract(sources: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Decode and resample SOURCES into a store.

    Each source is one group: a folder, an audio file, or a manifest (JSON Lines, CSV, TSV, a list
    of paths, or Kaldi's wav.scp). Under mpirun the work spreads over the ranks. If it is killed,
    the same command carries on.
    """
    from hvdac.workflows.extract import extract

    extract(sources, out, **options).close()


@features.command()
@click.argument("store", type=PATH)
@as_json
def info(store: Path, as_json: bool) -> None:
    """Show a store's groups, hours and loudness, and what was skipped."""
    from hvdac.data.store import Store
    from hvdac.data.summary import describe, summarise

    with Store(store) as opened:
        click.echo(json.dumps(summarise(opened)) if as_json else describe(opened))


@features.command()
@click.argument("store", type=PATH)
def verify(store: Path) -> None:
    """Check every file of a store against its checksum."""
    from hvdac.data.store import damaged, file_problem, read_header

    files = read_header(store)["files"]
    problems = []
    with Progress("files", len(files)) as bar:
        for name, expected in files.items():
            problems.append(file_problem(store, name, expected, True))
            bar.update(len(problems))
    if any(problems):
        raise damaged(store, "; ".join(filter(None, problems)))
    say(f"{store} is intact: {len(files)} files checked.")


@features.command()
@click.argument("store", type=PATH)
@click.argument("destination", type=PATH)
def stage(store: Path, destination: Path) -> None:
    """Copy STORE, so that DESTINATION is the same store; under mpirun, once on each node.

    Files that are already there and intact are left alone.
    """
    from hvdac.data.stage import stage as copy
    from hvdac.data.store import read_header

    with joined(horovod=False) as cluster:
        if store.resolve() == destination.resolve():
            raise UserError(f"{destination} is the store itself. Give another folder.")
        if cluster.local_rank == 0:
            total = len(read_header(store)["files"])
            with Progress("files", total) as bar:
                copied = copy(store, destination, bar.update)
            say(f"{destination}: copied {copied} files; {total - copied} were already there.")

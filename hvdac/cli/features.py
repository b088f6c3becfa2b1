"""hvdac features: make, inspect, check and copy stores."""

import json
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import COUNT, PATH, as_json


@click.group()
def features() -> None:
    """Make, inspect, check and copy feature stores."""


def _roles(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict:
    if wrong := [text for text in given if "=" not in text]:
        raise click.BadParameter(f"{wrong[0]!r} is not ROLE=NAME, as in text=caption.")
    return dict(text.split("=", 1) for text in given)


@features.command()
@click.argument("sources", nargs=-1)
@click.option("--out", required=True, type=PATH, help="The store's folder.")
@click.option("--sample-rate", type=int, help="The rate of the model to train, in Hz.")
@click.option("--recipe", type=PATH, help="A YAML file of groups and settings, instead of SOURCES.")
@click.option(
    "--root",
    type=PATH,
    help="The folder that a recipe's sources, or a manifest's paths, are relative to.",
)
@click.option(
    "--channels",
    type=click.Choice(["mix", "split", "keep"]),
    help="Average a file's channels, make a recording of each, or store them together.  "
    "[default: mix]",
)
@click.option("--mel", type=COUNT, help="Also store log-mel frames, with this many bands.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="ROLE=NAME",
    callback=_roles,
    help="Name the column that holds the path, text, start, end or channel.",
)
@click.option(
    "--time-unit",
    type=click.Choice(["seconds", "milliseconds", "samples"]),
    help="The unit of a table's starts and ends.  [default: the one in which they fit the files]",
)
@click.option(
    "--where",
    multiple=True,
    metavar="CONDITION",
    help='Take only the recordings that meet it, as in "duration >= 3 and language = en".',
)
@click.option("--max-hours", type=float, help="Take at most this many hours from each group.")
@click.option("--valid-fraction", type=float, help="Put this share of the recordings in OUT-valid.")
@click.option(
    "--split-by",
    metavar="COLUMN",
    help="Keep each value of this column, or each `recording`, on one side of that split.  "
    "[default: the speaker if that comes near the share, or else the recording]",
)
@click.option("--limit", type=COUNT, help="Take only this many recordings, for a trial.")
@click.option("--strict", is_flag=True, help="Fail where audio or labels would be left out.")
@click.option("--append", is_flag=True, help="Add new files to a finished store.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace a store that is damaged or has other sources or settings. Retry skipped files.",
)
@click.option(
    "--workers", type=COUNT, help="The number of processes, without mpirun.  [default: cores + 1]"
)
def extract(sources: tuple[str, ...], out: Path, **options: Any) -> None:
    """Decode and resample SOURCES into a store.

    Each source becomes one group. It is a folder, an audio file, an archive (tar, zip or Parquet)
    or a manifest, on a disk or at a URL such as s3://bucket/corpus. Under mpirun the work spreads
    over the ranks. If it is killed, the same command carries on.
    """
    from hvdac.workflows.extract import extract

    extract(sources, out, **options).close()


@features.command()
@click.argument("store", type=PATH)
@as_json
def info(store: Path, as_json: bool) -> None:
    """Show a store's groups, hours, loudness and tracks, and what was skipped."""
    from hvdac.store.store import Store
    from hvdac.store.summary import describe, summarise

    with Store(store) as opened:
        click.echo(json.dumps(summarise(opened)) if as_json else describe(opened))


@features.command()
@click.argument("store", type=PATH)
def verify(store: Path) -> None:
    """Check every file of a store and its tracks against its checksum."""
    from hvdac.workflows.stores import verify

    verify(store)


@features.command()
@click.argument("store")
@click.argument("destination")
def stage(store: str, destination: str) -> None:
    """Make DESTINATION a copy of STORE. Either may be a URL, such as s3://bucket/corpus.

    Files that are already there and intact are left alone. Under mpirun, it copies once on each
    node.
    """
    from hvdac.workflows.stores import stage

    stage(store, destination)


@features.command()
@click.argument("store", type=PATH)
@click.option("--out", required=True, type=PATH, help="The new store's folder.")
@click.option(
    "--copies",
    type=click.IntRange(2, 100),
    default=8,
    show_default=True,
    help="The number of speeds, of which one is the original's.",
)
@click.option("--overwrite", is_flag=True, help="Replace a store that was made in another way.")
def perturb(store: Path, out: Path, copies: int, overwrite: bool) -> None:
    """Copy the recordings of STORE, without its tracks, at speeds within 4% of their own.

    Each copy gets other codes, so a small corpus goes further in training from a track.
    """
    from hvdac.workflows.stores import perturb

    perturb(store, out, copies, overwrite)


@features.command()
@click.argument("store", type=PATH)
@click.argument("name")
def remove_track(store: Path, name: str) -> None:
    """Remove the track NAME from STORE."""
    from hvdac.workflows.tracks import remove_track

    remove_track(store, name)

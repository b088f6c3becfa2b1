"""`hvdac evaluate`, and the tables that it prints."""

import json
from typing import Any

import click

from hvdac.cli.options import COUNT, PATH, as_json, model_options, overwrite
from hvdac.cluster.launcher import joined
from hvdac.report import tables
from hvdac.report.costs import cost_rows
from hvdac.scores.table import DEFAULT_RECOGNISER, SCORES
from hvdac.util.console import table

_USUAL = ", ".join(name for name, score in SCORES.items() if score.is_default)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.argument("store", type=PATH)
@click.option(
    "--metric",
    "metrics",
    type=click.Choice(SCORES),
    multiple=True,
    help=f"A score to compute. May be repeated.  [default: {_USUAL}, where they can be computed]",
)
@click.option(
    "--codebooks",
    type=COUNT,
    multiple=True,
    help="A number of codebooks to decode from. May be repeated.  [default: 1, 2, 4, ... and all]",
)
@click.option(
    "--recogniser",
    default=DEFAULT_RECOGNISER,
    show_default=True,
    help="The Whisper or CTC model that listens for wer and cer: a hub name or a folder.",
)
@click.option(
    "--language",
    metavar="CODE",
    help="The language spoken, such as hi.  [default: the store's, or else what Whisper detects]",
)
@click.option(
    "--labels",
    metavar="TRACK",
    help="The store's track of labels for pnmi.  [default: the letters that a CTC model hears]",
)
@click.option(
    "--protocol",
    type=click.Choice(["whole", "paper"]),
    default="whole",
    show_default=True,
    help="Score whole recordings, or as the DAC paper did: 10 s of each, with matched loudness.",
)
@click.option("--limit", type=COUNT, help="Score only so many recordings, evenly spread.")
@click.option("--csv", type=PATH, help="Write each recording's scores to this file.")
@click.option("--plot", type=PATH, help="Plot the scores against the bitrate, as PNG, SVG or PDF.")
@click.option("--save", is_flag=True, help="Keep the result in each run's folder, for its report.")
@overwrite
@model_options
@as_json
def evaluate(models: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Score each MODEL on the recordings of STORE.

    A MODEL is a run or anything else that `train --init` takes, a codec of transformers such as
    kyutai/mimi, opus:KBPS, or decoded:FOLDER for the files that another system has made. A run of
    the `ctc` task gets its error rates. Under a launcher, the recordings are spread over the ranks.
    """
    with joined(horovod=False) as cluster:
        from hvdac.workflows.evaluate import evaluate as score

        result = score(list(models) if len(models) > 1 else models[0], **arguments)
        if cluster.rank == 0:
            click.echo(json.dumps(result) if as_json else _describe(result, models))


def _describe(result: dict[str, Any], models: tuple[str, ...]) -> str:
    if len(models) == 1:
        if "codebooks" not in result:
            return _describe_recogniser(result)
        result = {"models": {models[0]: result}, "differences": {}}
    scores = tables.score_rows(result, by_group=len(models) == 1)
    found = scores, tables.difference_rows(result), cost_rows(result["models"])
    return "\n\n".join([*(table(rows) for rows in found if rows), "\n".join(tables.notes(result))])


def _describe_recogniser(summary: dict[str, Any]) -> str:
    groups = [*summary["groups"].items()]
    rows = [
        [group, str(one["recordings"]), *(f"{one[name]:.2%}" for name in ("cer", "wer"))]
        for group, one in (groups if len(groups) == 1 else [("all", summary), *groups])
        if one["recordings"]
    ]
    lines = [table([["group", "recordings", "cer", "wer"], *rows])]
    if count := summary["untranscribed"]:
        lines.append(f"Left out, having no transcript: {count}.")
    return "\n".join(lines)

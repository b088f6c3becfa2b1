"""`hvdac evaluate`, and the tables that it prints."""

import json
from typing import Any

import click

from hvdac.cli.options import COUNT, PATH, as_json, checkpoint, device, trust
from hvdac.cluster.launcher import joined
from hvdac.util.console import table

_SCORES = "mel_distance", "stft_distance", "si_sdr", "stoi", "pesq", "visqol"


@click.command()
@click.argument("model")
@click.argument("store", type=PATH)
@click.option(
    "--metric",
    "metrics",
    type=click.Choice(_SCORES),
    multiple=True,
    help="A score to compute. May be repeated.  [default: all that are installed]",
)
@click.option(
    "--codebooks",
    type=COUNT,
    multiple=True,
    help="A number of codebooks to decode from. May be repeated.  [default: 1, 2, 4, ... and all]",
)
@click.option("--limit", type=COUNT, help="Score only so many recordings, evenly spread.")
@click.option("--csv", type=PATH, help="Write each recording's scores to this file.")
@checkpoint
@device
@trust
@as_json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Score MODEL on the recordings of STORE.

    MODEL is a run, or anything else that `train --init` takes. A run of the `ctc` task gets its
    error rates. Under horovodrun or mpirun, the recordings are spread over the ranks.
    """
    with joined(horovod=False) as cluster:
        from hvdac.workflows.evaluate import evaluate as score

        summary = score(**arguments)
        describe = _describe_codec if "codebooks" in summary else _describe_recogniser
        if cluster.rank == 0:
            click.echo(json.dumps(summary) if as_json else describe(summary))


def _by_group(summary: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    groups = list(summary["groups"].items())
    return [("all", summary), *groups] if len(groups) != 1 else groups


def _describe_codec(summary: dict[str, Any]) -> str:
    names = list(summary["unscored"])
    rows = [
        [
            *(group, kept, f"{one['bitrate'] / 1000:.2f}", str(one["recordings"])),
            *("-" if one[name] is None else f"{one[name]:.3f}" for name in names),
            f"{one['bitrate_efficiency']:.1%}",
        ]
        for kept, scores in summary["codebooks"].items()
        for group, one in _by_group(scores)
    ]
    lines = [table([["group", "codebooks", "kbit/s", "recordings", *names, "efficiency"], *rows])]
    if missed := [f"{name} {count}" for name, count in summary["unscored"].items() if count]:
        lines.append(f"Too short or silent to score, and not in the means: {', '.join(missed)}.")
    return "\n".join(lines)


def _describe_recogniser(summary: dict[str, Any]) -> str:
    rows = [
        [group, str(one["recordings"]), *(f"{one[name]:.2%}" for name in ("cer", "wer"))]
        for group, one in _by_group(summary)
        if one["recordings"]
    ]
    lines = [table([["group", "recordings", "cer", "wer"], *rows])]
    if count := summary["untranscribed"]:
        lines.append(f"Left out, having no transcript: {count}.")
    return "\n".join(lines)

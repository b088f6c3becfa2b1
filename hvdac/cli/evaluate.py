"""hvdac evaluate: scores a codec or a recogniser on a store."""

import csv
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hvdac.cli.options import COUNT, PATH, Device, as_json, checkpoint, device
from hvdac.cluster.launcher import joined
from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.util.console import say, table
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, writing

if TYPE_CHECKING:
    from hvdac.data.store import Store
    from hvdac.tasks.codec.weights.sources import Weights

_SCORES = "mel_distance", "stft_distance", "si_sdr", "stoi", "pesq", "visqol"
Result = tuple[dict[str, Any], list[dict[str, Any]]]  # the summary, and rows for the CSV file


@click.command()
@click.argument("model")
@click.argument("store", type=PATH)
@click.option(
    "--metric",
    "metrics",
    type=click.Choice(_SCORES),
    multiple=True,
    help="Repeatable.  [default: all that are installed]",
)
@click.option(
    "--codebooks", type=COUNT, multiple=True, help="Repeatable.  [default: 1, 2, 4, ... and all]"
)
@click.option("--limit", type=COUNT, help="Score this many recordings, evenly spread.")
@click.option("--csv", "sheet", type=PATH, help="Write each recording's scores to this file.")
@checkpoint
@device
@as_json
def evaluate(
    model: str,
    store: Path,
    metrics: tuple[str, ...],
    codebooks: tuple[int, ...],
    limit: int | None,
    sheet: Path | None,
    checkpoint: str,
    device: Device,
    as_json: bool,
) -> None:
    """Score MODEL on STORE's recordings; alone, or under horovodrun or mpirun.

    MODEL is a run, or anything else that --init takes. A `ctc` run gets its error rates.
    """
    with joined(horovod=False) as cluster:
        from hvdac.data.store import Store
        from hvdac.tasks.codec.weights.sources import Weights

        opened = Store(store)
        count = min(limit or len(opened), len(opened))
        recordings = [i * len(opened) // count for i in range(count)]
        if sheet and cluster.rank == 0:
            _check_writable(sheet)
        loaded = on_rank_zero(cluster, lambda: _load(model, checkpoint))
        if isinstance(loaded, Weights):
            choices = metrics, codebooks, device
            summary, rows = _score_codec(cluster, loaded, opened, recordings, *choices)
            text = _describe_codec(summary)
        elif metrics or codebooks:
            raise UserError(f"{model} is a recogniser. Leave --metric and --codebooks out.")
        else:
            summary, rows = _score_recogniser(cluster, loaded, opened, recordings, device)
            text = _describe_recogniser(summary)
        if cluster.rank == 0:
            click.echo(json.dumps(summary) if as_json else text)
            if sheet:
                _write_csv(sheet, rows)


def _load(model: str, checkpoint: str) -> Any:
    """A recogniser, or a codec's `Weights`."""
    from hvdac.engine import checkpoints

    path = Path(model)
    if (found := checkpoints.peek(path)) and found.definition.get("task") == "ctc":
        from hvdac.tasks.ctc.evaluation import from_checkpoint

        saved = checkpoints.read(path := checkpoints.choose(path, checkpoint))
        say(f"Using step {saved.step:,} of {model}.")
        return from_checkpoint(saved.state, path)
    from hvdac.tasks.codec.weights.sources import load

    return load(model, checkpoint)._replace(critics=None)


def _score_codec(
    cluster: Cluster,
    weights: "Weights",
    store: "Store",
    recordings: Sequence[int],
    metrics: Sequence[str],
    codebooks: Sequence[int],
    device: Device,
) -> Result:
    from hvdac.tasks.codec.evaluation import evaluate_codec
    from hvdac.tasks.codec.generator import doublings
    from hvdac.tasks.codec.inference import ready
    from hvdac.tasks.codec.scores import choose_scores

    weights.model.check(store)
    if max(codebooks, default=0) > (most := weights.model.n_codebooks):
        raise UserError(f"The model has {most} codebooks. Give --codebooks {most} or fewer.")
    names, notice = on_rank_zero(cluster, lambda: choose_scores(metrics))
    if notice and cluster.rank == 0:
        say(notice)
    codec, kept = ready(weights, cluster, device), sorted(set(codebooks)) or doublings(most)
    summary, rows = evaluate_codec(codec, store, recordings, names, kept, cluster)
    return summary | {"model": weights.digest(), "step": weights.step}, rows


def _score_recogniser(
    cluster: Cluster, model: Any, store: "Store", recordings: Sequence[int], device: Device
) -> Result:
    from hvdac.tasks.context import Compute
    from hvdac.tasks.ctc.evaluation import evaluate_recogniser
    from hvdac.torchkit.device import choose_device

    model.to(choose_device(cluster, Compute(device=device), tuned=False))
    return evaluate_recogniser(model, store, recordings, cluster)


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


def _check_writable(path: Path) -> None:
    """Now, and not after hours of scoring."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --csv a file's name.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value  # or a spreadsheet would run it

    with atomic(path) as aside, aside.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [*map(list, rows[:1]), *(map(as_text, r.values()) for r in rows)]
        )
    say(f"Wrote {path}.")

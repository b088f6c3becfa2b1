"""Scores a codec or a speech recogniser on a store."""

import csv as csv_format
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.data.store import Store
from hvdac.engine import checkpoints
from hvdac.scores.signals import choose_scores
from hvdac.tasks.codec.config import check_store
from hvdac.tasks.codec.evaluation import evaluate_codec
from hvdac.tasks.codec.inference import check_codebooks, usual_codebooks
from hvdac.tasks.ctc.evaluation import evaluate_recogniser, from_checkpoint, is_recogniser
from hvdac.tasks.ctc.model import Recogniser
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, writing
from hvdac.workflows.common import Device, PathLike, model_name, workflow
from hvdac.workflows.load import on_device, rank_device, share_weights


def evaluate(
    model: PathLike,
    store: PathLike,
    *,
    checkpoint: str | int = "latest",
    metrics: Sequence[str] = (),
    codebooks: Sequence[int] = (),
    limit: int | None = None,
    csv: PathLike | None = None,
    device: Device = "auto",
    trust: PathLike | None = None,
) -> dict[str, Any]:
    """Scores a model on a store's recordings, and returns what `hvdac evaluate --json` prints.

    Under a launcher the recordings are spread over the ranks, and every rank gets the result.

    Args:
        model: A codec, or a run of the `ctc` task. It, `checkpoint` and `trust` are as for `load`.
        store: The recordings to score.
        metrics: The scores to compute. By default, all that are installed.
        codebooks: The numbers of codebooks to decode from. By default 1, 2, 4, ... and all.
        limit: Scores only so many recordings, evenly spread over the store.
        csv: A file to which each recording's scores are written.
        device: "cpu", "cuda", or "auto" for one GPU for each rank if there are GPUs.
    """
    metrics = [metrics] if isinstance(metrics, str) else metrics
    codebooks = [codebooks] if isinstance(codebooks, int) else codebooks
    with workflow() as cluster, Store(store) as opened:
        if limit is not None and limit < 1:
            raise UserError(f"The limit is {limit}. Give at least 1 recording, or no limit.")
        count = min(limit or len(opened), len(opened))
        recordings = [i * len(opened) // count for i in range(count)]
        if csv and cluster.rank == 0:
            _check_writable(Path(csv))

        if recogniser := _find_recogniser(cluster, Path(model_name(model)), str(checkpoint)):
            if metrics or codebooks:
                raise UserError(f"{model} is a recogniser. Leave --metric and --codebooks out.")
            recogniser.to(rank_device(cluster, device))
            summary, rows = evaluate_recogniser(recogniser, opened, recordings, cluster)
        else:
            names, notice = on_rank_zero(cluster, lambda: choose_scores(metrics))
            weights = share_weights(cluster, model, checkpoint, trust)
            check_store(opened, weights.model["sample_rate"])
            codec = on_device(weights, cluster, device)
            kept = sorted(set(codebooks)) or usual_codebooks(codec.module)
            for number in kept:
                check_codebooks(codec.module, number)
            if notice and cluster.rank == 0:
                say(notice)
            summary, rows = evaluate_codec(codec, opened, recordings, names, kept, cluster)
            summary |= {"model": weights.digest(), "step": weights.step}

        if csv and cluster.rank == 0:
            _write_csv(Path(csv), rows)
        return summary


def _find_recogniser(cluster: Cluster, path: Path, checkpoint: str) -> Recogniser | None:
    def read() -> Recogniser | None:
        newest = checkpoints.peek(path)
        if not (newest and is_recogniser(newest.state)):
            return None
        file = checkpoints.choose(path, checkpoint)
        saved = checkpoints.read(file)
        say(f"Using step {saved.step:,} of {path}.")
        return from_checkpoint(saved.state, file)

    return on_rank_zero(cluster, read)


def _check_writable(path: Path) -> None:
    """Fails now, and not after hours of scoring."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --csv a file's name.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value  # or a spreadsheet would run it

    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv_format.writer(file)
        if rows:
            writer.writerow(rows[0].keys())
        writer.writerows(map(as_text, row.values()) for row in rows)
    say(f"Wrote {path}.")

"""Scores codecs, baselines or a run of the speech recogniser on a store."""

import csv as csv_format
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import torch

from hvdac.cluster.protocol import Cluster, on_rank_zero
from hvdac.codec.evaluation import differences, evaluate_system
from hvdac.codec.facts import facts_of
from hvdac.codec.inference import check_codebooks, usual_codebooks
from hvdac.codec.systems import Decoded, Neural, Opus, System
from hvdac.codec.trained import TrainedCodec
from hvdac.engine import checkpoints
from hvdac.engine.run import EVALUATION
from hvdac.formats import dac_trainer
from hvdac.report.tables import PLOT_MARK
from hvdac.scores.scorer import Row, Scorer, choose_metrics
from hvdac.scores.table import DEFAULT_RECOGNISER, need_stereo
from hvdac.scores.token_scorer import TokenScorer
from hvdac.store.store import Store
from hvdac.tasks.codec.config import check_stereo
from hvdac.tasks.ctc.evaluation import evaluate_recogniser, from_checkpoint, is_recogniser
from hvdac.tasks.ctc.model import Recogniser
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, write_json, writing
from hvdac.util.outputs import Outputs, begins_with
from hvdac.workflows.common import Device, PathLike, model_name, workflow
from hvdac.workflows.load import rank_device, share_weights

_CSV_HEADER = rb"(\xef\xbb\xbf)?(model,)?recording,id,group,(seconds,codebooks|text,heard),"
_SAVED = rb'\{\s*"store": .*?"protocol": '


def evaluate(
    model: PathLike | Sequence[PathLike],
    store: PathLike,
    *,
    checkpoint: str | int = "latest",
    metrics: Sequence[str] = (),
    codebooks: Sequence[int] = (),
    recogniser: str = DEFAULT_RECOGNISER,
    language: str | None = None,
    labels: str | None = None,
    protocol: Literal["whole", "paper"] = "whole",
    limit: int | None = None,
    csv: PathLike | None = None,
    plot: PathLike | None = None,
    save: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    trust: PathLike | None = None,
) -> dict[str, Any]:
    """Scores models on a store's recordings, and returns what `hvdac evaluate --json` prints.

    Under a launcher the recordings are spread over the ranks, and every rank gets the result.

    Args:
        model: Anything that `load` takes, "opus:KBPS", "decoded:FOLDER", or a run of the `ctc`
            task. For a list, the result has each one's under "models", and their paired
            "differences" from the first. `checkpoint` and `trust` are as for `load`.
        store: The recordings to score.
        metrics: The scores to compute. By default, the installed ones that download no model.
        codebooks: The numbers of codebooks to decode from. By default 1, 2, 4, ... and all.
        recogniser: The Whisper or CTC model that listens for "wer" and "cer".
        language: The language spoken, as a code such as "hi". By default it is the store's column
            `language`, or else what Whisper detects in each original.
        labels: The store's track of whole numbers that "pnmi" compares the tokens with. By default
            the frames are labelled by the `recogniser`, or if that is a Whisper, by wav2vec2.
        protocol: "paper" scores an excerpt of 10 s with matched loudness, as Descript did.
        limit: Scores only so many recordings, evenly spread over the store.
        csv: A file to which each recording's scores are written.
        plot: A PNG, SVG or PDF file to which the scores are plotted against the bitrate.
        save: Keeps the result in the folder of each run among the models, for its report.
        overwrite: Lets those three replace a file that hvdac did not write.
        device: "cpu", "cuda", or "auto" for one GPU for each rank if there are GPUs.
    """
    if isinstance(model, Sequence) and not isinstance(model, str):
        names, is_several = [model_name(one) for one in model], True
    else:
        names, is_several = [model_name(model)], False
    metrics = [metrics] if isinstance(metrics, str) else metrics
    codebooks = [codebooks] if isinstance(codebooks, int) else codebooks
    with workflow() as cluster, Store(store) as opened:
        recordings = _evenly_spread(len(opened), limit)
        if protocol not in ("whole", "paper"):
            raise UserError(f"There is no protocol {protocol!r}. Give whole or paper.")
        runs = on_rank_zero(cluster, lambda: _check_request(names, csv, plot, save, overwrite))
        chosen_device = rank_device(cluster, device)

        if ctc_model := on_rank_zero(cluster, lambda: _find_recogniser(names, str(checkpoint))):
            if metrics or codebooks or plot or save or len(names) > 1:
                raise UserError(f"{names[0]} is a recogniser. Give it alone, with no --metric.")
            ctc_model.to(chosen_device)
            result, rows = evaluate_recogniser(ctc_model, opened, recordings, cluster)
            if csv and cluster.rank == 0:
                _write_csv(Path(csv), rows)
            return result

        opened.require_audio()
        has_channels = opened.header["channels"] == "keep"
        stereo = has_channels and bool(opened.column("channels").max() == 2)
        wanted, notice = on_rank_zero(cluster, lambda: choose_metrics(metrics, stereo))
        if need_stereo(wanted):
            check_stereo(opened)
        if notice and cluster.rank == 0:
            say(notice)
        # Every model is read before any is scored, so that a mistake in the last shows at once.
        makers = {}
        for name in names:
            has_choices = name in runs or dac_trainer.locate(Path(name))
            own_checkpoint = checkpoint if has_choices or not runs else "latest"
            neural = functools.partial(
                _neural, cluster, name, own_checkpoint, trust, codebooks, is_several
            )
            makers[name] = _baseline(name, opened, recordings) or neural(chosen_device, opened)
        scorer = Scorer(wanted, recogniser, chosen_device, language)
        token_scorer = TokenScorer(wanted, opened, labels, recogniser, chosen_device)
        summaries, by_model = {}, {}
        for name, make in makers.items():
            system, facts = make()
            summary, by_model[name] = evaluate_system(
                system, opened, recordings, scorer, token_scorer, cluster, protocol == "paper"
            )
            summaries[name] = summary | facts
        first = by_model[names[0]]
        result = {
            "store": os.fspath(store),
            "protocol": protocol,
            "models": summaries,
            "differences": {name: differences(by_model[name], first, wanted) for name in names[1:]},
        }
        if cluster.rank == 0:
            _write_outputs(result, by_model, csv, plot, runs if save else [])
        return result if is_several else summaries[names[0]]


Maker = Callable[[], tuple[System, dict[str, Any]]]  # gives a system, and what identifies it


def _baseline(name: str, store: Store, recordings: Sequence[int]) -> Maker | None:
    kind, colon, argument = name.partition(":")
    if not colon or kind not in ("opus", "decoded") or Path(name).exists():
        return None
    system: System
    if kind == "opus":
        system = Opus(argument)
    else:
        system = Decoded(Path(argument).expanduser(), store, recordings)
    return lambda: (system, {"model": name, "step": None})


def _neural(
    cluster: Cluster,
    name: str,
    checkpoint: str | int,
    trust: PathLike | None,
    codebooks: Sequence[int],
    is_one_of_several: bool,
    device: torch.device,
    store: Store,
) -> Maker:
    weights = share_weights(cluster, name, checkpoint, trust)
    module, facts = weights.build(), {"model": weights.digest(), "step": weights.step}
    asked = sorted(set(codebooks))
    if is_one_of_several:  # each model takes as many of the codebooks asked for as it has
        most = len(module.codebook_sizes)
        asked = sorted({min(count, most) for count in asked}) if module.scalable else []
    for count in asked:
        check_codebooks(module, count)
    kept = asked or usual_codebooks(module)
    if module.audio_channels == 2:
        check_stereo(store)
    if module.sample_rate != store.sample_rate and cluster.rank == 0:
        say(f"{name} takes {module.sample_rate} Hz, so the audio is resampled for it.")

    def make() -> tuple[System, dict[str, Any]]:
        codec = TrainedCodec(module.to(device), weights.loudness, weights.mono)
        return Neural(codec, kept), facts | {"info": facts_of(codec)}

    return make


def _evenly_spread(available: int, limit: int | None) -> list[int]:
    if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
        raise UserError(f"The limit is {limit!r}. Give at least 1 recording, or no limit.")
    count = min(limit or available, available)
    return [i * available // count for i in range(count)]


def _check_request(
    names: Sequence[str], csv: PathLike | None, plot: PathLike | None, save: bool, overwrite: bool
) -> list[str]:
    """Fails now, and not after hours of scoring. Returns the names that are runs' folders."""
    if not names or len(set(names)) < len(names):
        raise UserError("Give at least one model, and each only once.")
    runs = [name for name in names if Path(name).is_dir() and checkpoints.peek(Path(name))]
    if save and not runs:
        raise UserError("--save keeps the result in a run's folder, but no model is one.")
    if plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"{plot} is no picture. Give --plot a .png, .svg or .pdf file.")
    if csv and plot and Path(csv).resolve() == Path(plot).resolve():
        raise UserError(f"{csv} is given for both --csv and --plot. Give two names.")
    outputs, saved = Outputs(names, overwrite), [Path(run, EVALUATION) for run in runs if save]
    if csv:
        outputs.check(Path(csv), "a table of scores", begins_with(_CSV_HEADER))
    if plot:
        outputs.check(Path(plot), "a plot", lambda path: PLOT_MARK.encode() in path.read_bytes())
    for path in saved:
        outputs.check_in_run(path, "an evaluation", begins_with(_SAVED))
    for path in [Path(one) for one in (csv, plot) if one] + saved:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
    return runs


def _find_recogniser(names: Sequence[str], checkpoint: str) -> Recogniser | None:
    path = Path(names[0])
    if not ((newest := checkpoints.peek(path)) and is_recogniser(newest.state)):
        return None
    file = checkpoints.choose(path, checkpoint)
    saved = checkpoints.read(file)
    say(f"Using step {saved.step:,} of {path}.")
    return from_checkpoint(saved.state, file)


def _write_outputs(
    result: dict[str, Any],
    by_model: dict[str, list[Row]],
    csv: PathLike | None,
    plot: PathLike | None,
    runs: Sequence[str],
) -> None:
    if csv:
        is_several = len(by_model) > 1
        rows = [
            ({"model": name} if is_several else {}) | row
            for name, own in by_model.items()
            for row in own
        ]
        _write_csv(Path(csv), rows)
    if plot:
        from hvdac.report.evaluation import plot_scores

        with atomic(Path(plot)) as temporary:
            temporary.write_bytes(plot_scores(result, Path(plot).suffix[1:].lower()))
        say(f"Wrote {plot}.")
    for run in runs:
        write_json(Path(run, EVALUATION), result | {"run": run})
        say(f"Saved the result in {run}, for `hvdac report`.")


def _write_csv(path: Path, rows: list[Row]) -> None:
    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value  # or a spreadsheet would run it

    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv_format.writer(file)
        if rows:
            writer.writerow(rows[0].keys())
        writer.writerows(map(as_text, row.values()) for row in rows)
    say(f"Wrote {path}.")

"""Sets several runs side by side: as plain values, as rows of text, and as a page."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdac.report import plots, tables
from hvdac.report.history import Curve, Run, read_run
from hvdac.report.page import Chart, Clip, clip_name, fill_template
from hvdac.util.console import clock
from hvdac.util.errors import UserError

_POINTS = 500  # the most of one curve that the JSON holds
_CURVES = "loss/mel", "loss"
_SHOWN = "wer", "stoi", "pesq", "pnmi", "token_bits"  # of a saved evaluation's scores
_METHOD = "store", "protocol", "recordings", "judges", "loudness"  # of a saved evaluation


def read_runs(folders: Sequence[Path]) -> dict[str, Run]:
    """Returns the runs, by the names that the user gave them."""
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UserError("A run is given twice. Give each once.")
    return {str(folder): read_run(folder) for folder in folders}


def summarise(runs: dict[str, Run]) -> dict[str, Any]:
    """Returns each run's progress, best score and curves, and the settings that differ."""
    settings = {name: dict(run.saved.definition) for name, run in runs.items()}
    for name, run in runs.items():
        settings[name]["steps"] = run.status["steps"]
    differing = {}
    for key in dict.fromkeys(key for own in settings.values() for key in own):
        values = {name: own.get(key) for name, own in settings.items()}
        if len({json.dumps(value) for value in values.values()}) > 1:
            differing[key] = values
    return {"runs": {name: _summary(run) for name, run in runs.items()}, "settings": differing}


def _summary(run: Run) -> dict[str, Any]:
    best, curves = run.best_step, {}
    for name in (f"valid/{run.score_name}", *_CURVES):
        if curve := run.history.curves.get(name):
            kept = np.unique(np.linspace(0, len(curve.steps) - 1, _POINTS).round().astype(int))
            curves[name] = {
                "steps": curve.steps[kept].tolist(),
                "seconds": run.history.seconds_at(curve.steps[kept]).tolist(),
                "values": curve.values[kept].tolist(),
            }
    found = {"state": run.status["state"], "step": run.step, "score": run.score_name, "best": None}
    found["seconds"] = float(run.history.seconds_at(run.step))
    if run.score and best is not None:
        seconds = float(run.history.seconds_at(best))
        found["best"] = {"step": best, "score": run.score.at(best), "seconds": seconds}
    found["last"] = None  # a branch's best may be its parent's, which says nothing of the branch
    if run.score:
        found["last"] = {"step": int(run.score.steps[-1]), "score": float(run.score.values[-1])}
    found["evaluation"] = {}
    if run.evaluation:
        own = run.evaluation["own"]
        keys = *own["unscored"], "step", "bitrate"
        method = {key: (run.evaluation | own)[key] for key in _METHOD}
        found["evaluation"] = {key: own[key] for key in keys} | {"method": method}
    return found | {"bitrate": (run.codec and run.codec.bitrate()) or None, "curves": curves}


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Returns a heading, and a row for each run."""
    runs = summary["runs"]
    score, *others = dict.fromkeys(run["score"] for run in runs.values())
    saved = [m for m in _SHOWN if any(m in run["evaluation"] for run in runs.values())]
    heading = "best" if others else f"best {score}"
    rows = [["run", "state", "step", "time", "kbit/s", heading, "at step", "after"]]
    rows[0] += ["last", *saved]
    rows[0] += ["evaluated at"] if saved else []
    for name, run in runs.items():
        best, cells = run["best"], ["-"] * 3
        if best:
            named = f"{run['score']} " if others else ""
            cells = [f"{named}{best['score']:.4f}", f"{best['step']:,}", clock(best["seconds"])]
        cells.append(f"{run['last']['score']:.4f}" if run["last"] else "-")
        cells += [tables.formatted(metric, run["evaluation"].get(metric)) for metric in saved]
        if saved and (own := run["evaluation"]):
            spent = f", {own['bitrate'] / 1000:.3g} kbit/s" if own["bitrate"] else ""
            cells.append(f"step {own['step']:,}{spent}")
        elif saved:
            cells.append("-")
        bitrate = f"{run['bitrate'] / 1000:.3g}" if run["bitrate"] else "-"
        rows.append(
            [name, run["state"], f"{run['step']:,}", clock(run["seconds"]), bitrate, *cells]
        )
    return rows


def setting_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Returns a heading, and a row for each setting that differs. With none, there are no rows."""
    rows = [[key, *map(_as_text, values.values())] for key, values in summary["settings"].items()]
    return [["setting", *summary["runs"]], *rows] if rows else []


def caveat(summary: dict[str, Any]) -> str | None:
    """Says why the runs' scores cannot be compared, if they cannot."""
    drawing = "valid_seconds valid_clips valid_by loudness loudness_range min_loudness mono".split()
    keys = {"--valid", *(f"data.{key}" for key in drawing)}
    some_are_stereo = 2 in summary["settings"].get("model.audio_channels", {}).values()
    saved = [run["evaluation"]["method"] for run in summary["runs"].values() if run["evaluation"]]
    if some_are_stereo or keys & summary["settings"].keys():
        cause = "were validated on different audio"
    elif any(method != saved[0] for method in saved):
        cause = "were evaluated on different audio or in different ways"
    else:
        return None
    return (
        f"These runs {cause}, so those scores do not compare. Give them to `hvdac evaluate --save` "
        "together, with one store."
    )


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return ", ".join(map(_as_text, value))
    if isinstance(value, dict) and "run" in value and "step" in value:  # a branch's ancestor
        return f"{Path(value['run']).name} at step {value['step']:,}"
    if isinstance(value, dict) and "digest" in value:  # a store
        return f"{value.get('recordings', '?')} recordings ({str(value['digest'])[:6]})"
    text = "-" if value is None else json.dumps(value, ensure_ascii=False).strip('"')
    return re.sub(r"\b([0-9a-f]{6})[0-9a-f]{10,}\b", r"\1", text)  # a digest's start is enough


def render(runs: dict[str, Run]) -> str:
    """Returns the comparison as HTML."""
    summary, charts = summarise(runs), []
    scores = dict.fromkeys(f"valid/{run.score_name}" for run in runs.values())
    has_mel = any("loss/mel" in run.history.curves for run in runs.values())
    for key in (*scores, "loss/mel" if has_mel else "loss"):
        by_step = {name: run.history.curves.get(key) for name, run in runs.items()}
        if not any(by_step.values()):
            continue
        by_time = {
            name: curve and Curve(runs[name].history.seconds_at(curve.steps) / 60, curve.values)
            for name, curve in by_step.items()
        }
        title = key.replace("valid/", "Validation ").replace("_", " ")
        title = {"loss/mel": "Training mel loss", "loss": "Training loss"}.get(key, title)
        charts.append(Chart(f"{title} by step", plots.curves(by_step, "step")))
        charts.append(Chart(f"{title} by time", plots.curves(by_time, "minutes of training")))
    return fill_template(
        "comparison.html",
        scores=score_rows(summary),
        settings=setting_rows(summary),
        caveat=caveat(summary),
        charts=charts,
        clips=_shared_clips(runs),
    )


def _shared_clips(runs: dict[str, Run]) -> list[Clip]:
    """Returns each original of the first run with sounds, beside the runs that have it too."""
    heard = [run for run in runs.values() if run.history.best_sounds]
    clips = []
    for tag, original in sorted(heard[0].history.best_sounds.items()) if heard else ():
        kind, _, number = tag.partition("/")
        versions = {"Original": original}
        for name, run in runs.items():
            sounds = run.history.best_sounds
            if kind == "original" and sounds.get(tag) == original:
                versions[f"{name}, step {run.best_step or 0:,}"] = sounds.get(
                    f"reconstruction/{number}", b""
                )
        if len(versions) > 1:
            clips.append(Clip.of(clip_name(heard[0], number), versions))
    return clips

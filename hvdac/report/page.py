"""Chooses what the report shows, and fills in page.html."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from hvdac import __version__
from hvdac.engine.definition import LINEAGE, describe_ancestor
from hvdac.report import plots, tables
from hvdac.report.costs import cost_rows
from hvdac.report.evaluation import plot_scores
from hvdac.report.history import CodecFacts, History, Run, read_run, verdict

_SHOWN_ELSEWHERE = (
    *("time/", "memory/", "audio_per_second", "skipped"),
    *("usage/", "entropy/", "bitrate_efficiency", "mel_distance_with/"),
)


class Chart(NamedTuple):
    """A picture, as a data URI, with its title and caption."""

    title: str
    picture: str
    note: str = ""


class Clip(NamedTuple):
    """A recording's name, and the title, spectrogram and sound of each of its versions."""

    name: str
    versions: list[tuple[str, str, str]]

    @classmethod
    def of(cls, name: str, versions: Mapping[str, bytes | None]) -> "Clip":
        wavs = {title: wav for title, wav in versions.items() if wav}
        sounds = (plots.data_uri("audio/wav", wav) for wav in wavs.values())
        return cls(name, list(zip(wavs, plots.spectrograms([*wavs.values()]), sounds, strict=True)))


def fill_template(template: str, **values: Any) -> str:
    """Returns a page, in which every value is escaped as text."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template(template).render(version=__version__, **values)


def clip_name(run: Run, number: str) -> str:
    """Returns the id of a validation clip's recording, if the checkpoint has it."""
    names = run.saved.state.get("clips") if run.codec else None
    has_name = names and number.isdigit() and int(number) < len(names)
    return str(names[int(number)]) if names and has_name else f"Clip {number}"


def render(folder: Path) -> str:
    """Returns the run's report, as HTML."""
    run = read_run(folder)
    history, best, label = run.history, run.best_step, run.score_name.replace("_", " ")
    origin = run.saved.state["origin"] if run.codec else None
    facts, charts = _codec_facts(run, run.codec) if run.codec else [], []
    if run.score is not None and best is not None:
        facts.append((f"{run.score.at(best):.4g}", f"best validation {label}"))
        note = f"{'Higher' if run.higher_is_better() else 'Lower'} is better. It began at "
        note += f"{run.score.values[0]:.4g}; the best is at step {best:,}."
        charts.append(Chart(f"Validation {label}", plots.curve(run.score, best, large=True), note))
    if run.codec:
        charts += _codec_charts(history, run.codec, best)
    steps = run.status["steps"]
    facts.append((f"{run.step:,}", f"of {steps:,} steps" if steps else "steps"))
    losses_first = sorted(history.curves.items(), key=lambda item: ("loss" not in item[0], item[0]))
    return fill_template(
        "page.html",
        name=Path(os.path.abspath(folder)).name,
        state=run.status["state"],
        origin=origin,
        lineage=[describe_ancestor(entry) for entry in reversed(run.status["lineage"])],
        verdict=verdict(
            run.score,
            run.saved.history["learns_from"],
            run.status["state"] == "finished",
            run.higher_is_better(),
        ),
        facts=facts,
        is_codec=bool(run.codec),
        evaluation=run.evaluation and _evaluation(run.evaluation),
        charts=charts,
        clips=_clips(run),
        time=_time(history),
        curves=[
            Chart(key, plots.curve(curve))
            for key, curve in losses_first
            if curve is not run.score
            and not key.removeprefix("valid/").startswith(_SHOWN_ELSEWHERE)
        ],
        settings={
            k: json.dumps(v, ensure_ascii=False)
            for k, v in run.saved.definition.items()
            if k != LINEAGE
        },
    )


def _codec_facts(run: Run, codec: CodecFacts) -> list[tuple[str, str]]:
    """Returns what a codec's user asks first, each as a figure and its label."""
    frames = codec.frame_rate()
    facts, rate = [(f"{frames:.4g}", "frames per second")], f"at {codec.sample_rate / 1000:g} kHz"
    if codec.codebook_sizes:
        tokens = sum(frames / stride for stride in codec.codebook_strides)
        facts.append((f"{tokens:,.0f}", "tokens per second"))
        facts.append((f"{codec.bitrate() / 1000:.3g}", f"kbit/s, {rate}"))
    else:
        facts.append((str(codec.code_width), f"latent dimensions, {rate}"))
    own = run.evaluation["own"] if run.evaluation else {}
    for metric, label in (("wer", "word errors"), ("stoi", "STOI (intelligibility)")):
        if own.get(metric) is not None:
            where = f"at step {own['step']:,}"
            if own["bitrate"]:
                where += f" and {own['bitrate'] / 1000:.3g} kbit/s"
            facts.append((tables.formatted(metric, own[metric]), f"{label}, {where}"))
    return facts


def _evaluation(result: dict[str, Any]) -> dict[str, Any]:
    what = "whole recordings" if result["protocol"] == "whole" else "excerpts of 10 s"
    opening = (
        f"This run is {result['run']}, at step {result['own']['step']:,}. "
        f"These scores are of {what} "
        f"from {result['store']}, where validation takes short clips."
    )
    pictures = {m: plot_scores(result, "svg", [m]) for m in tables.metrics_of(result) if m != "cer"}
    return {
        "notes": [opening, *tables.notes(result)],
        "scores": tables.score_rows(result, by_group=False),
        "differences": tables.difference_rows(result),
        "costs": cost_rows(result["models"]),
        "charts": [Chart(m, plots.data_uri("image/svg+xml", svg)) for m, svg in pictures.items()],
    }


def _codec_charts(history: History, codec: CodecFacts, best: int | None) -> list[Chart]:
    charts, curves = [], history.under("valid/mel_distance_with/")
    if best is not None and len(curves) > 1:
        kept = sorted(map(int, curves))
        # These are of the first few clips alone, so only their ratios go with the run's score.
        distances = np.array([curves[str(count)].at(best) for count in kept])
        picture = plots.rate_distortion(
            [codec.bitrate(k) / 1000 for k in kept], distances / distances[-1] - 1
        )
        fewer = ", ".join(map(str, kept[:-1]))
        note = f"How much the best checkpoint loses with only {fewer} of its codebooks."
        charts.append(Chart("Rate and distortion", picture, note))

    part, where = ("", "in training") if best is None else ("valid/", "on the validation clips")
    if efficiency := history.curves.get(f"{part}bitrate_efficiency"):
        step, sizes = efficiency.steps[-1] if best is None else best, codec.codebook_sizes
        used = [history.curves[f"{part}usage/{k}"].at(step) for k in range(len(sizes))]
        entropy = [
            history.curves[f"{part}entropy/{k}"].at(step) / math.log2(n)
            for k, n in enumerate(sizes)
        ]
        note = f"At step {step:,}, {where}. Short bars are bits that carry nothing."
        charts.append(Chart("Codebook usage", plots.codebooks(used, entropy), note))
        note = (
            f"The codes' entropy over the bits spent, {where}. It says nothing of how they sound."
        )
        picture = plots.curve(efficiency, best, large=True, percent=True)
        charts.append(Chart("Bitrate efficiency", picture, note))
    return charts


def _clips(run: Run) -> list[Clip]:
    first, best, clips = run.history.first_sounds, run.history.best_sounds, []
    for tag in sorted(tag for tag in best if not tag.startswith("original/")):
        number = tag.partition("/")[2]
        versions = {
            "Original": best.get(f"original/{number}"),
            "Start": first.get(tag),
            f"Best (step {run.best_step or 0:,})": best[tag],
        }
        clips.append(Clip.of(clip_name(run, number) if run.codec else tag, versions))
    return clips


def _time(history: History) -> dict[str, Any] | None:
    """Returns medians over the log lines, since each launch's first steps are slow."""
    curves = history.under("time/")
    if not curves:
        return None
    parts = {k: float(np.median(curves[k].values)) for k in ("compute", "communication", "data")}
    memory = {name: curve.values.max() for name, curve in history.under("memory/").items()}
    speed = history.curves.get("audio_per_second")
    return {
        "speed": speed and np.median(speed.values),
        "parts": parts,
        "step": sum(parts.values()),
        "memory": memory,
    }

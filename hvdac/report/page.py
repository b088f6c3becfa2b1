"""Chooses what the report shows, and fills in page.html."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from hvdac import __version__
from hvdac.engine.checkpoints import peek
from hvdac.engine.run import read_status
from hvdac.report import plots
from hvdac.report.history import History, read_history, verdict
from hvdac.util.errors import UserError

_SHOWN_ELSEWHERE = (
    *("time/", "memory/", "audio_per_second", "skipped"),
    *("usage/", "entropy/", "bitrate_efficiency", "mel_distance_with/"),
)


class Chart(NamedTuple):
    """A picture, as a data URI, with its title and caption."""

    title: str
    picture: str
    note: str = ""


class _Codec(NamedTuple):
    sample_rate: int
    hop_length: int
    codebook_sizes: list[int]


def render(run: Path) -> str:
    """Returns the run's report, as HTML."""
    if not (run.is_dir() and (saved := peek(run))):
        raise UserError(f"{run} holds no checkpoint. Give the --out folder of `hvdac train`.")
    status, name = read_status(run), saved.history["score"]
    best = status["best"]["step"] if status["best"] else None
    history = read_history(run, best or 0)
    score, label = history.curves.get(f"valid/{name}"), name.replace("_", " ")
    codec = _codec_facts(saved.state)
    origin = saved.state["origin"] if codec else None

    step = max([status["step"], *(int(curve.steps[-1]) for curve in history.curves.values())])
    facts = [(f"{step:,}", f"of {status['steps']:,} steps" if status["steps"] else "steps")]
    charts = []
    if score is not None and best is not None:
        facts.append((f"{score.at(best):.4g}", f"best {label}"))
        note = f"Lower is better. It began at {score.values[0]:.4g}; the best is at step {best:,}."
        charts.append(Chart(f"Validation {label}", plots.curve(score, best, large=True), note))
    if codec:
        _add_codec(history, codec, best, bool(origin), facts, charts)
    if speed := history.curves.get("audio_per_second"):
        facts.append((f"{np.median(speed.values):,.1f}", "s of audio a second"))

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template("page.html").render(
        name=Path(os.path.abspath(run)).name,
        state=status["state"],
        origin=origin,
        verdict=verdict(score, saved.history["learns_from"]),
        facts=facts,
        charts=charts,
        clips=_clips(history, best or 0),
        time=_time(history),
        curves=[
            Chart(key, plots.curve(curve))
            for key, curve in sorted(
                history.curves.items(), key=lambda c: ("loss" not in c[0], c[0])
            )
            if curve is not score and not key.removeprefix("valid/").startswith(_SHOWN_ELSEWHERE)
        ],
        settings={k: json.dumps(v, ensure_ascii=False) for k, v in saved.definition.items()},
        version=__version__,
    )


def _codec_facts(state: dict[str, Any]) -> _Codec | None:
    """Reads what a checkpoint says of its codec, if it holds one."""
    if not {"model", "discriminator", "origin"} <= state.keys():
        return None
    model = state["model"]
    if "hop_length" in state:
        return _Codec(model["sample_rate"], state["hop_length"], state["codebook_sizes"])
    # Release 0.1.0 trained only DAC, and saved only its arguments.
    sizes = [model["codebook_size"]] * model["n_codebooks"]
    return _Codec(model["sample_rate"], math.prod(model["encoder_rates"]), sizes)


def _add_codec(
    history: History,
    codec: _Codec,
    best: int | None,
    is_tuned: bool,
    facts: list[tuple[str, str]],
    charts: list[Chart],
) -> None:
    bits, books = np.log2(codec.codebook_sizes), range(len(codec.codebook_sizes))
    kilobits = bits.cumsum() * codec.sample_rate / codec.hop_length / 1000  # by codebooks kept
    facts.append((f"{kilobits[-1]:.3g}", f"kbit/s, at {codec.sample_rate / 1000:g} kHz"))
    if best is not None and (curves := history.under("valid/mel_distance_with/")):
        kept = sorted(curves, key=int)
        # An untrained model is so far off that it would flatten the other line.
        steps = {f"best (step {best:,})": best} | ({"start": 0} if is_tuned and best else {})
        distances = {label: [curves[k].at(step) for k in kept] for label, step in steps.items()}
        picture = plots.rate_distortion([kilobits[int(k) - 1] for k in kept], distances)
        note = f"The best checkpoint with {', '.join(kept)} codebooks, on up to 8 validation clips."
        charts.append(Chart("Rate and distortion", picture, note))

    part, where = ("", "in training") if best is None else ("valid/", "on the validation clips")
    if efficiency := history.curves.get(f"{part}bitrate_efficiency"):
        step = efficiency.steps[-1] if best is None else best
        used = [history.curves[f"{part}usage/{k}"].at(step) for k in books]
        entropy = [history.curves[f"{part}entropy/{k}"].at(step) / bits[k] for k in books]
        facts.append((f"{efficiency.at(step):.1%}", "bitrate efficiency"))
        note = f"At step {step:,}, {where}. Short bars are bits that carry nothing."
        charts.append(Chart("Codebook usage", plots.codebooks(used, entropy), note))
        note = f"The codes' summed entropy over the bits spent, {where}."
        picture = plots.curve(efficiency, best, large=True, percent=True)
        charts.append(Chart("Bitrate efficiency", picture, note))


def _clips(history: History, best: int) -> list[list[tuple[str, str, str]]]:
    """Returns a row for each clip, of its versions' titles, spectrograms and sounds."""
    first, last, rows = history.first_sounds, history.best_sounds, []
    for tag in sorted(tag for tag in last if not tag.startswith("original/")):
        original = last.get(f"original/{tag.partition('/')[2]}")
        found = {"Original": original, "Start": first.get(tag), f"Best (step {best:,})": last[tag]}
        wavs = {title: wav for title, wav in found.items() if wav}
        sounds = (plots.data_uri("audio/wav", wav) for wav in wavs.values())
        rows.append(list(zip(wavs, plots.spectrograms([*wavs.values()]), sounds, strict=True)))
    return rows


def _time(history: History) -> dict[str, Any] | None:
    """Returns medians over the log lines, since each launch's first steps are slow."""
    curves = history.under("time/")
    if not curves:
        return None
    parts = {k: float(np.median(curves[k].values)) for k in ("compute", "communication", "data")}
    memory = {name: curve.values.max() for name, curve in history.under("memory/").items()}
    return {"parts": parts, "step": sum(parts.values()), "memory": memory}

"""What a run has logged, and whether it is still improving."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdac.engine.checkpoints import Checkpoint, peek
from hvdac.engine.metrics import read_lines
from hvdac.engine.run import EVALUATION, METRICS, read_status
from hvdac.engine.tensorboard import EVENTS, read_sounds
from hvdac.engine.upgrade import holds_codec
from hvdac.report import tables
from hvdac.report.costs import cost_rows
from hvdac.util.errors import UserError

_LINES = 20_000  # of a long log, about so many are read, besides its validations
_RECENT = 0.25  # of the run's steps
_GAIN, _LOSS = 0.01, 0.05  # changes of the score that are taken for more than noise


class Curve(NamedTuple):
    """A metric's values at the steps at which it was logged."""

    steps: np.ndarray
    values: np.ndarray

    def at(self, step: int) -> float:
        """Returns the value that was last logged at or before a step."""
        return float(self.values[max(int(self.steps.searchsorted(step, "right")) - 1, 0)])


class History(NamedTuple):
    """A run's curves by name, and its validation clips."""

    curves: dict[str, Curve]
    first_sounds: dict[str, bytes]  # WAV files, from the first step
    best_sounds: dict[str, bytes]
    first_step: int  # which is 0, except in a branch

    def under(self, prefix: str) -> dict[str, Curve]:
        return {k.removeprefix(prefix): c for k, c in self.curves.items() if k.startswith(prefix)}

    def seconds_at(self, steps: Any) -> np.ndarray:
        """Returns the time that the training steps had taken by then, over all launches."""
        if not (pace := self.curves.get("time/step")):
            return np.zeros(np.shape(steps))
        seconds = np.cumsum(np.diff(pace.steps, prepend=self.first_step) * pace.values)
        return np.asarray(np.interp(steps, [self.first_step, *pace.steps], [0, *seconds]))


class CodecFacts(NamedTuple):
    """What a checkpoint says of its codec."""

    sample_rate: int
    hop_length: int
    codebook_sizes: list[int]  # of which a VAE has none
    codebook_strides: list[int]
    code_width: int

    def frame_rate(self) -> float:
        return self.sample_rate / self.hop_length

    def bitrate(self, codebooks: int | None = None) -> float:
        pairs = list(zip(self.codebook_sizes, self.codebook_strides, strict=True))[:codebooks]
        return self.frame_rate() * sum(math.log2(size) / stride for size, stride in pairs)


class Run(NamedTuple):
    """All that a page shows of one run."""

    saved: Checkpoint  # the newest, without its arrays
    status: dict[str, Any]
    history: History
    step: int  # the last that was logged
    best_step: int | None
    score_name: str
    score: Curve | None
    codec: CodecFacts | None
    evaluation: dict[str, Any] | None

    def higher_is_better(self) -> bool:
        return bool(self.saved.history.get("higher_is_better"))


def read_run(folder: Path) -> Run:
    """Reads a run's folder, which may still be training."""
    if not (folder.is_dir() and (saved := peek(folder))):
        raise UserError(f"{folder} holds no checkpoint. Give the --out folder of `hvdac train`.")
    status, name = read_status(folder), saved.history["score"]
    best = status["best"]["step"] if status["best"] else None
    first_step = status["lineage"][-1]["step"] if status["lineage"] else 0
    history = _read_history(folder, first_step, best or first_step)
    step = max(status["step"], (status["metrics"] or {}).get("step", 0))
    score, codec = history.curves.get(f"valid/{name}"), _codec_facts(saved.state)
    return Run(saved, status, history, step, best, name, score, codec, _read_evaluation(folder))


def _read_history(run: Path, first_step: int, best_step: int) -> History:
    steps: dict[str, array[int]] = defaultdict(lambda: array("i"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    start: dict[str, float] = {}
    first: dict[str, bytes] = {}
    best: dict[str, bytes] = {}
    for step, numbers, sounds in read_sounds(run / EVENTS):
        if step > best_step:
            break
        best |= sounds  # a sound that has not changed is not written again
        if step == first_step:
            start, first = numbers, sounds

    def add(step: int, numbers: dict[str, Any]) -> None:
        for name, value in numbers.items():
            if name != "step" and value is not None and math.isfinite(value):
                steps[name].append(step)
                values[name].append(value)

    for number, line in enumerate(read_lines(run / METRICS, about=_LINES)):
        if number == 0 and line["step"] > first_step:  # then only TensorBoard has the start
            add(first_step, start)
        add(line["step"], line)
    curves = {name: Curve(np.asarray(steps[name]), np.asarray(values[name])) for name in steps}
    return History(curves, first, best, first_step)


def _codec_facts(state: dict[str, Any]) -> CodecFacts | None:
    if not holds_codec(state):
        return None
    keys = "hop_length", "codebook_sizes", "codebook_strides", "code_width"
    return CodecFacts(state["model"]["sample_rate"], *(state[key] for key in keys))


def _read_evaluation(run: Path) -> dict[str, Any] | None:
    """Returns what `evaluate --save` left, with this run's own summary under "own"."""
    if not (path := run / EVALUATION).exists():
        return None
    try:
        result = dict(json.loads(path.read_bytes()))
        tables.score_rows(result, by_group=False)
        cost_rows(result["models"])
        return result | {"own": result["models"][result["run"]]}
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it, or run `hvdac evaluate --save`.") from error


def verdict(
    score: Curve | None, first_step: int = 0, finished: bool = False, higher_is_better: bool = False
) -> tuple[str, str, str]:
    """Judges the progress since `first_step`. Returns good, flat or bad, a headline and why."""
    if score is None:
        return "flat", "No validation", "Give a store to --valid, to see whether the run improves."
    first_step = max(first_step, int(score.steps[0]))  # a run may gain --valid late
    validations = (score.steps > first_step).sum()
    sign = -1 if higher_is_better else 1
    steps, values = score.steps, sign * score.values  # of which lower is better
    if finished and validations == 1 and values[-1] < values[0]:
        start, end = score.values[0], score.values[-1]
        moved = f"The score went from {start:.4g} to {end:.4g}."
        return "good", f"Improved by {abs(1 - end / start):.0%}" if start > 0 else "Improved", moved
    if finished and validations == 0:
        return "flat", "One validation", "There is no earlier score to compare this one with."
    if finished and validations == 1:
        return "bad", "No better than its start", "Train for longer, or at another learning rate."
    if validations < 2:
        return "flat", "Too early to tell", "That takes two validations after learning has begun."
    cut = steps.searchsorted(steps[-1] - _RECENT * (steps[-1] - first_step), "right")
    before, since, best = values[:cut].min(), values[cut:].min(), steps[values.argmin()]
    gain, loss = ((a - b) / (abs(b) or 1) for a, b in ((since, before), (values[-1], values.min())))
    moved = f"Since step {steps[cut - 1]:,}, the best score has gone from {sign * before:.4g} to "
    moved += f"{sign * since:.4g}"
    if best <= first_step:
        return "bad", "No better than its start", "Try a lower learning rate, or more audio."
    if loss > _LOSS:
        side = "below" if higher_is_better else "above"
        worse = f"The latest score is {loss:.0%} {side} the best, from step {best:,}."
        return "bad", "Getting worse", f"{worse} Use --checkpoint best."
    if -gain > _GAIN:
        return "good", "Still improving", f"{moved} ({sign * gain:.1%}). More steps should help."
    if gain < 0:
        return "flat", "Levelling off", f"{moved}, which is under {_GAIN:.0%}."
    return "flat", "No longer improving", f"There has been no new best since step {best:,}."

"""What a run has logged, and whether it is still improving."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdac.engine.metrics import read_lines
from hvdac.engine.run import EVENTS, METRICS
from hvdac.engine.tensorboard import read_events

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
    first_sounds: dict[str, bytes]  # WAV files, from step 0
    best_sounds: dict[str, bytes]

    def under(self, prefix: str) -> dict[str, Curve]:
        return {k.removeprefix(prefix): c for k, c in self.curves.items() if k.startswith(prefix)}


def read_history(run: Path, best_step: int) -> History:
    """Reads a run's logs, with the clips of step 0 and of `best_step`."""
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    best: dict[str, bytes] = {}
    lines, first = list(read_lines(run / METRICS)), {}
    for step, numbers, sounds in read_events(run / EVENTS):
        if step > best_step:
            break
        best |= sounds  # a sound that has not changed is not written again
        if step == 0:  # which is no line of metrics.jsonl
            lines.insert(0, {"step": 0} | numbers)
            first = sounds
    for line in lines:
        for name, value in line.items():
            if name != "step" and value is not None and np.isfinite(value):
                points[name].append((line["step"], value))
    curves = {
        name: Curve(*map(np.array, zip(*pairs, strict=True))) for name, pairs in points.items()
    }
    return History(curves, first, best)


def verdict(score: Curve | None, first_step: int = 0) -> tuple[str, str, str]:
    """Judges the progress since `first_step`. Returns good, flat or bad, a headline and why."""
    if score is None:
        return "flat", "No validation", "Give a store to --valid, to see whether the run improves."
    first_step = max(first_step, int(score.steps[0]))  # a run may gain --valid late
    if (score.steps > first_step).sum() < 2:
        return "flat", "Too early to tell", "That takes two validations after learning has begun."
    steps, values = score
    cut = steps.searchsorted(steps[-1] - _RECENT * (steps[-1] - first_step), "right")
    before, since, best = values[:cut].min(), values[cut:].min(), steps[values.argmin()]
    gain, loss = ((a - b) / (abs(b) or 1) for a, b in ((since, before), (values[-1], values.min())))
    moved = (
        f"Since step {steps[cut - 1]:,}, the best score has gone from {before:.4g} to {since:.4g}"
    )
    if best <= first_step:
        return "bad", "No better than its start", "Try a lower learning rate, or more audio."
    if loss > _LOSS:
        worse = f"The latest score is {loss:.0%} above the best, from step {best:,}."
        return "bad", "Getting worse", f"{worse} Use --checkpoint best."
    if -gain > _GAIN:
        return "good", "Still improving", f"{moved} ({gain:.1%}). More steps should help."
    if gain < 0:
        return "flat", "Levelling off", f"{moved}, which is under {_GAIN:.0%}."
    return "flat", "No longer improving", f"There has been no new best since step {best:,}."

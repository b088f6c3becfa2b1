"""Means over recordings with their 95% confidence intervals, alone and as paired differences.

Each recording gives a total and a count: a score and 1, or its word errors and its words. The mean
is the ratio of their sums. The interval is Student's, with the delta method for that ratio.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

Counted = tuple[float, float] | None  # a recording's total and count, or None if it is unscored


class Estimate(NamedTuple):
    """A mean, which needs one recording, and its interval, which needs two."""

    mean: float | None
    interval: list[float] | None


def estimate(scores: Sequence[Counted]) -> Estimate:
    """Returns the mean over the recordings that are scored."""
    scored = [one for one in scores if one]
    return _with_interval(*_mean_and_residuals(scored)) if scored else Estimate(None, None)


def paired_difference(scores: Sequence[Counted], others: Sequence[Counted]) -> Estimate:
    """Returns the mean of `scores` minus that of `others`, over the recordings that both score."""
    pairs = [(one, other) for one, other in zip(scores, others, strict=True) if one and other]
    if not pairs:
        return Estimate(None, None)
    first, second = (_mean_and_residuals(side) for side in zip(*pairs, strict=True))
    return _with_interval(first[0] - second[0], first[1] - second[1])


def _mean_and_residuals(scores: Sequence[tuple[float, float]]) -> tuple[float, np.ndarray]:
    totals, counts = np.array(scores, float).T
    mean = float(totals.sum() / counts.sum())
    return mean, (totals - mean * counts) / counts.mean()


def _with_interval(mean: float, residuals: np.ndarray) -> Estimate:
    if len(residuals) < 2:
        return Estimate(mean, None)
    error = residuals.std(ddof=1) / np.sqrt(len(residuals))
    margin = float(scipy.stats.t.ppf(0.975, len(residuals) - 1) * error)
    return Estimate(mean, [mean - margin, mean + margin])

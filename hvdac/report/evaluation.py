"""Plots the result of `evaluate` against the bitrate."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from hvdac.report import plots, tables
from hvdac.scores.table import ERROR_RATES, SCORES


def plot_scores(result: tables.Result, kind: str, metrics: list[str] | None = None) -> bytes:
    """Returns a picture of each score against the bitrate, with a line for each model."""
    metrics = metrics or [name for name in tables.metrics_of(result) if name != "cer"]
    columns, picture = min(len(metrics), 3), io.BytesIO()
    lines = -(-len(metrics) // columns)
    with matplotlib.rc_context(plots.STYLE):
        figure = Figure((4 * columns, 0.5 + 2.7 * lines), dpi=150, layout="constrained")
        for place, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(lines, columns, place)
            handles = [
                _plot_model(axes, summary, metric, plots.colour(number))
                for number, summary in enumerate(result["models"].values())
            ]
            better = "lower" if SCORES[metric].lower_is_better else "higher"
            axes.set(xscale="log", xlabel="kbit/s", ylabel=f"{metric} ({better} is better)")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
            low, high = axes.get_xlim()
            axes.set_xlim(low / 1.6, high * 1.6)  # so that there are always two ticks
            if metric in ERROR_RATES:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
                axes.set_ylim(0)
        labels = [plots.shortened(name) for name in result["models"]]
        figure.legend(handles, labels, loc="outside lower center", ncols=2 * columns)
        figure.savefig(picture, format=kind, metadata={"Creator": tables.PLOT_MARK})
    return picture.getvalue()


def _plot_model(axes: Any, summary: dict[str, Any], metric: str, colour: str) -> Any:
    """A system whose bitrate is unknown is a dashed line."""
    if summary["bitrate"] is None and summary[metric] is not None:
        return axes.axhline(summary[metric], color=colour, ls="--", lw=1.2)
    points = [one for one in tables.settings_of(summary).values() if one[metric] is not None]
    means = [one[metric] for one in points]
    margins = [(one["intervals"][metric] or [0, one[metric]])[1] - one[metric] for one in points]
    kilobits = [one["bitrate"] / 1000 for one in points]
    return axes.errorbar(
        kilobits, means, margins, fmt="o-", color=colour, lw=1.4, ms=4, elinewidth=0.7
    )

"""The report's pictures, each as a data URI."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
import soundfile
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from hvdac.audio.spectra import LogMel, mel_filters
from hvdac.report.history import Curve

BLUE, GREY, ORANGE = "#2563eb", "#94a3b8", "#ea580c"
_COLOURS = BLUE, ORANGE, "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"
_BANDS = 96
_POINTS = 300  # the most that are drawn of one curve
_RANGE = 16  # of a spectrogram, in natural logs of power: about 70 dB
STYLE: dict = {
    "axes.edgecolor": "#cbd5e1",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.labelcolor": "#475569",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8.5,
    "grid.color": "#eef2f6",
    "legend.frameon": False,
    "text.parse_math": False,
    "xtick.color": "#475569",
    "ytick.color": "#475569",
}


def colour(number: int) -> str:
    """Returns the colour of a run or a model, by its place among the others."""
    return _COLOURS[number % len(_COLOURS)]


def shortened(name: str) -> str:
    """Returns the end of a long path, as text that a legend can hold."""
    name = name.encode(errors="replace").decode()
    return name if len(name) <= 28 else f"…{name[-27:]}"


def data_uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


@contextmanager
def _chart(svg: io.BytesIO, size: tuple[float, float], x_label: str) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        axes.set_xlabel(x_label)
        yield axes
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Type")))


def curve(line: Curve, best: int | None = None, large: bool = False, percent: bool = False) -> str:
    """Plots a curve. A long one is drawn as local means, within a band of the extremes."""
    steps, values = (np.array_split(part, min(len(part), _POINTS)) for part in line)
    x = [part.mean() for part in steps]
    with _chart(svg := io.BytesIO(), (5, 2.9) if large else (3.3, 2), "step") as axes:
        if len(x) < len(line.steps):
            axes.fill_between(
                x, [*map(min, values)], [*map(max, values)], color=BLUE, alpha=0.15, lw=0
            )
        marker = "o" if len(x) < 25 else ""
        axes.plot(x, [part.mean() for part in values], color=BLUE, lw=1.4, marker=marker, ms=3)
        if best is not None:
            axes.plot(best, line.at(best), "o", color=ORANGE, ms=7)
        axes.xaxis.set_major_locator(
            MaxNLocator(7 if large else 5, integer=True, steps=[1, 2, 5, 10])
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        low, high = line.values.min(), line.values.max()
        if low > 0 and high > 30 * low:  # or the first steps would flatten the rest
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri("image/svg+xml", svg.getvalue())


def curves(lines: Mapping[str, Curve | None], x_label: str) -> str:
    """Plots one curve of each run. A run keeps its colour even where another has no curve."""
    with _chart(svg := io.BytesIO(), (5, 2.9), x_label) as axes:
        handles, drawn = [], {name: line for name, line in lines.items() if line}
        for name, line in drawn.items():
            x, y = (
                [p.mean() for p in np.array_split(part, min(len(part), _POINTS))] for part in line
            )
            own_colour, marker = colour(list(lines).index(name)), "o" if len(x) < 25 else ""
            handles += axes.plot(x, y, color=own_colour, marker=marker, lw=1.4, ms=3)
        axes.legend(handles, map(shortened, drawn))
        # An untrained model is so far off that it would flatten what follows.
        later = np.concatenate(
            [line.values[len(line.values) // 10 + 1 :] for line in drawn.values()]
        )
        if len(later) > 3 * len(drawn) and np.ptp(later):
            axes.set_ylim(later.min() - 0.05 * np.ptp(later), later.max() + 0.3 * np.ptp(later))
    return data_uri("image/svg+xml", svg.getvalue())


def rate_distortion(kilobits: Sequence[float], extra_distances: np.ndarray) -> str:
    """Plots by what share the mel distance rises at each lower bitrate."""
    with _chart(svg := io.BytesIO(), (5, 2.9), "kbit/s") as axes:
        axes.plot(kilobits, extra_distances, "o-", color=BLUE, lw=1.4, ms=4)
        axes.set_ylim(top=max(axes.get_ylim()[1], 0.1))  # or noise would look like a slope
        axes.set_xlim(0)
        axes.set_ylabel("rise in mel distance")
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return data_uri("image/svg+xml", svg.getvalue())


def codebooks(used: Sequence[float], entropy: Sequence[float]) -> str:
    """Plots each codebook's share of codes in use, and its entropy over its bits."""
    with _chart(svg := io.BytesIO(), (5, 2.9), "codebook") as axes:
        places = np.arange(1, len(used) + 1)
        axes.bar(places - 0.2, used, 0.38, color=GREY, label="codes in use")
        axes.bar(places + 0.2, entropy, 0.38, color=BLUE, label="entropy over bits spent")
        axes.set_ylim(0, 1.28)
        axes.set_yticks(np.linspace(0, 1, 5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return data_uri("image/svg+xml", svg.getvalue())


def spectrograms(wavs: Sequence[bytes]) -> list[str]:
    """Draws log-mel spectrograms, all on the colour scale of the first."""
    sounds = [soundfile.read(io.BytesIO(wav), dtype="float32", always_2d=True) for wav in wavs]
    frames = [LogMel(rate, _BANDS)(samples.mean(1), last=True).T for samples, rate in sounds]
    top, pictures = frames[0].max(), []
    for values, (samples, rate) in zip(frames, sounds, strict=True):
        centres = mel_filters(rate, 8192, _BANDS).argmax(1) * rate / 8192 / 1000  # in kHz
        ticks = [khz for khz in (0.5, 1, 2, 4, 8, 16) if khz < centres[-1]]
        with matplotlib.rc_context(STYLE | {"axes.grid": False}):
            figure, png = Figure((3.6, 1.7), dpi=130, layout="constrained"), io.BytesIO()
            axes, extent = figure.subplots(), (0, len(samples) / rate, 0, _BANDS)
            axes.imshow(
                values,
                "magma",
                aspect="auto",
                vmin=top - _RANGE,
                vmax=top,
                origin="lower",
                extent=extent,
            )
            axes.set_yticks(centres.searchsorted(ticks), [f"{khz:g}" for khz in ticks])
            axes.set(xlabel="seconds", ylabel="kHz")
            figure.savefig(png, format="png", metadata={"Software": ""})
        pictures.append(data_uri("image/png", png.getvalue()))
    return pictures

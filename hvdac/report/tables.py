"""The result of `evaluate` as rows of text, for the terminal and for the pages."""

from collections.abc import Iterator, Mapping
from typing import Any

from hvdac.scores.table import ERROR_RATES, OF_TOKENS

Result = Mapping[str, Any]  # with each model's summary under "models"

PLOT_MARK = "hvdac evaluate"  # in a plot's metadata, by which a later plot may replace it
_PERCENTAGES = *ERROR_RATES, "bitrate_efficiency"


def formatted(metric: str, mean: float | None, interval: Any = None, sign: str = "") -> str:
    """Writes a score, with half of its interval after a ±."""
    if mean is None:
        return "-"
    factor, places, unit = (100, 1, "%") if metric in _PERCENTAGES else (1, 3, "")
    places = 0 if metric == "token_bits" else places
    margin = f" ±{factor * (interval[1] - mean):.{places}f}" if interval else ""
    return f"{factor * mean:{sign}z.{places}f}{unit}{margin}"


def metrics_of(result: Result) -> list[str]:
    return list(next(iter(result["models"].values()))["unscored"])


def settings_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's summary for each number of codebooks, or under "-" if it has none."""
    return dict(summary["codebooks"]) or {"-": summary}


def score_rows(result: Result, by_group: bool) -> list[list[str]]:
    """Returns a heading, a row for each model and bitrate, and one for the originals."""
    metrics = metrics_of(result)
    rows = [["model", "group", "codebooks", "kbit/s", *metrics, "efficiency"]]
    for model, summary in result["models"].items():
        for kept, whole in settings_of(summary).items():
            has_groups = by_group and len(whole["groups"]) > 1
            for group, one in [("all", whole), *(whole["groups"].items() if has_groups else ())]:
                bitrate = "-" if one["bitrate"] is None else f"{one['bitrate'] / 1000:.2f}"
                scores = [formatted(name, one[name], one["intervals"][name]) for name in metrics]
                efficiency = formatted("bitrate_efficiency", one["bitrate_efficiency"])
                rows.append([model, group, kept, bitrate, *scores, efficiency])
    originals = summary["originals"]
    if any(value is not None for value in originals.values()):
        scores = [formatted(name, originals.get(name)) for name in metrics]
        rows.append(["the originals", "all", "-", "-", *scores, "-"])
    if all(row[1] == "all" for row in rows[1:]):
        return [[row[0], *row[2:]] for row in rows]
    return rows


def difference_rows(result: Result) -> list[list[str]]:
    """Returns each later model's paired differences from the first, under a heading."""
    rows = [[f"minus {next(iter(result['models']))}", *metrics_of(result)]]
    for model, found in result["differences"].items():
        rows.append(
            [model, *(formatted(k, v["mean"], v["interval"], "+") for k, v in found.items())]
        )
    return rows if result["differences"] else []


def notes(result: Result) -> Iterator[str]:
    """Yields the sentences that a reader needs beside the tables."""
    first = next(iter(result["models"].values()))
    yield f"Recordings: {first['recordings']:,}. A ± is half of the 95% confidence interval."
    if result["differences"]:
        yield "Differences are paired, with each model at its highest bitrate."
    for role, name in first["judges"].items():
        yield f"The {role.replace('_', ' ')} is {name}."
    if count := first.get("untranscribed"):
        yield (
            f"Recordings with no transcript, or cut to an excerpt: {count:,}. They are scored "
            "against what is heard in them, and are not in the originals' error rates."
        )
    for model, summary in result["models"].items():
        if count := summary.get("delayed"):
            yield (
                f"{model}: a delay, whose median is {1000 * summary['delay_seconds']:.1f} ms, is "
                f"taken off {count:,} of the recordings."
            )
        if count := summary.get("relevelled"):
            yield (
                f"{model}: a gain, whose median is {summary['gain_db']:+.1f} dB, is taken off "
                f"{count:,} of the recordings."
            )
        for name, values in summary.get("by_codebook", {}).items():
            listed = ", ".join(formatted(name, value) for value in values)
            yield f"{model}: each codebook's {name}: {listed}."
        unscored = summary["unscored"].items()
        has_no = () if summary["codebooks"] else OF_TOKENS
        if missed := [
            f"{name} {count}" for name, count in unscored if count and name not in has_no
        ]:
            yield f"{model}: too short or silent, so not in the means: {', '.join(missed)}."

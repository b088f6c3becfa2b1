"""A codec's size, latency and arithmetic as rows of text."""

from collections.abc import Mapping
from typing import Any

Facts = Mapping[str, Any]  # as `hvdac info --json` prints them


def fact_rows(facts: Facts) -> list[list[str]]:
    """Returns a label and a value for each fact of one codec."""
    rate = f"{facts['sample_rate']:,} Hz"
    if facts["output_rate"] != facts["sample_rate"]:
        rate += f" in, {facts['output_rate']:,} Hz out"
    rows = [["Sample rate", rate], ["Channels", str(facts["channels"])]]
    rows.append(["Frame rate", f"{facts['frame_rate']:.4g} Hz"])
    if sizes := facts["codebook_sizes"]:
        codebooks = f"{len(sizes)} of {_listed(sizes)} codes"
        if max(strides := facts["codebook_strides"]) > 1:
            codebooks += f", with strides {_listed(strides)}"
        rows += [["Codebooks", codebooks], ["Bitrate", f"{facts['bitrate'] / 1000:.3g} kbit/s"]]
    else:
        rows.append(["Latent dimensions", str(facts["dimensions"])])
    rows.append(["Latency", _latency(facts)])
    for label, key in ("Parameters", "parameters"), ("FLOP per second", "flops_per_second"):
        encoder, decoder = (_short(facts[part][key]) for part in ("encoder", "decoder"))
        rows.append([label, f"{_short(facts[key])}: encoder {encoder}, decoder {decoder}"])
    return rows


def cost_rows(summaries: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Returns a heading and a row for each neural codec of an evaluation, if it has any."""
    rows = []
    for model, summary in summaries.items():
        if facts := summary.get("info"):
            flops = [_short(facts[part]["flops_per_second"]) for part in ("encoder", "decoder")]
            rows.append([model, _short(facts["parameters"]), _latency(facts), *flops])
    heading = ["model", "parameters", "latency", "encoder FLOP/s", "decoder FLOP/s"]
    return [heading, *rows] if rows else []


def _listed(values: list[int]) -> str:
    return ", ".join(map(str, values if len(set(values)) > 1 else values[:1]))


def _latency(facts: Facts) -> str:
    seconds = facts["latency_seconds"]
    return "unknown" if seconds is None else f"{1000 * seconds:.4g} ms"


def _short(count: int | None) -> str:
    """Writes 1,520,000 as 1.52M."""
    if count is None:
        return "-"
    rounded = float(f"{count:.3g}")
    power = min((len(f"{rounded:.0f}") - 1) // 3, 4)
    return f"{rounded / 1000**power:g}{' kMGT'[power].strip()}"

"""Writes an export's model card, which names no path, host or recording."""

import json
from contextlib import suppress
from pathlib import Path

from hvdac import __version__
from hvdac.codec.facts import facts_of
from hvdac.codec.trained import codec_of
from hvdac.engine.run import EVALUATION
from hvdac.formats.weights import Format, Weights
from hvdac.report import tables
from hvdac.report.costs import fact_rows


def model_card(weights: Weights, source: str, kind: Format, folder: Path) -> str:
    """Returns Markdown on the weights that `source` names, exported in a format to a folder."""
    codec = codec_of(weights, "cpu")
    level = "any level" if codec.loudness is None else f"{codec.loudness:g} LUFS"
    use = f"It takes audio at {level}."
    if [file.name for file in folder.glob("*.onnx")] == ["decoder.onnx"]:
        use = "Only its decoder is here. The codes come from the encoder of its origin, below."
    sections = [
        "---\ntags: [audio, codec, hvdac]\n---",
        f"# A neural audio codec\n\nExported by hvdac {__version__}. {use}",
        _table([["", ""], *fact_rows(facts_of(codec))]),
        f"## Scores\n\n{_scores(weights, Path(source))}",
        f"## Origin\n\n{_origin(weights)}",
        f"## Loading\n\nIn this folder:\n\n```python\n{kind.usage}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def _scores(weights: Weights, run: Path) -> str:
    """Returns what `evaluate --save` has found for these very weights."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        result = json.loads((run / EVALUATION).read_bytes())
        own = result["models"][result["run"]]
        if own["model"] == weights.digest():
            rows = tables.score_rows({"models": {"This codec": own}}, by_group=False)
            note = f"Recordings: {own['recordings']:,}. A ± is half of the 95% confidence interval."
            return f"{_table(rows)}\n\n{note}"
    return (
        "None were saved for these weights. `hvdac evaluate --save` keeps them for the next export."
    )


def _origin(weights: Weights) -> str:
    if weights.step is not None and not weights.origin:
        return f"It was trained from random weights, for {weights.step:,} steps."
    credit = weights.credit or {}
    name = f"`{credit['name']}`" if credit.get("name") else "a local model"
    licence = credit.get("licence") or "not recorded: look it up before you publish"
    trained = "" if weights.step is None else f" It was then trained for {weights.step:,} steps."
    return f"It comes from {name}, whose licence is {licence}.{trained}"

"""Writes an export's model card, which names no path, host or recording."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from hvdac import __version__
from hvdac.codec.facts import facts_of
from hvdac.codec.trained import codec_of
from hvdac.engine.run import EVALUATION
from hvdac.formats.table import RELEASED
from hvdac.formats.weights import Format, Weights
from hvdac.report import tables
from hvdac.report.facts import fact_rows
from hvdac.util import hub
from hvdac.util.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LICENCE = re.compile(r"[\w.+-]{1,50}")  # as the hub's identifiers are


def model_card(weights: Weights, source: str, kind: Format) -> str:
    """Returns Markdown on the weights that `source` names, exported in a format."""
    codec = codec_of(weights, "cpu")
    level = "any level" if codec.loudness is None else f"{codec.loudness:g} LUFS"
    sections = [
        "---\ntags: [audio, codec, hvdac]\n---",
        f"# A neural audio codec\n\nExported by hvdac {__version__}. It takes audio at {level}.",
        _table([["", ""], *fact_rows(facts_of(codec))]),
        f"## Scores\n\n{_scores(weights, Path(source))}",
        f"## Origin\n\n{_origin(weights, source)}",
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


def _origin(weights: Weights, source: str) -> str:
    if weights.step is None:
        return f"It was converted from {_described(source, weights.digest())}."
    if not weights.origin:
        return f"It was trained from random weights, for {weights.step:,} steps."
    start = _described(weights.origin.source, weights.origin.digest)
    return f"It was trained for {weights.step:,} steps, starting from {start}."


def _described(source: str, digest: str) -> str:
    """Names a public model, or gives a local one's digest, with its licence if that is known."""
    path, name, licence = Path(source), f"the model with the digest {digest[:12]}", None
    repository = source.partition(":")[0]
    if path.exists():
        licence = _licence_in(path)
    elif source in RELEASED or f"dac-{source}" in RELEASED:
        name, licence = f"Descript's `{source}`", "mit"
    elif _HUB_NAME.fullmatch(repository):
        with suppress(UserError):  # it may have been a path, which has gone
            licence = _licence_in(hub.fetch(repository, ["README.md"]))
            name = f"`{repository}`"
    return f"{name}, whose licence is {licence or 'not recorded: look it up before you publish'}"


def _licence_in(folder: Path) -> str | None:
    """Reads `license` from the YAML at the top of a model card."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        found: Any = yaml.safe_load((folder / "README.md").read_text("utf-8-sig").split("---")[1])
        return found["license"] if _LICENCE.fullmatch(found["license"]) else None
    return None

"""Transcribes a store's recordings, and counts the errors."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hvdac.cluster.protocol import Cluster
from hvdac.engine.task import State
from hvdac.scores.words import count_errors
from hvdac.store.store import Store
from hvdac.tasks.ctc.config import Model
from hvdac.tasks.ctc.inputs import Features
from hvdac.tasks.ctc.model import Recogniser
from hvdac.tasks.ctc.text import decode, normalised
from hvdac.util.errors import UserError
from hvdac.util.settings import parse

Row = dict[str, Any]


def is_recogniser(state: State) -> bool:
    """Tells whether the `ctc` task, or a subclass of it, saved this state."""
    return {"model", "features", "vocabulary"} <= state.keys()


def from_checkpoint(state: State, path: Path) -> Recogniser:
    """Builds the recogniser, with the EMA of its weights if the run kept one."""
    settings = parse(Model, state["model"], path), parse(Features, state["features"], path)
    with torch.random.fork_rng(devices=[]):
        model = Recogniser(*settings, state["vocabulary"])
    arrays = {k: state.get(f"adamw/average/{k}", state[f"model/{k}"]) for k in model.state_dict()}
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return model


def check_store(features: Features, store: Store) -> None:
    """Refuses a store on which a recogniser of these features cannot be scored."""
    features.check(store)
    if not any(normalised(store.recording(number).text) for number in range(len(store))):
        raise UserError(f"{store.path} has no transcripts. Extract a manifest that has `text`.")


@torch.no_grad()
def transcribe(model: Recogniser, store: Store, recordings: Sequence[int]) -> list[Row]:
    """Returns a row for each transcribed recording. Each is run alone, so no other affects it."""
    device, rows = model.last.weight.device, []
    for number in recordings:
        known = store.recording(number)
        if not (text := normalised(known.text)):
            continue
        inputs = torch.from_numpy(model.features.read(store, number))[None].to(device)
        frames = torch.full([1], inputs.shape[1], device=device)
        labels = model(inputs, torch.ones_like(inputs), frames)[0].argmax(-1).tolist()
        heard = decode(labels, model.vocabulary)
        row = {"recording": number, "id": known.id, "group": known.group, "text": text}
        row["heard"] = heard
        for name, (edits, length) in count_errors(text, heard).items():
            row |= {f"{name}_edits": edits, f"{name}_length": length}
        rows.append(row)
    return rows


def totals(rows: Sequence[Row]) -> dict[str, tuple[int, int]]:
    """Returns the number of edits and the references' length, for `cer` and for `wer`."""
    return {
        name: (sum(r[f"{name}_edits"] for r in rows), sum(r[f"{name}_length"] for r in rows))
        for name in ("cer", "wer")
    }


def evaluate_recogniser(
    model: Recogniser, store: Store, recordings: Sequence[int], cluster: Cluster
) -> tuple[dict[str, Any], list[Row]]:
    """Returns the summary, and a row for each recording."""
    check_store(model.features, store)
    own = transcribe(model, store, recordings[cluster.rank :: cluster.size])
    rows = sorted(itertools.chain(*cluster.allgather(own)), key=lambda row: row["recording"])

    def summary(group: str | None = None) -> dict[str, Any]:
        chosen = [row for row in rows if group in (None, row["group"])]
        rates = {name: edits / n if n else None for name, (edits, n) in totals(chosen).items()}
        return rates | {"recordings": len(chosen)}

    groups = {group: summary(group) for group in dict.fromkeys(row["group"] for row in rows)}
    return summary() | {"untranscribed": len(recordings) - len(rows), "groups": groups}, rows

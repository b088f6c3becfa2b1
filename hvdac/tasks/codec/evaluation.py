"""Scores a trained codec on a store's recordings, whole."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from dac import DAC

from hvdac.cluster.protocol import Cluster
from hvdac.data.store import Store
from hvdac.tasks.codec.codebooks import count_codes, entropy
from hvdac.tasks.codec.generator import at_bitrates
from hvdac.tasks.codec.inference import levelling
from hvdac.tasks.codec.scores import SCORES
from hvdac.torchkit.kernels.layers import Layers
from hvdac.util.console import Progress

# Longer recordings go in equal pieces: PESQ's tables hold 50 utterances, of 0.4 s at the least.
_PIECE_SECONDS = 20

Row = dict[str, Any]


@torch.no_grad()
def evaluate_codec(
    model: DAC,
    store: Store,
    recordings: Sequence[int],
    names: Sequence[str],
    codebooks: Sequence[int],
    cluster: Cluster,
) -> tuple[dict[str, Any], list[Row]]:
    """The summary, and a row for each recording and number of codebooks."""
    layers, rate = Layers().frozen(), store.sample_rate
    own = recordings[cluster.rank :: cluster.size]
    counts = np.zeros((len(store.groups), model.n_codebooks, model.codebook_size))
    rows: list[Row] = []
    with Progress("recordings", len(own), shown=cluster.rank == 0) as bar:
        for done, number in enumerate(own, 1):
            known, gain, pieces = store.recording(number), levelling(store, number), []
            count = math.ceil(known.length / (_PIECE_SECONDS * rate))
            cuts = (known.length * i // count for i in range(count + 1))
            for start, stop in itertools.pairwise(cuts):
                real = store.audio(number, start, stop) * gain
                given = torch.from_numpy(real)[None].to(model.device)
                fakes, codes = at_bitrates(layers, model, given, codebooks)
                used = count_codes(codes.cpu(), model.codebook_size)
                counts[store.group_numbers[number]] += used.numpy()
                pieces.append(
                    {
                        (kept, name): SCORES[name](fake[0].cpu().numpy(), real, rate)
                        for kept, fake in fakes.items()
                        for name in names
                    }
                )
            facts = {"recording": number, "id": known.id, "group": known.group}
            for kept in codebooks:
                scores = {name: _mean([piece[kept, name] for piece in pieces]) for name in names}
                rows.append(facts | {"seconds": known.length / rate, "codebooks": kept} | scores)
            bar.update(done)
    rows = sorted(itertools.chain(*cluster.allgather(rows)), key=lambda row: row["recording"])
    counts = np.sum(cluster.allgather(counts), axis=0)

    def summary(kept: int, group: str | None = None) -> dict[str, Any]:
        chosen = [r for r in rows if r["codebooks"] == kept and group in (None, r["group"])]
        counted = counts.sum(0) if group is None else counts[list(store.groups).index(group)]
        bits = math.log2(model.codebook_size)
        return {
            **{name: _mean([row[name] for row in chosen]) for name in names},
            "bitrate": kept * bits * rate / int(model.hop_length),
            "bitrate_efficiency": float(entropy(torch.from_numpy(counted[:kept])).mean()) / bits,
            "recordings": len(chosen),
            "unscored": {name: sum(row[name] is None for row in chosen) for name in names},
        }

    groups = dict.fromkeys(row["group"] for row in rows)
    by_codebooks = {
        str(kept): summary(kept) | {"groups": {group: summary(kept, group) for group in groups}}
        for kept in codebooks
    }
    return by_codebooks[str(max(codebooks))] | {"codebooks": by_codebooks}, rows


def _mean(scores: Sequence[float | None]) -> float | None:
    found = [score for score in scores if score is not None and math.isfinite(score)]
    return statistics.fmean(found) if found else None

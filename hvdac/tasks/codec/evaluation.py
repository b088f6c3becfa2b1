"""Scores a trained codec on a store's recordings, whole."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hvdac.cluster.protocol import Cluster
from hvdac.data.store import Store
from hvdac.scores.signals import SCORES
from hvdac.tasks.codec.codebooks import bits_per_frame, count_codes, entropy
from hvdac.tasks.codec.inference import at_bitrates
from hvdac.tasks.codec.trained import TrainedCodec, full_precision, stored_gain
from hvdac.util.console import Progress

# Longer recordings are scored in equal pieces, since PESQ holds only 50 utterances of 0.4 s.
_PIECE_SECONDS = 20

Row = dict[str, Any]


def evaluate_codec(
    codec: TrainedCodec,
    store: Store,
    recordings: Sequence[int],
    names: Sequence[str],
    codebooks: Sequence[int],
    cluster: Cluster,
) -> tuple[dict[str, Any], list[Row]]:
    """Returns the summary, and a row for each recording and number of codebooks."""
    rate, sizes = store.sample_rate, codec.codebook_sizes
    own = recordings[cluster.rank :: cluster.size]
    counts = np.zeros((len(store.groups), len(sizes), max(sizes)))
    rows: list[Row] = []
    with (
        Progress("recordings", len(own), shown=cluster.rank == 0) as bar,
        full_precision(codec.module),
    ):
        for done, number in enumerate(own, 1):
            known, gain, pieces = (
                store.recording(number),
                stored_gain(store, number, codec.loudness),
                [],
            )
            count = math.ceil(known.length / (_PIECE_SECONDS * rate))
            cuts = (known.length * i // count for i in range(count + 1))
            for start, stop in itertools.pairwise(cuts):
                real = store.audio(number, start, stop) * gain
                fakes, codes = at_bitrates(codec.module, real, codebooks)
                used = count_codes(codes.cpu(), max(sizes))
                counts[store.group_numbers[number]] += used.numpy()
                pieces.append(
                    {
                        (kept, name): SCORES[name](fake.cpu().numpy(), real, rate)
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
        bits = bits_per_frame(sizes[:kept])
        return {
            **{name: _mean([row[name] for row in chosen]) for name in names},
            "bitrate": bits * codec.frame_rate,
            "bitrate_efficiency": float(entropy(torch.from_numpy(counted[:kept])).sum()) / bits,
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

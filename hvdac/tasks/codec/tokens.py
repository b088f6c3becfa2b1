"""Writes a store's recordings as a codec's codes."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from dac import DAC

from hvdac.data.build import COLUMNS, Job, StoreBuild
from hvdac.data.sampler import Sampling
from hvdac.data.store import Store
from hvdac.data.writer import Column, new_hdf5
from hvdac.tasks.codec.inference import codes_in_chunks, levelling
from hvdac.tasks.codec.weights.sources import Weights
from hvdac.torchkit.kernels.layers import Layers
from hvdac.util.files import fingerprint

_SHARDS = 64  # at least, so that a small corpus spreads over ranks too
_SHARD_SECONDS = 20, 1800  # a kill loses each rank one shard's work at most


@dataclass(frozen=True)
class TokenJob(Job):
    recordings: range
    request: str

    def key(self) -> str:
        return fingerprint([self.request, self.recordings.start, self.recordings.stop])


def plan_tokens(weights: Weights, source: Store, out: Path, levelled: bool) -> StoreBuild:
    model = weights.model
    request = {key: source.header[key] for key in ("sample_rate", "channels", "groups")}
    request |= {"mel": None, "sources": fingerprint([source.header["digest"], _names(source)])}
    request["codes"] = {
        "model": weights.digest(),
        "encoder": weights.digest("encoder.", "quantizer."),
        "codebooks": model.n_codebooks,
        "size": model.codebook_size,
        "hop": math.prod(model.encoder_rates),
        "loudness": Sampling.loudness if levelled else None,
    }
    starts = (np.cumsum(source.lengths) - source.lengths) / source.sample_rate
    size = np.clip(source.lengths.sum() / source.sample_rate / _SHARDS, *_SHARD_SECONDS)
    cuts = [*np.unique(starts // size, return_index=True)[1].tolist(), len(source)]
    jobs = [
        TokenJob(out, number, range(*span), fingerprint(request))
        for number, span in enumerate(itertools.pairwise(cuts))
    ]
    return StoreBuild(out, request, jobs)


def _names(source: Store) -> str:
    return fingerprint(source.column("id").tolist())


def write_tokens(layers: Layers, model: DAC, source: Store, levelled: bool, job: TokenJob) -> None:
    span = slice(job.recordings.start, job.recordings.stop)
    index = {name: source.column(name, span).tolist() for name in COLUMNS}
    rows = []
    with new_hdf5(job.path) as file:
        codes = Column(file, "codes", np.uint16, 512, model.n_codebooks)
        for i, number in enumerate(job.recordings):
            row: dict[str, Any] = {name: values[i] for name, values in index.items()}
            gain = levelling(source, number) if levelled else 1.0
            first, digest = codes.length, xxhash.xxh3_64()

            def read(start: int, stop: int, number: int = number, gain: float = gain) -> np.ndarray:
                return source.audio(number, start, stop) * np.float32(gain)

            for chunk in codes_in_chunks(layers, model, read, row["length"]):
                codes.append(chunk)
                digest.update(chunk.tobytes())
            row |= {"start": 0, "codes_start": first, "codes_length": codes.length - first}
            group = list(source.groups)[row["group"]]
            rows.append(row | {"group": group, "gain": gain, "digest": digest.intdigest()})
        codes.flush()
    job.write_receipt(rows)

"""Writes a store's recordings as a codec's codes."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hvdac.data.build import COLUMNS, Job, StoreBuild
from hvdac.data.extract import as_stored
from hvdac.data.store import Store
from hvdac.data.writer import Column, new_hdf5
from hvdac.tasks.codec.inference import Read, codes_in_chunks
from hvdac.tasks.codec.trained import TrainedCodec, full_precision, gain_to, stored_gain
from hvdac.tasks.codec.weights import Weights
from hvdac.util.files import fingerprint

_SHARDS = 64  # the least number, so that a small corpus spreads over ranks too
_SHARD_SECONDS = 20, 1800  # the shortest and longest; a kill costs each rank one shard's work


@dataclass(frozen=True)
class TokenJob(Job):
    recordings: range
    request: str

    def key(self) -> str:
        return fingerprint([self.request, self.recordings.start, self.recordings.stop])


def plan_tokens(
    weights: Weights, codec: TrainedCodec, source: Store, out: Path, levelled: bool
) -> StoreBuild:
    """Describes the token store, and divides the recordings among its shards."""
    request = {key: source.header[key] for key in ("sample_rate", "channels", "groups")}
    request |= {"mel": None, "sources": fingerprint([source.header["digest"], _names(source)])}
    if request["channels"] == "keep":  # the codec is mono, and is given the channels' mean
        request["channels"] = "mix"
    request["sample_rate"] = codec.sample_rate
    request["codes"] = {
        "model": weights.digest(),
        "encoder": weights.encoder_digest(),
        "codebooks": len(codec.codebook_sizes),
        "size": max(codec.codebook_sizes),
        "hop": codec.module.hop_length,
        "loudness": codec.loudness if levelled else None,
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
    """Returns a digest of the labels that follow into the token store, beside the transcripts."""
    names = ["id", "metadata"] if source.header["columns"] else ["id"]
    return fingerprint([value for name in names for value in source.column(name).tolist()])


def write_tokens(codec: TrainedCodec, source: Store, levelled: bool, job: TokenJob) -> None:
    """Writes one shard of the token store."""
    span = slice(job.recordings.start, job.recordings.stop)
    index = {name: source.column(name, span).tolist() for name in COLUMNS}
    rows = []
    with new_hdf5(job.path) as file, full_precision(codec.module):
        codes = Column(file, "codes", np.uint16, 512, len(codec.codebook_sizes))
        for i, number in enumerate(job.recordings):
            row: dict[str, Any] = {name: values[i] for name, values in index.items()}
            read, row["length"], gain = _prepared(codec, source, number, levelled)
            first, digest = codes.length, xxhash.xxh3_64()
            for chunk in codes_in_chunks(codec.module, read, row["length"]):
                codes.append(chunk)
                digest.update(chunk.tobytes())
            row |= {"start": 0, "channels": 1}
            row |= {"codes_start": first, "codes_length": codes.length - first}
            group = list(source.groups)[row["group"]]
            rows.append(row | {"group": group, "gain": gain, "digest": digest.intdigest()})
        codes.flush()
    job.write_receipt(rows)


def _prepared(
    codec: TrainedCodec, source: Store, number: int, levelled: bool
) -> tuple[Read, int, float]:
    """Returns a reader of the audio that the codec is given, its length, and its gain."""
    if source.sample_rate == codec.sample_rate:
        gain = stored_gain(source, number, codec.loudness) if levelled else 1.0
        length = int(source.lengths[number])
        return lambda a, b: source.audio(number, a, b) * np.float32(gain), length, gain
    samples, loudness = as_stored(source.audio(number), source.sample_rate, codec.sample_rate)
    peak = float(np.abs(samples).max(initial=0))
    gain = gain_to(codec.loudness, loudness, peak) if levelled else 1.0
    return lambda a, b: samples[a:b] * np.float32(gain), max(len(samples), 1), gain

"""Writes a store's recordings as a codec's codes."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hvdac.data.build import StoreBuild
from hvdac.data.extract import as_stored
from hvdac.data.index import COLUMNS
from hvdac.data.jobs import Job
from hvdac.data.store import Store
from hvdac.data.writer import Column, new_hdf5
from hvdac.tasks.codec.inference import Read, codes_in_chunks
from hvdac.tasks.codec.levels import gain_to, stored_audio, stored_gain
from hvdac.tasks.codec.trained import TrainedCodec, full_precision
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
    if request["channels"] == "keep" and codec.channels == 1:  # it is given the channels' mean
        request["channels"] = "mix"
    request["sample_rate"] = codec.sample_rate
    request["codes"] = {
        "model": weights.digest(),
        "encoder": weights.encoder_digest(),
        "codebooks": len(codec.codebook_sizes),
        "size": max(codec.codebook_sizes, default=0),
        "hop": codec.module.hop_length,
        "loudness": codec.loudness if levelled else None,
    }
    if not codec.codebook_sizes:
        request["codes"]["dimensions"] = codec.module.latent_dim
    elif max(codec.codebook_strides) > 1:
        request["codes"]["strides"] = list(codec.codebook_strides)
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
        dtype = np.uint16 if codec.codebook_sizes else np.float32
        codes = Column(file, "codes", dtype, 512, codec.module.code_width())
        for i, number in enumerate(job.recordings):
            row: dict[str, Any] = {name: values[i] for name, values in index.items()}
            read, row["length"], gain = _prepared(codec, source, number, levelled)
            first, digest = codes.length, xxhash.xxh3_64()
            for chunk in codes_in_chunks(codec.module, read, row["length"]):
                codes.append(chunk)
                digest.update(chunk.tobytes())
            row |= {"start": 0, "channels": codec.channels}
            row |= {"codes_start": first, "codes_length": codes.length - first}
            group = list(source.groups)[row["group"]]
            rows.append(row | {"group": group, "gain": gain, "digest": digest.intdigest()})
        codes.flush()
    job.write_receipt(rows)


def _prepared(
    codec: TrainedCodec, source: Store, number: int, levelled: bool
) -> tuple[Read, int, float]:
    """Returns a reader of the audio that the codec is given, its length, and its gain."""
    target = codec.loudness if levelled else None
    stored = functools.partial(stored_audio, source, number, codec.channels)
    if source.sample_rate == codec.sample_rate:
        gain = stored_gain(source, number, codec.channels, target)
        return lambda a, b: stored(a, b) * np.float32(gain), int(source.lengths[number]), gain
    samples, loudness = as_stored(stored(), source.sample_rate, codec.sample_rate)
    gain = gain_to(target, loudness, float(np.abs(samples).max(initial=0)))
    return lambda a, b: samples[..., a:b] * np.float32(gain), max(samples.shape[-1], 1), gain

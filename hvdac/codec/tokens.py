"""Writes a store's recordings as a codec's codes."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hvdac.codec.arrays import check_scale
from hvdac.codec.inference import codes_in_chunks
from hvdac.codec.levels import StoredInput, gain_to
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.extraction.build import StoreBuild
from hvdac.extraction.extract import AsStored
from hvdac.extraction.jobs import ShardJob
from hvdac.formats.weights import Weights
from hvdac.store.index import COLUMNS
from hvdac.store.store import Store
from hvdac.store.writer import Column, new_hdf5
from hvdac.util.errors import explaining_memory
from hvdac.util.files import fingerprint

_SHARDS = 64  # the least number, so that a small corpus spreads over ranks too
_SHARD_SECONDS = 20, 1800  # the shortest and longest; a kill costs each rank one shard's work


@dataclass(frozen=True)
class TokenJob(ShardJob):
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
    if request["channels"] == "keep" and codec.channels == 1:
        request["channels"] = "mix"
        if codec.mono != "mix":  # which gives other codes from the same weights
            request["sources"] += " by their first channels"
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
            first, digest, name = codes.length, xxhash.xxh3_64(), f"{row['id']} in {source.path}"
            prepared = _prepared(codec, source, number, levelled, job.receipt.parent)
            with explaining_memory(name), prepared as (blocks, row["length"], gain):
                given = (check_scale(block * np.float32(gain), name) for block in blocks)
                for chunk in codes_in_chunks(codec.module, given):
                    codes.append(chunk)
                    digest.update(chunk.tobytes())
            row |= {"start": 0, "channels": codec.channels}
            row |= {"codes_start": first, "codes_length": codes.length - first}
            group = list(source.groups)[row["group"]]
            rows.append(row | {"group": group, "gain": gain, "digest": digest.intdigest()})
        codes.flush()
    job.write_receipt(rows)


@contextmanager
def _prepared(
    codec: TrainedCodec, source: Store, number: int, levelled: bool, scratch: Path
) -> Iterator[tuple[Iterator[np.ndarray], int, float]]:
    """Yields a recording's blocks at the codec's rate, their length, and the gain to give them."""
    target = codec.loudness if levelled else None
    recording = StoredInput(source, number, codec.channels, codec.mono)
    blocks = recording.blocks()
    if source.sample_rate == codec.sample_rate:
        yield blocks, int(source.lengths[number]), recording.gain(target)
        return
    form = source.sample_rate, codec.sample_rate, codec.channels
    with tempfile.TemporaryFile(dir=scratch) as file, closing(AsStored(blocks, *form, file)) as new:
        yield new.blocks(), new.length, gain_to(target, new.loudness, new.peak)

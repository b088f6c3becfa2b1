"""Computes a codec's codes for a store's recordings, as a token store or as a track."""

from collections.abc import Generator
from contextlib import AbstractContextManager, closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hvdac.codec.batching import encode_clips, for_recordings
from hvdac.codec.inference import codes_in_chunks
from hvdac.codec.levels import StoredInput
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.extraction.build import StoreBuild
from hvdac.extraction.tracks import Computed, RangeJob, ranges_of, rows_of, sources_digest
from hvdac.formats.weights import Weights
from hvdac.store.index import COLUMNS
from hvdac.store.store import Store
from hvdac.store.writer import Column, new_hdf5
from hvdac.util.errors import explaining_memory
from hvdac.util.files import fingerprint


class Tokenizer:
    """Encodes the recordings of `source`, and keeps the first so many `codebooks`."""

    def __init__(
        self,
        weights: Weights,
        codec: TrainedCodec,
        source: Store,
        levelled: bool,
        codebooks: int | None,
    ) -> None:
        self._codec, self._source, sizes = codec, source, codec.codebook_sizes[:codebooks]
        self._width = len(sizes) or codec.module.latent_dim
        self._dtype = np.dtype(np.uint16 if sizes else np.float32)
        self.facts: dict[str, Any] = {  # as a token store's header has them
            "model": weights.digest(),
            "encoder": weights.encoder_digest(),
            "codebooks": len(sizes),
            "size": max(sizes, default=0),
            "hop": codec.module.hop_length,
            "loudness": codec.loudness if levelled else None,
        }
        if not sizes:
            self.facts["dimensions"] = self._width
        elif max(codec.codebook_strides) > 1:
            self.facts["strides"] = list(codec.codebook_strides[:codebooks])

    def compute(self, numbers: range, scratch: Path) -> Generator[Computed, None, None]:
        """Yields each recording's codes."""
        codec, level = self._codec, self.facts["loudness"]

        def prepared(number: int) -> AbstractContextManager[Computed]:
            recording = StoredInput(self._source, number, codec.channels, codec.mono)
            return recording.prepared(codec.sample_rate, level, scratch)

        coders = partial(encode_clips, codec.module), partial(codes_in_chunks, codec.module)
        with full_precision(codec.module):
            for one in for_recordings(self._source, numbers, prepared, *coders):
                yield one._replace(chunks=(chunk[:, : self._width] for chunk in one.chunks))

    def made(self) -> dict[str, Any]:
        """Returns all that decides a track of these codes. The decoder's weights do not."""
        codec = self._codec
        hop = Fraction(codec.module.hop_length * self._source.sample_rate, codec.sample_rate)
        made = {"kind": "codes"} | {k: v for k, v in self.facts.items() if k != "model"}
        made |= {"sample_rate": codec.sample_rate, "mono": codec.mono, "invariant": False}
        made |= {"hop": [*hop.as_integer_ratio()], "group": codec.module.frame_multiple}
        return made | {"dtype": self._dtype.name, "shape": [self._width]}

    def plan_store(self, out: Path) -> StoreBuild:
        """Describes the token store, and divides the recordings among its shards."""
        codec, source = self._codec, self._source
        request = {key: source.header[key] for key in ("sample_rate", "channels", "groups")}
        request |= {"mel": None, "sources": sources_digest(source)}
        if request["channels"] == "keep" and codec.channels == 1:
            request["channels"] = "mix"
            if codec.mono != "mix":  # which gives other codes from the same weights
                request["sources"] += " by their first channels"
        request |= {"sample_rate": codec.sample_rate, "codes": self.facts}
        spans, key = enumerate(ranges_of(source)), fingerprint(request)
        return StoreBuild(out, request, [RangeJob(out, n, span, key) for n, span in spans])

    def write_shard(self, job: RangeJob) -> None:
        """Writes one shard of the token store."""
        source, rows = self._source, []
        recordings = self.compute(job.recordings, job.receipt.parent)
        with new_hdf5(job.path) as file, closing(recordings):
            codes = Column(file, "codes", self._dtype, 512, self._width)
            for _, row in rows_of(source, job.recordings, COLUMNS):
                first, digest = codes.length, xxhash.xxh3_64()
                with explaining_memory(f"{row['id']} in {source.path}"):
                    for chunk in (computed := next(recordings)).chunks:
                        codes.append(chunk)
                        digest.update(chunk.tobytes())
                row |= {"start": 0, "length": computed.length, "channels": self._codec.channels}
                row |= {"codes_start": first, "codes_length": codes.length - first}
                row |= {"gain": computed.gain, "digest": digest.intdigest()}
                rows.append(row)
            codes.flush()
        job.write_receipt(rows)

"""Copies a store's recordings at several speeds, as Kaldi's speed perturbation does."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvdac.audio.decode import resampled
from hvdac.extraction.build import StoreBuild
from hvdac.extraction.tracks import RangeJob, ranges_of, rows_of, sources_digest
from hvdac.store.index import AUDIO_COLUMNS, COLUMNS
from hvdac.store.store import Store
from hvdac.store.writer import AudioWriter, new_hdf5
from hvdac.util.errors import UserError
from hvdac.util.files import fingerprint

_SPREAD = 4000  # to each side, of `_NORMAL`. So small a change keeps a voice the same person's
_NORMAL = 100_000
_READ = 1 << 20  # samples


class Perturber:
    """Writes so many `copies` of each recording of `source`, one of which is unchanged."""

    def __init__(self, source: Store, copies: int) -> None:
        source.require_audio()
        if "copies" in source.header.get("request", {}):
            raise UserError(f"{source.path} is perturbed already. Give the store it was made from.")
        self._source, self._mel = source, (source.header["mel"] or {}).get("bands")
        steps = np.arange(copies) - copies // 2
        self._speeds: list[int] = (_NORMAL + steps * _SPREAD // (copies // 2)).tolist()

    def plan_store(self, out: Path) -> StoreBuild:
        header = self._source.header
        request = {key: header[key] for key in ("sample_rate", "channels", "groups", "codes")}
        request |= {"mel": self._mel, "copies": len(self._speeds)}
        request["sources"] = sources_digest(self._source)
        spans, key = enumerate(ranges_of(self._source)), fingerprint(request)
        return StoreBuild(out, request, [RangeJob(out, n, span, key) for n, span in spans])

    def write_shard(self, job: RangeJob) -> None:
        source, rows = self._source, []
        with new_hdf5(job.path) as file:
            writer = AudioWriter(file, source.sample_rate, self._mel)
            for number, row in rows_of(source, job.recordings, COLUMNS | AUDIO_COLUMNS):
                for speed in self._speeds:
                    pieces = resampled(self._pieces(number), speed, _NORMAL)
                    rows.append(_renamed(row, speed) | writer.add(pieces, row["channels"]))
            writer.flush()
        job.write_receipt(rows, mel_sums=writer.mel_sums.tolist())

    def _pieces(self, number: int) -> Iterator[np.ndarray]:
        """Yields a recording as [samples, channels]."""
        for start in range(0, self._source.shape(number)[1], _READ):
            piece = self._source.audio(number, start, start + _READ, mono=False)
            yield np.ascontiguousarray(piece.T)


def _renamed(row: dict[str, Any], speed: int) -> dict[str, Any]:
    """Gives a changed copy an id and a path of its own, since its times are not the file's."""
    if speed == _NORMAL:
        return row
    names = {key: f"sp{speed / _NORMAL:g}-{row[key]}" for key in ("id", "path")}
    offset = row["offset"] * _NORMAL / speed
    return row | names | {"offset": offset} | dict.fromkeys(AUDIO_COLUMNS, 0)

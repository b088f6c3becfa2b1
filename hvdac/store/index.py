"""Writes a store's index, a batch of recordings at a time."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import h5py
import numpy as np

from hvdac.corpus.notes import Note
from hvdac.corpus.recipe import printable
from hvdac.store.store import PLACES_PER_CHUNK, Store
from hvdac.store.writer import Column

_TEXT = h5py.string_dtype()
# What describes a recording, and so follows it into a token store.
COLUMNS = {
    "id": _TEXT,
    "path": _TEXT,
    "text": _TEXT,
    "metadata": _TEXT,
    "group": np.int32,
    "shard": np.int32,
    "start": np.int64,
    "length": np.int64,
    "channels": np.int16,
    "loudness": np.float32,
    "offset": np.float64,
    "channel": np.int16,
    "source_rate": np.int32,
    "source_channels": np.int16,
}
AUDIO_COLUMNS = {"file_key": np.uint64, "file_stamp": np.uint64, "file_digest": np.uint64}
_MEL_COLUMNS = {"mel_start": np.int64, "mel_length": np.int64}
_CODES_COLUMNS = {"codes_start": np.int64, "codes_length": np.int64, "gain": np.float32}
_PLACE = "shard", "start", "length", "channels"
NOTES = "skipped", "warnings"

Span = list[int]  # consecutive recordings of one group: [group, first, count, samples]


class IndexWriter:
    """Fills an index, and gathers what the header says about it."""

    def __init__(self, file: h5py.File, *, mel: bool, codes: bool) -> None:
        self.kinds: dict[str, Any] = COLUMNS | (_CODES_COLUMNS if codes else AUDIO_COLUMNS)
        if mel:
            self.kinds |= _MEL_COLUMNS
        self._columns = {name: Column(file, name, kind, 1024) for name, kind in self.kinds.items()}
        for name in (f"{kind}/{part}" for kind in NOTES for part in Note._fields):
            self._columns[name] = Column(file, name, _TEXT, 1024)
        # These columns again, side by side, so that one read finds a recording's audio.
        self._places = Column(file, "places", np.int64, PLACES_PER_CHUNK, len(_PLACE))
        self.spans: list[Span] = []
        self.metadata_names: dict[str, None] = {}  # a set that keeps its order
        self.mel_frames = 0

    def add(self, batch: Mapping[str, Any]) -> None:
        """Appends recordings, given as a sequence of values for each column."""
        self._extend_spans(np.asarray(batch["group"]), np.asarray(batch["length"]))
        self._places.append(np.stack([batch[name] for name in _PLACE], axis=1))
        self.mel_frames += int(np.sum(batch.get("mel_length", 0)))
        for row in dict.fromkeys(batch.get("metadata", ())):
            self.metadata_names |= dict.fromkeys(json.loads(row))
        for name, values in batch.items():
            is_text = self.kinds[name] is _TEXT
            self._columns[name].append(list(map(printable, values)) if is_text else values)

    def add_notes(self, table: str, notes: Iterable[Note]) -> None:
        """Appends to the table of skipped files or of warnings."""
        for part, values in zip(Note._fields, zip(*notes, strict=True), strict=False):
            self._columns[f"{table}/{part}"].append(list(map(printable, values)))

    def flush(self) -> None:
        for column in (*self._columns.values(), self._places):
            column.flush()

    def _extend_spans(self, groups: np.ndarray, lengths: np.ndarray) -> None:
        """Adds recordings, given by their group numbers and lengths, to the end of `spans`."""
        spans, cuts = self.spans, [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(groups)]
        for start, stop in itertools.pairwise(cuts if len(groups) else []):
            if not spans or spans[-1][0] != groups[start]:
                first = spans[-1][1] + spans[-1][2] if spans else 0
                spans.append([int(groups[start]), first, 0, 0])
            spans[-1][2] += stop - start
            spans[-1][3] += int(lengths[start:stop].sum())


def notes_of(store: Store, table: str) -> list[Note]:
    """Returns the table of skipped files or of warnings."""
    return list(map(Note, *(store.column(f"{table}/{part}") for part in Note._fields)))

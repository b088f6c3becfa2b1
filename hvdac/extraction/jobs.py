"""The unit of work that builds a store: one shard, and the receipt that says that it is whole."""

import itertools
import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdac.corpus.notes import Note
from hvdac.store.chunks import locate_chunk_map
from hvdac.store.folder import UNFINISHED, file_problem, shard_name
from hvdac.util.files import atomic, checksum

_END = "end"  # the last line of a receipt
_EMPTY_RECEIPT = {"notes": [], "counts": {}, "mel_sums": 0}


@dataclass(frozen=True)
class ShardJob:
    """The work of writing one shard. It counts as done once its receipt is written.

    A receipt's first line is a JSON summary, and each further line is a row of the index.
    """

    store: Path
    number: int

    @property
    def path(self) -> Path:
        return self.store / shard_name(self.number)

    @property
    def receipt(self) -> Path:
        return self.store / UNFINISHED / f"{self.number:05}.json"

    def renumbered(self, offset: int) -> "ShardJob":
        return replace(self, number=self.number + offset)

    def key(self) -> str:
        """Returns a digest of everything that decides the shard's contents."""
        raise NotImplementedError

    def write_receipt(self, rows: Iterable[dict[str, Any]], **more: Any) -> None:
        """Records the finished shard's checksum and rows, and `more` in the summary."""
        summary = {"key": self.key(), "file": file_facts(self.path)} | _EMPTY_RECEIPT | more
        with atomic(self.receipt) as temporary, temporary.open("w") as file:
            lines = itertools.chain([summary], rows, [_END])
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def is_done(self) -> bool:
        """Tells whether this very job has been finished, and its file is still there."""
        if not self._has_whole_receipt() or (summary := self.summary())["key"] != self.key():
            return False
        return not file_problem(self.store, self.path.name, summary["file"], False)

    def _has_whole_receipt(self) -> bool:
        try:
            with self.receipt.open() as file:
                return list(deque(map(json.loads, file), maxlen=1)) == [_END]
        except (FileNotFoundError, ValueError):
            return False

    def summary(self) -> dict[str, Any]:
        with self.receipt.open() as file:
            return dict(json.loads(file.readline()))

    def notes(self) -> list[Note]:
        return [Note(*one) for one in self.summary()["notes"]]

    def rows(self) -> Iterator[dict[str, Any]]:
        with self.receipt.open() as file:
            rows = map(json.loads, itertools.islice(file, 1, None))
            yield from (row for row in rows if row != _END)


def file_facts(path: Path) -> dict[str, Any]:
    """Returns what the header says about one of the store's files."""
    size = path.stat().st_size
    return {"bytes": size, "checksum": checksum(path), "chunk_map": locate_chunk_map(path)}

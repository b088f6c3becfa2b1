"""Reads rows of JSON, as NeMo, WeNet, AudioCraft, SpeechBrain and GigaSpeech write them."""

import re
from collections.abc import Iterator
from typing import Any

from hvdac.corpus.columns import Row, column_name
from hvdac.corpus.layouts.manifest import Manifest


def read(manifest: Manifest) -> Iterator[Row]:
    for line, cells in _flattened(manifest):
        if isinstance(wav := cells.get("wav"), dict) and "file" in wav:  # SpeechBrain's segment
            cells |= wav | {"wav": None}
        row = manifest.columns.row(cells, f"{manifest}, line {line}", line)
        if "shard_id" in cells:  # NeMo packs a file once, and numbers its further rows
            row = row._replace(path=re.sub(r"-sub\d+(?=\.\w+$)", "", row.path))
        yield row


def _flattened(manifest: Manifest) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row, or if it has no text but a list of `segments`, each of those."""
    for line, found in manifest.objects():
        cells = {column_name(name): cell for name, cell in found.items()}
        segments, has_text = cells.get("segments"), cells.keys() & manifest.columns.names["text"]
        is_nested = isinstance(segments, list) and all(type(one) is dict for one in segments)
        if has_text or not (segments and is_nested):
            yield line, cells
            continue
        shared = {
            name: cell for name, cell in cells.items() if name not in ("segments", "duration")
        }
        for segment in segments:
            yield line, shared | {column_name(name): cell for name, cell in segment.items()}

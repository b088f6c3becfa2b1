"""Reads rows of JSON, as NeMo, WeNet, AudioCraft, SpeechBrain and Hugging Face write them."""

import re
from collections.abc import Iterator

from hvdac.corpus.columns import Row, column_name
from hvdac.corpus.layouts.manifest import Manifest


def read(manifest: Manifest) -> Iterator[Row]:
    for line, found in manifest.objects():
        cells = {column_name(name): cell for name, cell in found.items()}
        if isinstance(wav := cells.get("wav"), dict) and "file" in wav:  # SpeechBrain's segment
            cells |= wav | {"wav": None}
        row = manifest.columns.row(cells, f"{manifest}, line {line}", line)
        if "shard_id" in cells:  # NeMo packs a file once, and numbers its further rows
            row = row._replace(path=re.sub(r"-sub\d+(?=\.\w+$)", "", row.path))
        yield row

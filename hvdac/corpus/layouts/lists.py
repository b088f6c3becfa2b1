"""Reads lists of files: one path on each line, or fairseq's with their root and transcripts."""

import os
from collections.abc import Iterator

from hvdac.corpus.columns import Row
from hvdac.corpus.entries import AUDIO, suffix_of
from hvdac.corpus.layouts.delimited import cells_of
from hvdac.corpus.layouts.manifest import Manifest, unquoted
from hvdac.util.errors import UserError


def read_plain(manifest: Manifest) -> Iterator[Row]:
    return (Row(unquoted(line), number) for number, line in manifest.filled())


def is_fairseqs(manifest: Manifest) -> bool:
    rows = [line for _, line in manifest.top if not line.startswith("#")]
    if len(rows) < 2 or "\t" in rows[0] or suffix_of(rows[0]) in AUDIO:
        return False
    cells = cells_of(rows[1], "\t")
    return len(cells) == 2 and suffix_of(cells[0].strip()) in AUDIO


def read_fairseqs(manifest: Manifest) -> Iterator[Row]:
    """Reads a root folder, and then PATH<tab>SAMPLES. Transcripts are in NAME.wrd, line by line."""
    rows = manifest.filled()
    root = unquoted(next(rows)[1])
    words = manifest.beside(f"{os.path.splitext(manifest.file.name)[0]}.wrd")
    texts = (line for _, line in words.lines()) if words else None
    mismatch = UserError(
        f"{words} and {manifest} differ in length. Give each file one line of text."
    )
    for number, line in rows:
        path, *count = cells_of(line, "\t")
        if len(count) > 1:
            raise UserError(
                f"{manifest}, line {number}: write a path, a tab and a number of samples, as "
                "fairseq does, or give the table a header with a `path` column."
            )
        if (text := next(texts, None) if texts else "") is None:
            raise mismatch
        yield Row(os.path.join(root, path.strip()), number, {"text": text} if texts else {})
    if texts and any(line.strip() for line in texts):
        raise mismatch

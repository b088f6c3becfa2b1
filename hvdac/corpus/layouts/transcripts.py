"""Reads lines of an id and its text, as LibriSpeech, LibriTTS, MLS and AISHELL have them."""

import re
from collections.abc import Iterator

from hvdac.corpus.columns import Row
from hvdac.corpus.layouts.manifest import Manifest

_SPEAKER_AND_CHAPTER = re.compile(r"(\d+)[-_](\d+)[-_][\d_]+")


def is_librispeechs(manifest: Manifest) -> bool:
    return manifest.file.name.lower().endswith((".trans.txt", ".trans.tsv"))


def matches(manifest: Manifest) -> bool:
    """Tells whether a file that was found in a folder is named for transcripts."""
    return bool(manifest.source.files and re.search("transcri|prompts", manifest.file.name, re.I))


def read(manifest: Manifest) -> Iterator[Row]:
    suffix = ".flac" if manifest.file.name.lower().endswith(".trans.txt") else ""
    for number, line in manifest.filled():
        key, *text = line.split(maxsplit=1)
        cells = {"text": "".join(text).rpartition("\t")[2]}  # LibriTTS has the raw text first
        if found := _SPEAKER_AND_CHAPTER.fullmatch(key):
            cells |= {"speaker": found[1], "chapter": found[2]}
        yield Row(key + suffix, number, cells)

"""The layouts that hvdac reads. A new one is a module in this folder and a row in `LAYOUTS`."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hvdac.corpus.columns import Row
from hvdac.corpus.entries import is_archive
from hvdac.corpus.layouts import (
    delimited,
    kaldi,
    lhotse,
    lists,
    objects,
    parquet,
    pipes,
    transcripts,
)
from hvdac.corpus.layouts.manifest import Manifest


class Layout(NamedTuple):
    """A way in which manifests label audio."""

    name: str
    matches: Callable[[Manifest], object]
    read: Callable[[Manifest], Iterator[Row]]
    may_list_events: bool = False  # as DCASE's tables do, whose times are not meant to cut


# The first that matches reads a manifest. Where two manifests label one file, the earlier wins.
LAYOUTS = (
    Layout("Parquet", lambda one: is_archive(one.file.name), parquet.read),
    Layout("Kaldi", lambda one: ".scp" in one.file.name.lower(), kaldi.read),
    Layout("LibriSpeech", transcripts.is_librispeechs, transcripts.read),
    Layout("Lhotse's cuts", lhotse.has_cuts, lhotse.read_cuts),
    Layout("Lhotse's recordings", lhotse.is_half_of_a_pair, lhotse.read_pair),
    Layout("JSON", lambda one: one.is_json, objects.read),
    Layout("a table", delimited.header_of, delimited.read, may_list_events=True),
    Layout("a table with bars", pipes.matches, pipes.read),
    Layout("fairseq", lists.is_fairseqs, lists.read_fairseqs),
    Layout("transcripts", transcripts.matches, transcripts.read),
    Layout("a list", lambda one: True, lists.read_plain),
)

# A tar's name, and where its own manifest may be: Lhotse's Shar, and NeMo's tarred datasets.
_OF_A_TAR = {
    r"recording\.(\d+)\.tar": (r"cuts.\1.jsonl.gz", r"cuts.\1.jsonl"),
    r"audio_(\d+)\.tar": (r"sharded_manifests/manifest_\1.json",),
}
NEMOS_OF_ALL_TARS = "tarred_audio_manifest.json"  # which only repeats those


def layout_of(manifest: Manifest) -> Layout:
    return next(layout for layout in LAYOUTS if layout.matches(manifest))


def own_manifests(archive: str) -> Iterator[str]:
    """Yields the paths at which the manifest of this archive alone may be."""
    folder, _, name = archive.rpartition("/")
    for pattern, places in _OF_A_TAR.items():
        if found := re.fullmatch(pattern, name):
            yield from (f"{folder}/{found.expand(place)}" for place in places)

"""`Entry`, an item of a listed corpus, and what the names of files say about them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

# A name only says what to expect. A file that claims to be audio and is not gets reported, a
# document or picture is passed over unopened, and anything else is tried.
AUDIO = frozenset(
    ".aac .ac3 .aif .aifc .aiff .alac .amr .ape .au .caf .dff .dsf .flac .g722 .gsm .m4a .m4b .mka "
    ".mp2 .mp3 .mpc .oga .ogg .opus .pcm .raw .rf64 .sph .tta .w64 .wav .wave .wma .wv".split()
)
VIDEO = frozenset(".avi .mkv .mov .mp4 .webm".split())
MANIFESTS = frozenset(".csv .gz .json .jsonl .list .lst .scp .tsv .txt".split())
CLUTTER = MANIFESTS | frozenset(
    ".7z .asd .bmp .bz2 .cue .db .gif .h5 .htm .html .ini .jpeg .jpg .lab .log .m3u .m3u8 .md .mid "
    ".npy .pdf .pls .png .pt .pth .py .rar .safetensors .sh .tar .textgrid .tgz .webp .xml .xz "
    ".yaml .yml .zip".split()
)
_ARCHIVE = re.compile(r"\.(tar(\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz|zip|parquet)$", re.IGNORECASE)


class Entry(NamedTuple):
    """A whole file, a segment of one if `offset` is set, or an archive of recordings."""

    id: str
    path: str
    name: str  # the file's path from its source, which stays the same when the corpus moves
    group: str
    source: str
    size: int  # with `modified`, this tells that a file has changed; it is -1 for a missing file
    modified: int
    claimed: bool = True  # whether a manifest or its extension says that it is audio
    text: str = ""
    offset: float | None = None
    duration: float | None = None
    metadata: str = "{}"  # the corpus's other columns, as JSON
    channel: int | None = None  # the only one to read
    is_nemo: bool = False  # NeMo reads `duration` seconds even if there is no offset
    problem: str | None = None  # why it has to be skipped
    is_archive: bool = False
    take: int | None = None  # how many of an archive's recordings to read, under a limit

    @property
    def key(self) -> int:
        return file_key(self.group, self.source, self.path)


def file_key(group: str, source: str, path: str) -> int:
    """Returns the number by which an append recognises a file that a store already has."""
    return xxhash.xxh3_64_intdigest(json.dumps([group, source, path]).encode())


def file_stamps(entries: Iterable[Entry]) -> dict[int, int]:
    """Returns, by each file's key, a number that changes with the file or with its entries.

    It stays the same when the corpus moves, if the file keeps its modification time.
    """
    stamps: defaultdict[int, int] = defaultdict(int)
    for entry in entries:
        key, facts = entry.key, json.dumps(entry._replace(path="", source=""))
        stamps[key] = (stamps[key] + xxhash.xxh3_64_intdigest(facts.encode())) % 2**64
    return dict(stamps)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_archive(name: str) -> bool:
    """Tells whether this is the name of a tar, zip or Parquet file."""
    return bool(_ARCHIVE.search(name))

"""`Entry`, an item of a listed corpus, and what the names of files say about them."""

import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from hvdac.corpus.sources.files import File, Place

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
_ARCHIVE = re.compile(r"\.(tar(\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz|zip|parquet|arrow)$", re.IGNORECASE)


class Entry(NamedTuple):
    """A whole file, a segment of one if `offset` is set, or an archive of recordings."""

    id: str
    path: str
    name: str  # the file's path from its source, which stays the same when the corpus moves
    group: str
    source: str
    size: int  # which is -1 for a missing file
    modified: int
    claimed: bool = True  # whether a manifest or its extension says that it is audio
    text: str = ""
    offset: float | None = None
    duration: float | None = None
    metadata: str = "{}"  # the corpus's other columns, as JSON
    channel: int | None = None  # the only one to read
    ends_at_duration: bool = False  # even though it has no offset
    problem: str | None = None  # why it has to be skipped
    is_archive: bool = False
    # Stores keep a fingerprint of the fields above, so a new field goes below.
    place: Place | None = None
    origin: str = ""  # names the recording that it was cut from, if its `name` does not
    is_clip: bool = False  # the file is already cut, and the times refer to its origin
    labels: tuple[File, ...] = ()  # the manifests beside an archive
    within: "Entry | None" = None  # its archive
    is_stored: bool = False  # an append only has to check that its samples are the same

    @property
    def file(self) -> File:
        return File(self.path, self.size, self.modified, self.place)

    @property
    def key(self) -> int:
        return self.within.key if self.within else file_key(self.group, self.source, self.path)

    @property
    def stamp(self) -> int:
        """A number that changes when the file, or its archive, is written."""
        whole = self.within or self
        return xxhash.xxh3_64_intdigest(b"%d %d" % (whole.size, whole.modified))


def file_key(group: str, source: str, path: str) -> int:
    """Returns the number by which an append knows from which source a file was stored."""
    return xxhash.xxh3_64_intdigest(json.dumps([group, source, path]).encode())


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_archive(name: str) -> bool:
    """Tells whether this is the name of a tar, zip, Parquet or Arrow file."""
    return bool(_ARCHIVE.search(name))


def with_parents(path: str) -> Iterator[str]:
    """Yields a path and its parents, among which is the archive that a member is in."""
    while path:
        yield path
        path = path.rpartition("/")[0]

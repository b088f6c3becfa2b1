"""Lists a recipe's recordings, without decoding any."""

import hashlib
import itertools
import os
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hvdac.data.manifests import Listed, read_manifest
from hvdac.data.recipe import Recipe
from hvdac.util.errors import UserError

MAX_RECORDINGS = 10_000_000

# A name only says what to expect: a file that claims to be audio and is not gets reported, a
# document or picture is passed over unopened, and anything else is tried.
_AUDIO = frozenset(
    ".aac .ac3 .aif .aifc .aiff .alac .amr .ape .au .caf .dff .dsf .flac .g722 .gsm .m4a .m4b .mka "
    ".mp2 .mp3 .mpc .oga .ogg .opus .pcm .raw .rf64 .sph .tta .w64 .wav .wave .wma .wv".split()
)
_MANIFESTS = frozenset(".csv .gz .json .jsonl .list .lst .scp .tsv .txt".split())
_CLUTTER = _MANIFESTS | frozenset(
    ".7z .asd .bmp .bz2 .cue .db .gif .h5 .htm .html .ini .jpeg .jpg .lab .log .m3u .m3u8 .md .mid "
    ".npy .pdf .pls .png .pt .pth .py .rar .safetensors .sh .tar .textgrid .tgz .webp .xml .xz "
    ".yaml .yml .zip".split()
)


class Entry(NamedTuple):
    """A recording to extract: a whole file, or a segment of one if `offset` is set."""

    id: str
    path: str
    name: str  # the file's path from its source, which stays the same when the corpus moves
    group: str
    source: str
    size: int  # with `modified`, tells that a file has changed; -1 if it is missing
    modified: int
    claimed: bool = True  # whether a manifest or its extension says that it is audio
    text: str = ""
    offset: float | None = None
    duration: float | None = None


def list_corpus(recipe: Recipe, root: Path) -> list[Entry]:
    """Every recording, in an order that the sources alone fix. Sources are relative to `root`."""
    listings = []
    room = MAX_RECORDINGS
    for name, group in recipe.groups.items():
        for source in group.sources:
            path = Path(os.path.abspath(root / os.path.expanduser(source)))
            listings.append(_list_source(path, name, recipe.limit or room + 1))
            room -= len(listings[-1])
            if room < 0:
                raise UserError(
                    f"With {path}, the corpus passes a store's limit of {MAX_RECORDINGS:,} "
                    "recordings. Extract it as several stores, and give each to --train."
                )
    if recipe.limit:  # in turns, so that a trial has some of every source
        turns = sorted((turn, i) for i, found in enumerate(listings) for turn in range(len(found)))
        taken = [i for _, i in turns[: recipe.limit]]
        listings = [found[: taken.count(i)] for i, found in enumerate(listings)]
    return list(itertools.chain.from_iterable(listings))


def is_held_out(entry: Entry, fraction: float) -> bool:
    """By the file's name: its segments stay together, and new files move no old one."""
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", entry.name))).digest()
    return int.from_bytes(digest[:8], "big") < fraction * 2**64


def _list_source(source: Path, group: str, most: int) -> list[Entry]:
    if (source / "wav.scp").is_file():  # a Kaldi folder
        source /= "wav.scp"
    if source.is_dir():
        entries = list(itertools.islice(_from_folder(source, group), most))
        if not entries:
            raise UserError(f"{source} holds no audio files. Check the path.")
        return entries
    if not source.is_file():
        raise UserError(f"{source} does not exist. Give a folder, an audio file or a manifest.")
    if not _is_manifest(source):
        return [Entry(source.name, str(source), source.name, group, str(source), *_stat(source))]
    rows = list(itertools.islice(read_manifest(source), most))
    if not rows:
        raise UserError(f"{source} lists no recordings. Add some, or leave it out.")
    entries = [_from_row(row, source, group) for row in rows]
    if all(entry.size < 0 for entry in entries):
        raise UserError(
            f"{source}, line {rows[0].line}: {entries[0].path} does not exist, nor does any other "
            "file listed. Paths are relative to the manifest, and a table needs a `path` column."
        )
    if any(entry.offset for entry in entries):  # in the order that decodes each file once
        files = {path: i for i, path in enumerate(dict.fromkeys(e.path for e in entries))}
        entries.sort(key=lambda entry: (files[entry.path], entry.offset or 0))
    return entries


def _is_manifest(file: Path) -> bool:
    if file.suffix.lower() in _AUDIO | _MANIFESTS:
        return file.suffix.lower() in _MANIFESTS
    with file.open("rb") as handle:
        head = handle.read(4096)
    return b"\0" not in head or head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b"))


def _from_folder(source: Path, group: str) -> Iterator[Entry]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Mend it, or move it out.")

    origin = str(source)
    seen = {os.path.realpath(source)}
    for folder, children, files in os.walk(source, onerror=refuse, followlinks=True):
        kept = []
        for child in sorted(children):
            real = os.path.realpath(os.path.join(folder, child))
            if child.startswith(".") or child == "__MACOSX":
                continue
            # A link to a parent would bring in the source's neighbours, and then loop.
            if real not in seen and not source.resolve().is_relative_to(real):
                seen.add(real)
                kept.append(child)
        children[:] = kept
        for file in sorted(files):
            suffix = os.path.splitext(file)[1].lower()
            if not file.startswith(".") and suffix not in _CLUTTER:
                path = os.path.join(folder, file)
                name = path[len(origin) :].lstrip("/")
                yield Entry(name, path, name, group, origin, *_stat(path), suffix in _AUDIO)


def _from_row(row: Listed, manifest: Path, group: str) -> Entry:
    folder = str(manifest.parent)
    for path in _spellings(row.path, folder):
        size, modified = _stat(path)
        if size >= 0:
            break
    else:
        path = os.path.join(folder, row.path)
    name = os.path.normpath(path.removeprefix(os.path.join(folder, "")))
    key = row.id or (name if row.offset is None else f"{name}@{row.offset:.3f}")
    segment = row.text, row.offset, row.duration
    return Entry(key, path, name, group, str(manifest), size, modified, True, *segment)


def _spellings(listed: str, folder: str) -> Iterator[str]:
    """Where a listed file may be: Windows has its own slashes, and macOS its own accents."""
    yield os.path.join(folder, listed)
    yield os.path.join(folder, "clips", listed)  # Common Voice
    listed = os.path.expanduser(listed.replace("\\", "/"))
    yield os.path.join(folder, unicodedata.normalize("NFC", listed))
    yield os.path.join(folder, unicodedata.normalize("NFD", listed))


def _stat(path: str | Path) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return -1, 0
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else (-1, 0)

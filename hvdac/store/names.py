"""Names a WAV file after each of a store's recordings."""

import posixpath
import re
from collections.abc import Sequence

from hvdac.corpus.entries import AUDIO, VIDEO
from hvdac.util.outputs import Names

# In bytes. File systems take 255 for a name and 4,096 for a path, with the folder's and a suffix.
_LONGEST_NAME, _LONGEST_PATH = 200, 1000


def file_names(ids: Sequence[str], paths: Sequence[str]) -> tuple[list[str], list[int]]:
    """Returns a distinct, relative name for each id, and the numbers of those that are renamed.

    An id's own name is the id with `.wav` for its extension. `paths` are the recordings' sources.
    """
    own = [f"{_without_extension(*pair)}.wav" for pair in zip(ids, paths, strict=True)]
    safe = [_safe(name.removesuffix(".wav")) for name in own]
    names, taken, left = [f"{stem}.wav" for stem in safe], Names(), []
    # A name never goes to another id than its own, and a file gives way to a folder.
    for number in sorted(range(len(ids)), key=lambda n: (names[n] != own[n], -own[n].count("/"))):
        if not taken.take(names[number]):
            left.append(number)
    for number in sorted(left):
        stem, count = safe[number], number
        while not taken.take(name := f"{stem}-{count}.wav"):
            stem, count = _cut(stem.replace("/", "_"), _LONGEST_NAME), count + len(ids)
        names[number] = name
    return names, [number for number, name in enumerate(names) if name != own[number]]


def _without_extension(text: str, path: str) -> str:
    """Drops an extension of audio, or the source's own. That of `spk.john` is neither."""
    stem, suffix = posixpath.splitext(text)
    return stem if suffix.lower() in AUDIO | VIDEO or (suffix and path.endswith(suffix)) else text


def _safe(stem: str) -> str:
    """Returns a path that stays within its folder, is not hidden, and is not too long."""
    parts = (part.lstrip(".") for part in re.sub(r"[\x00-\x1f\ud800-\udfff]", "_", stem).split("/"))
    path = "/".join(_cut(part, _LONGEST_NAME) for part in parts if part) or "unnamed"
    is_too_long = len(path.encode()) > _LONGEST_PATH
    return _cut(path.replace("/", "_"), _LONGEST_NAME) if is_too_long else path


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")

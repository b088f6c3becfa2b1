"""Finds a corpus's files on disk, and tells a missing file from a passing fault."""

import itertools
import os
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from hvdac.util.errors import UserError
from hvdac.util.files import raise_if_passing


def walk(source: Path) -> Iterator[str]:
    """Yields the files under a folder, following links, and passing over hidden ones."""

    def refuse(error: OSError) -> None:
        raise_if_passing(error.filename, error)
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Mend it, or move it out.")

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
        yield from (os.path.join(folder, file) for file in sorted(files) if file[0] != ".")


def spellings(listed: str, folder: str, other_roots: list[str]) -> Iterator[tuple[str, str]]:
    """Yields where a listed file may be, after the folder that its name would start from.

    Windows has its own slashes, and macOS its own accents.
    """
    yield folder, os.path.join(folder, listed)
    yield folder, os.path.join(folder, "clips", listed)  # Common Voice
    tidy = os.path.expanduser(listed.replace("\\", "/"))
    places = [(folder, ""), (folder, "wavs"), *((root, "") for root in other_roots)]  # LJSpeech
    forms = unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)
    for (root, below), form in itertools.product(places, forms):
        yield root, os.path.join(root, below, form)


def total_size(paths: list[str]) -> int:
    return sum(size_and_time(path)[0] for path in paths)


def size_and_time(path: str) -> tuple[int, int]:
    """Returns a file's size and modification time, or (-1, 0) if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        raise_if_passing(Path(path), error)
        return -1, 0
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else (-1, 0)

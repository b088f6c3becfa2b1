"""Finds the file that a row of a manifest names."""

import filecmp
import functools
import itertools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hvdac.corpus.entries import AUDIO, CLUTTER, VIDEO, suffix_of
from hvdac.corpus.sources.files import File, Source

_PLACEHOLDER = re.compile(r"(\$\w+|\{\w+\})/")  # SpeechBrain's, for the corpus's folder

Located = tuple[str, File]  # with the folder that its name starts from


class Locator:
    """Looks in a source, and on a disk also under `roots`."""

    def __init__(self, source: Source, roots: Sequence[str]) -> None:
        self._source, self._roots = source, roots if source.is_on_disk else []
        self.by_path = functools.lru_cache(1)(self._by_path)  # a file's segments come together

    def _by_path(self, listed: str, folder: str) -> Located | None:
        """Returns the file that a manifest in `folder` lists, or the source's own copy of it."""
        for root, path in self._spellings(listed, folder) if listed else ():
            if file := self._source.find(path):
                is_outside = not file.path.startswith(f"{self._source.path}/")
                own = self.by_name(listed, folder) if is_outside and self._source.files else None
                return own if own and _are_copies(own[1], file) else (root, file)
        return None

    def by_name(self, listed: str, folder: str) -> Located | None:
        """Returns the source's only file that fits an id, or a path from where the corpus once was.

        Its extension may differ, since corpora get converted.
        """
        wanted = _bare(posixpath.normpath(listed.replace("\\", "/")))

        def fits(own: str) -> bool:
            below = posixpath.relpath(own, folder).lstrip("./")  # from the folder that has both
            return own.endswith(f"/{wanted}") or wanted.endswith(f"/{below}")

        named = self._by_stem.get(posixpath.basename(wanted), ())
        found = [file for file in named if fits(_bare(file.path))]
        found = [file for file in found if suffix_of(file.path) == suffix_of(listed)] or found
        return (self._source.path, found[0]) if len(found) == 1 else None

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[File]]:
        stems = defaultdict(list)
        for file in self._source.files:
            if suffix_of(file.path) not in CLUTTER:
                stems[_bare(file.name)].append(file)
        return stems

    def _spellings(self, listed: str, folder: str) -> Iterator[tuple[str, str]]:
        """Yields where a file may be. Windows has its own slashes, and macOS its own accents."""
        yield folder, os.path.join(folder, listed)
        yield folder, os.path.join(folder, "clips", listed)  # Common Voice
        tidy = os.path.expanduser(listed.replace("\\", "/"))
        tidy = tidy[found.end() :] if (found := _PLACEHOLDER.match(tidy)) else tidy
        places = [(folder, ""), (folder, "wavs"), *((root, "") for root in self._roots)]  # LJSpeech
        forms = unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)
        for (root, below), form in itertools.product(places, forms):
            yield root, os.path.join(root, below, form)


def _are_copies(one: File, other: File) -> bool:
    with suppress(OSError):
        return filecmp.cmp(one.path, other.path)
    return False


def _bare(path: str) -> str:
    """Drops an extension of audio, and spells accents in one way."""
    stem, suffix = posixpath.splitext(path)
    return unicodedata.normalize("NFC", stem if suffix.lower() in AUDIO | VIDEO else path)

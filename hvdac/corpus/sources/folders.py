"""Lists a folder, on a disk or in object storage."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hvdac.corpus.sources.files import CHUNK, File, Source, file_at, is_hidden
from hvdac.util.credentials import masked
from hvdac.util.errors import UserError
from hvdac.util.files import raise_if_passing
from hvdac.util.remote import Remote, is_url


def located(address: str) -> tuple[Source, File | None]:
    """Returns the source at a path or URL. If that names a file, returns its surroundings too."""
    if is_url(address):
        _remote.cache_clear()  # the credentials may have changed
        url = address.rstrip("/")
        if (source := _objects(url)).files:
            return source, None
        source = _objects(url.rpartition("/")[0]) if url.count("/") > 2 else source
        return source, source.find(masked(url)) or File(masked(url))
    if os.path.isdir(address):
        return Source(address, map(file_at, _walk(Path(address))), is_on_disk=True), None
    return Source(os.path.dirname(address), [], is_on_disk=True), file_at(address)


def _walk(source: Path) -> Iterator[str]:
    """Yields the files under a folder, following links, and passing over hidden ones."""

    def refuse(error: OSError) -> None:
        raise_if_passing(error.filename, error)
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Mend it, or move it out.")

    seen = {os.path.realpath(source)}
    for folder, children, files in os.walk(source, onerror=refuse, followlinks=True):
        kept = []
        for child in sorted(child for child in children if not is_hidden(child)):
            real = os.path.realpath(os.path.join(folder, child))
            # A link to a parent would bring in the source's neighbours, and then loop.
            if real not in seen and not source.resolve().is_relative_to(real):
                seen.add(real)
                kept.append(child)
        children[:] = kept
        yield from (os.path.join(folder, file) for file in files if file[0] != ".")


_remote = functools.cache(Remote)


class _Object(NamedTuple):
    url: str
    name: str

    def chunks(self) -> Iterator[bytes]:
        return _remote(self.url).chunks(self.name, CHUNK)


def _objects(url: str) -> Source:
    shown = masked(url)  # since paths are stored
    files = (
        File(f"{shown}/{name}", size, modified, _Object(url, name))
        for name, size, modified in _remote(url).walk()
        if not is_hidden(name)
    )
    return Source(shown, files, is_on_disk=False)

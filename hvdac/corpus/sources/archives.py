"""Lists the members of a tar or zip, so that each can be read alone.

A compressed tar can only be read in order, so it is decompressed once, into a temporary file. A
member's name is only ever text: it is never opened, and a symbolic link is never followed.
"""

import bz2
import gzip
import lzma
import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.corpus.sources.files import (
    CHUNK,
    File,
    Nowhere,
    Place,
    Slice,
    Unreadable,
    explaining,
    is_hidden,
    on_disk,
    spooled,
)
from hvdac.util.files import LFS_POINTER, is_lfs_pointer

_MAX_ZERO_BLOCKS = 21  # tar ends with two, and pads them to a multiple of 20
_ZIP_END_BYTES = 22
_ZIP_HEADER = struct.Struct("<4s22xHH")  # a signature, and the lengths of the name and the extras
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# RuntimeError is zipfile's for a compression that it does not know.
_FAULTS = (
    RuntimeError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)

Member = tuple[str, int, Place]  # a name and a size


def members(archive: File, scratch: Path) -> tuple[list[File], str | None]:
    """Returns the files in the order in which they lie, and what is wrong with the archive."""
    found: list[Member] = []
    problem = None
    try:
        _list(archive, scratch, found)
    except Unreadable as error:
        problem = f"it cannot be read: {error}"
        if found:
            problem = f"what follows {found[-1][0]} cannot be read: {error}; what precedes is kept"
    named = ((name.replace("\\", "/").removeprefix("./"), size, at) for name, size, at in found)
    return [
        File(f"{archive.path}/{name}", size, archive.modified, place)
        for name, size, place in named
        if not is_hidden(name)
    ], problem


def sample_key(path: str) -> str:
    """Returns WebDataset's key, which a sample's files share: the name up to its first dot."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _list(archive: File, scratch: Path, found: list[Member]) -> None:
    """Adds to `found` the members that can be trusted, and then raises if there is any damage."""
    path = on_disk(archive, scratch)
    with explaining(path), open(path, "rb") as file:
        head = file.read(64)
    if is_lfs_pointer(head):
        raise Unreadable(LFS_POINTER)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        found += _zip_members(path)
        return
    opener = next((one for start, one in _DECOMPRESSORS.items() if head.startswith(start)), None)
    fault = None
    if opener:
        path, fault = spooled(f"{archive.path}, unpacked", _decompressed(path, opener), scratch)
    try:
        found += _tar_members(path)
    except Unreadable as error:
        # A decompressor gives nonsense for a while before anything notices.
        is_garbled = opener and not (fault and isinstance(fault.__cause__, EOFError))
        last = found[-1][2] if found else None
        if is_garbled or (
            isinstance(last, Slice) and last.start + last.size > os.stat(path).st_size
        ):
            key = sample_key(found[-1][0]) if found else None
            while found and sample_key(found[-1][0]) == key:
                found.pop()
        raise fault or error from None
    if fault and not isinstance(fault.__cause__, EOFError):  # which member is wrong is unknown
        found.clear()
        raise Unreadable(f"its checksum fails ({fault}), so any of its audio may be wrong")
    if fault:
        raise fault


def _decompressed(path: str, opener: Callable[[Any], Any]) -> Iterator[bytes]:
    with explaining(path, *_FAULTS), opener(path) as file:
        while chunk := file.read1(1 << 20):  # `read` would lose what precedes a fault
            yield chunk


class _Zipped(NamedTuple):
    """A zip's member, which is read without the list of all members."""

    holder: str
    start: int
    facts: dict[str, Any]  # the attributes of its `ZipInfo` that reading needs

    def chunks(self) -> Iterator[bytes]:
        info = zipfile.ZipInfo()
        for name, value in self.facts.items():
            setattr(info, name, value)
        with explaining(self.holder, *_FAULTS), open(self.holder, "rb") as file:
            file.seek(self.start)
            signature, *lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            if signature != b"PK\x03\x04":
                raise Unreadable("its header is damaged")
            file.seek(sum(lengths), os.SEEK_CUR)
            member = zipfile.ZipExtFile(file, "r", info)
            while chunk := member.read(CHUNK):  # which checks it at its end
                yield chunk


def _zip_members(path: str) -> Iterator[Member]:
    with explaining(path, *_FAULTS), open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise Unreadable(
                "the list of members at its end is missing or damaged; `zip -FF` may rescue them"
            ) from error
        file.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
        end = file.read(_ZIP_END_BYTES)
    needed = "filename", "compress_type", "compress_size", "file_size", "CRC"
    for one in archive.infolist():
        if not one.filename.endswith("/"):
            place = _Zipped(path, one.header_offset, {name: getattr(one, name) for name in needed})
            is_locked = one.flag_bits & 1
            yield one.filename, one.file_size, Nowhere("it is encrypted") if is_locked else place
    # zipfile stops without a word where a damaged list of members seems to end.
    count, stated = len(archive.infolist()), int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\x05\x06") and count < stated < 0xFFFF:  # which stands for more
        raise Unreadable(f"its list of members is damaged, and names {count} of {stated}")


class _StrictHeader(tarfile.TarInfo):
    """Raises at a damaged or missing header, which tarfile would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> "_StrictHeader":
        errors: Any = tarfile
        try:
            header = super().fromtarfile(archive)
        except errors.EOFHeaderError:  # a block of zeros
            archive.zero_blocks = getattr(archive, "zero_blocks", 0) + 1
            if archive.zero_blocks > _MAX_ZERO_BLOCKS:
                raise tarfile.ReadError(
                    "a part of it is all zeros, and longer than tar's padding"
                ) from None
            raise
        except (errors.EmptyHeaderError, errors.TruncatedHeaderError):
            if not getattr(archive, "zero_blocks", 0):
                raise tarfile.ReadError("it is cut short") from None
            raise errors.EmptyHeaderError from None
        except errors.InvalidHeaderError:
            raise tarfile.ReadError("a member's header is damaged, or it is not a tar") from None
        archive.zero_blocks = 0
        return header


def _tar_members(path: str) -> Iterator[Member]:
    slices: dict[str, Slice] = {}  # for hard links
    with explaining(path, *_FAULTS), open(path, "rb") as file:
        # `ignore_zeros` reads on through tars that were joined.
        archive: Any = tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader, ignore_zeros=True)
        while one := archive.next():
            archive.members.clear()  # or they would pile up
            if one.size < 0:
                raise Unreadable("a member's header is damaged")
            if one.isfile() and not one.issparse():
                slices[one.name] = Slice(path, one.offset_data, one.size)
                yield one.name, one.size, slices[one.name]
            elif one.islnk() and (target := slices.get(one.linkname)):
                yield one.name, target.size, target
            elif not one.isdir():
                yield one.name, 0, Nowhere("it is a link, a device or a sparse file")

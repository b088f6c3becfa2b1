"""Reads the members of tar and zip files in order, with nothing unpacked to disk.

A member's name is only ever text: it is never opened, and a link is never followed.
"""

import bz2
import functools
import gzip
import itertools
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hvdac.util.errors import UserError
from hvdac.util.files import LFS_POINTER, is_lfs_pointer, raise_if_passing

MAX_MEMBER_BYTES = 1 << 32  # a member is decoded from memory
_MAX_ZERO_BLOCKS = 21  # tar ends with two, and pads them to a multiple of 20
_ZIP_END_BYTES = 22
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_FAULTS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,  # an encrypted zip, or an unknown compression
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)

Part = tuple[int, int]  # of an archive: from one `File.position` up to another


class Unreadable(Exception):
    """An archive, or one member, cannot be read. The message is the reason."""


class Untrustworthy(Unreadable):
    """The archive's own checksum has failed, which does not tell which of its members is wrong."""


class Garbled(Unreadable):
    """A compressed tar has stopped making sense, so the members just before may be wrong too."""


class File(NamedTuple):
    """A member of an archive."""

    name: str
    size: int
    position: int
    read: Callable[[], bytes]  # may raise `Unreadable`


@contextmanager
def explaining(path: str, *more_faults: type[Exception]) -> Iterator[None]:
    """Turns a library's errors into `Unreadable`, unless they come from the file system."""
    faults = _FAULTS + more_faults
    try:
        yield
    except faults as error:
        raise_if_passing(Path(path), error)
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        if isinstance(error, gzip.BadGzipFile) and "CRC" in reason:
            raise Untrustworthy("its checksum fails") from error
        raise Unreadable(reason or type(error).__name__) from error


def head_of(path: str) -> bytes:
    with explaining(path), open(path, "rb") as file:
        head = file.read(64)
    if is_lfs_pointer(head):
        raise Unreadable(LFS_POINTER)
    return head


def is_compressed_tar(path: str) -> bool:
    return head_of(path).startswith(tuple(_DECOMPRESSORS))


@contextmanager
def opened(path: str, part: Part | None = None) -> Iterator[Iterator[File]]:
    """Yields an iterator over the archive's files, which can be read until the block ends."""
    head = head_of(path)
    with ExitStack() as stack:
        with explaining(path):
            file = stack.enter_context(open(path, "rb"))
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            files = _zip_files(path, file, part)
        else:
            known = (opener for start, opener in _DECOMPRESSORS.items() if head.startswith(start))
            if decompressor := next(known, None):
                file = stack.enter_context(decompressor(file))
            files = _tar_files(path, file, part, can_go_back=decompressor is None)
            if decompressor:
                files = _telling_garbled(files)
        yield (one for one in files if not _is_hidden(one.name))


def _telling_garbled(files: Iterator[File]) -> Iterator[File]:
    """Passes the files on, and raises `Garbled` for any fault but a failed checksum or a cut.

    A decompressor gives nonsense for a while before anything notices.
    """
    try:
        yield from files
    except Unreadable as error:
        if isinstance(error, Untrustworthy) or isinstance(error.__cause__, EOFError):
            raise
        raise Garbled(str(error)) from error


def _is_hidden(name: str) -> bool:
    steps = (step for step in name.split("/") if step not in (".", ".."))
    return any(step.startswith(".") or step == "__MACOSX" for step in steps)


def _tidy(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def sample_key(name: str) -> str:
    """Returns WebDataset's key, which a sample's members share: the name up to its first dot."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _read(path: str, name: str, size: int, open_member: Callable[[], Any]) -> bytes:
    if size > MAX_MEMBER_BYTES:
        raise Unreadable(f"a member may have {MAX_MEMBER_BYTES >> 30} GiB at most; unpack this one")
    try:
        with explaining(path), open_member() as file:
            return bytes(file.read(size + 1))  # to its end, at which a zip checks it
    except MemoryError:
        raise UserError(
            f"{path}: there is too little memory for its member {name}, of {size / 2**20:,.0f} "
            "MiB. Unpack the archive and give its folder, or allow more memory."
        ) from None


def _zip_files(path: str, file: Any, part: Part | None) -> Iterator[File]:
    """Yields a zip's files by name, so that a sample's members come together."""
    with explaining(path):
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise_if_passing(Path(path), error.__context__ or error)
            raise Unreadable(
                "the list of members at its end is missing or damaged; `zip -FF` may rescue them"
            ) from error
    members = sorted(archive.infolist(), key=lambda member: member.filename)
    for position, member in itertools.islice(enumerate(members), *(part or (None,))):
        if not member.filename.endswith("/"):
            opener = functools.partial(archive.open, member)
            read = functools.partial(_read, path, member.filename, member.file_size, opener)
            yield File(_tidy(member.filename), member.file_size, position, read)
    # zipfile stops without a word where a damaged list of members seems to end.
    with explaining(path):
        file.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
        end = file.read(_ZIP_END_BYTES)
    stated = int.from_bytes(end[10:12], "little")  # a zip with more members says 0xFFFF
    is_last_part = not part or part[1] > len(members)
    if is_last_part and end.startswith(b"PK\x05\x06") and len(members) < stated < 0xFFFF:
        raise Unreadable(f"its list of members is damaged, and names {len(members)} of {stated}")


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


def _tar_files(path: str, file: Any, part: Part | None, can_go_back: bool) -> Iterator[File]:
    start, stop = part or (0, None)
    with explaining(path):
        file.seek(start)
        # `ignore_zeros` reads on through tars that were joined, and to a compressor's checksum.
        archive: Any = tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader, ignore_zeros=True)
        while (member := archive.next()) and (stop is None or member.offset < stop):
            archive.members.clear()  # or they would pile up
            if member.isdir():
                continue
            read: Callable[[], bytes] = _refuse_link
            if member.isfile():
                opener = functools.partial(archive.extractfile, member)
                read = functools.partial(_read, path, member.name, member.size, opener)
                if not can_go_back and member.size <= MAX_MEMBER_BYTES:
                    read = functools.partial(bytes, read())
            yield File(_tidy(member.name), member.size, member.offset, read)


def _refuse_link() -> bytes:
    raise Unreadable("it is a link or a device, not a file")


def cut_into_parts(path: str, part_bytes: int, is_table: Callable[[str], bool]) -> list[int]:
    """Returns the positions at which parts of about `part_bytes` begin, after the first.

    It returns none if a sample's labels might then be in another part, or if the archive can only
    be read from its start. It reads headers alone.
    """
    if is_compressed_tar(path):
        return []
    cuts, held, seen = [], 0, set()
    with opened(path) as files:
        for key, sample in itertools.groupby(files, lambda file: sample_key(file.name)):
            if key in seen:
                return []
            seen.add(key)
            for place, file in enumerate(sample):
                if is_table(os.path.basename(file.name)):
                    return []
                if place == 0 and held >= part_bytes:
                    cuts.append(file.position)
                    held = 0
                held += file.size
    return cuts

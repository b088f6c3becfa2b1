"""Looks at an audio file's structure for what decoders pass over in silence.

A decoder stops at the length in the header. So it loses the rest of a file that was made by joining
several, or whose header was not updated when the recording ended.
"""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_SEARCH_BYTES = 1 << 20
_OGG_START = b"OggS\x00\x02" + bytes(8)  # the first page of a stream
_FLAC_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")
_WAVE_START = re.compile(rb"(RIFF|RIFX)....WAVE|FORM....AIF[FC]", re.DOTALL)
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_TAGS = b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 "
_STRAY_BYTES = 256  # at a file's end, which hold no audio worth a warning
# The sizes that programs put in a header when they write to a pipe, and cannot go back.
_NO_SIZE = range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000)


class Structure(NamedTuple):
    starts: tuple[int, ...] = (0,)  # the offset of each whole file that this one is joined from
    unread: int = 0  # bytes past the length in the header
    has_no_length: bool = False  # the header leaves it open, so the audio runs to the file's end
    needs_ffmpeg: bool = False  # libsndfile would misread it


def inspect(descriptor: int, size: int, head: bytes) -> Structure:
    """Returns the structure of an open file, of `size` bytes, that begins with `head`."""
    if _WAVE_START.match(head):
        return _inspect_wave(descriptor, size)
    if head.startswith(b"OggS"):
        return _inspect_ogg(descriptor, size)
    if head.startswith(b"fLaC"):
        found = _find(descriptor, size, b"fLaC")
        later = (at for at in found if at and _FLAC_START.match(os.pread(descriptor, 8, at)))
        return Structure((0, *later))
    # libsndfile stops an MP3 at a length that it has only estimated, and prints about its tags.
    return Structure(needs_ffmpeg=bool(re.match(rb"ID3|\xff[\xe0-\xff]", head)))


def _inspect_wave(descriptor: int, size: int) -> Structure:
    """Walks the chunks of a WAV or AIFF file."""
    starts: list[int] = []
    order: Literal["little", "big"] = "little"
    position, audio_bytes = 0, None
    while position + 8 <= size:
        head = os.pread(descriptor, 12, position)
        if _WAVE_START.match(head):
            starts.append(position)
            order = "little" if head.startswith(b"RIFF") else "big"
            position += 12
            continue
        length = int.from_bytes(head[4:8], order)
        fits = position + 8 + length <= size
        if head[:4] in (b"data", b"SSND"):
            audio_bytes = length
            if not fits:
                is_open = any(length in sizes for sizes in _NO_SIZE)
                return Structure(tuple(starts), has_no_length=is_open)
        elif not (fits and _CHUNK_NAME.match(head)):
            break
        position += 8 + length
        if length % 2 and os.pread(descriptor, 1, position) == b"\0":  # some writers do not pad
            position += 1
    if audio_bytes is None or not _may_hold_audio(descriptor, position, size):
        return Structure(tuple(starts))
    if audio_bytes == 0 and order == "little":
        return Structure(tuple(starts), has_no_length=True, needs_ffmpeg=True)
    return Structure(tuple(starts), unread=size - position)


def _may_hold_audio(descriptor: int, start: int, size: int) -> bool:
    """Tells whether the rest of a file is anything but a tag or padding."""
    if size - start < _STRAY_BYTES or os.pread(descriptor, 8, start).startswith(_TAGS):
        return False
    offsets = range(start, size, _SEARCH_BYTES)
    return any(os.pread(descriptor, _SEARCH_BYTES, at).strip(b"\0") for at in offsets)


def _inspect_ogg(descriptor: int, size: int) -> Structure:
    """Streams that begin on consecutive pages play together. Any other begins a new link."""
    starts, page_end, has_several_streams = [0], None, False
    for at in _find(descriptor, size, _OGG_START):
        if at == page_end:
            has_several_streams = True
        elif at:
            starts.append(at)
        count, *lengths = os.pread(descriptor, 256, at + 26) or b"\0"
        page_end = at + 27 + count + sum(lengths[:count])
    return Structure(tuple(starts), needs_ffmpeg=has_several_streams)


def _find(descriptor: int, size: int, wanted: bytes) -> Iterator[int]:
    """Yields each offset at which the file holds `wanted`."""
    for start in range(0, size, _SEARCH_BYTES):
        data = os.pread(descriptor, _SEARCH_BYTES + len(wanted) - 1, start)
        yield from (start + match.start() for match in re.finditer(re.escape(wanted), data))


def id3_bytes(head: bytes) -> int:
    """Returns the size of the ID3 tag with which `head` begins, or 0."""
    if head.startswith(b"TAG"):
        return 128
    if not head.startswith(b"ID3") or len(head) < 10:
        return 0
    return 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(head[6:10])))


def is_short_mp3(descriptor: int, size: int) -> bool:
    """Tells whether an MP3 is smaller than its Xing frame says. Without one, nobody can tell."""
    start = id3_bytes(os.pread(descriptor, 10, 0))
    frame = os.pread(descriptor, 64, start)
    # After the name come flags that promise a count of frames and one of bytes, and those counts.
    found = re.search(rb"(?:Xing|Info)\x00\x00\x00[\x03\x07\x0b\x0f]....(....)", frame, re.DOTALL)
    return bool(found and size < 0.99 * int.from_bytes(found[1], "big"))

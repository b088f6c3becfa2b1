"""Decodes a file with FFmpeg, through PyAV."""

import io
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, cast

import av
import numpy as np

from hvdac.audio.containers import id3_bytes, is_short_mp3

FRAMES = 1 << 18  # in a block
ENDS_EARLY, DAMAGED = "it ends before its header says", "it is damaged or cut short"
NO_HEADER = (
    "it has no header that tells its format. If it holds bare samples, convert it, as in "
    "`ffmpeg -f s16le -ar 16000 -ac 1 -i FILE OUT.wav`"
)
BARE_SUFFIXES = ".pcm", ".raw"

# FFmpeg knows hundreds of formats, and some of them match a few bytes of any noise. These are known
# by a real signature. Any other is believed only if the file's extension agrees.
_SIGNED = frozenset(
    "aiff amr ape asf au avi caf dsf flac flv iff ircam matroska mov mpc mpc8 mpeg mpegts mxf "
    "nistsphere nut ogg rm shn sox tak tta voc w64 wav wv".split()
)
# These are bare sequences of frames, with no stated length. Under another extension, one is
# believed if it has a tag or if every frame decodes.
_FRAMED = frozenset("aac ac3 dts eac3 loas mp3".split())
# With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
_CLOSED = {"protocol_whitelist": "none"}


class Undecodable(Exception):
    """Its message is the reason, as the user reads it after the file's path."""


@dataclass
class Findings:
    """What decoding has shown about a file, beside its audio."""

    damage: str | None = None  # why it seems to be cut short
    left_out: str | None = None  # which of its audio is not read
    conversion: str | None = None  # how a part of it was converted to match its beginning


class _FileView(io.RawIOBase):
    """A view of an open file with a position of its own. It keeps an error for the caller."""

    def __init__(self, descriptor: int, size: int, suffix: str) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0
        self.name = f"audio{suffix}"  # formats without a header are known by their extension
        self.error: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            data = os.pread(self._descriptor, size, self._position)
        except BaseException as error:  # FFmpeg would take it for the end of the file
            self.error = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:  # FFmpeg probes before a short file's start, and expects an error code
            return -1
        self._position = position
        return position


def stated_length(file: BinaryIO) -> tuple[float, int] | None:
    """Returns the seconds and the sample rate that a file's header states, if it states them."""
    with (
        suppress(av.FFmpegError, ValueError, IndexError),
        av.open(file, "r", options=_CLOSED, metadata_errors="ignore") as container,
    ):
        if container.duration and (rate := container.streams.audio[0].rate):
            return container.duration / av.time_base, rate
    return None


def decode(
    descriptor: int, size: int, suffix: str, findings: Findings
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the first audio stream as (rate, float32 [frames, channels]). Both may change."""
    source = _FileView(descriptor, size, suffix)
    try:
        with av.open(source, "r", options=_CLOSED, metadata_errors="ignore") as container:
            if container.streams.audio:
                yield from _blocks(container, descriptor, size, suffix, findings)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Undecodable(f"it cannot be decoded ({reason})") from error
    finally:
        if source.error:
            raise source.error


def _blocks(
    container: av.container.InputContainer,
    descriptor: int,
    size: int,
    suffix: str,
    findings: Findings,
) -> Iterator[tuple[int, np.ndarray]]:
    kind, stream = container.format.name.partition(",")[0], container.streams.audio[0]
    is_named = suffix[1:] in container.format.extensions
    is_tagged = os.pread(descriptor, 3, 0) == b"ID3"
    is_certain = kind in _SIGNED or is_named or is_tagged
    may_be_framed = kind in _FRAMED and suffix not in BARE_SUFFIXES
    # For bare samples, such as .ul or .sw, FFmpeg would make up a rate.
    if container.format.long_name.startswith("PCM") or not (is_certain or may_be_framed):
        raise Undecodable(NO_HEADER)
    if not stream.codec_context:
        raise Undecodable("FFmpeg has no decoder for its audio")
    if (count := len(container.streams.audio)) > 1:
        findings.left_out = (
            f"all but the first of its {count} audio streams. Make a file of each, as in "
            "`ffmpeg -i FILE -map 0:a:1 OUT.flac`"
        )
    seconds = 0.0
    frames = _good_frames(container, stream, findings, is_certain)
    for (rate, channels, *_), same in itertools.groupby(frames, _format_of):
        to_float = av.AudioResampler("flt", frame_size=FRAMES)
        for frame in itertools.chain(same, [None]):  # None flushes the converter
            for block in to_float.resample(frame):
                seconds += block.samples / rate
                yield rate, block.to_ndarray().reshape(-1, channels)
    if kind in _FRAMED:
        is_short = kind == "mp3" and is_short_mp3(descriptor, size)
    else:  # a stated length may be an estimate, so only a clear shortfall counts
        is_short = seconds < 0.98 * float((stream.duration or 0) * (stream.time_base or 0)) - 0.25
    if is_short:
        findings.damage = ENDS_EARLY


def _format_of(frame: av.AudioFrame) -> tuple[int, int, str, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.layout.name, frame.format.name


def _good_frames(
    container: av.container.InputContainer,
    stream: av.AudioStream,
    findings: Findings,
    is_certain: bool,
) -> Iterator[av.AudioFrame]:
    is_mp3, tag_left = container.format.name == "mp3", 0
    for packet in container.demux(stream):
        # Joined MP3s have tags between their frames, and FFmpeg hands those over as packets.
        if is_mp3 and packet.size and (tag_left or memoryview(packet)[0] != 0xFF):
            data = bytes(packet)
            while data and (tag_left := tag_left or id3_bytes(data)):
                data, tag_left = data[tag_left:], max(tag_left - len(data), 0)
            if not data.strip(b"\0") or data.startswith((b"APETAGEX", b"LYRICSBEGIN")):
                continue
            packet = cast("av.Packet[av.AudioStream]", av.Packet(len(data)))
            packet.update(data)
        try:
            yield from stream.codec_context.decode(packet if packet.size else None)
        except av.InvalidDataError as error:
            if not is_certain:
                raise Undecodable(NO_HEADER) from error
            findings.damage = DAMAGED

"""Decodes any audio file, a block at a time: with libsndfile, or else with FFmpeg."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import soundfile

from hvdac.util.console import say
from hvdac.util.errors import UserError

_FRAMES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1
# libsndfile stops an MP3 at a length that it has only estimated, and prints about its tags.
_MP3 = re.compile(rb"ID3|\xff[\xe0-\xff]")
_SHORT_DATA = re.compile(r"(data|SSND) *: \d+ \(should be|truncated|lacks an end-of-stream", re.I)


class Undecodable(Exception):
    """Its message is the reason, as the user reads it beside the file's path."""


class _Source(io.FileIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:  # FFmpeg probes before a short file's start, and expects an error code
            return -1


class AudioFile:
    """An open file. Segments read in rising order cost one pass through it."""

    rate: int
    channels: int

    def __init__(self, path: str) -> None:
        self.path = path
        self.damage: str | None = None  # why the file seems cut short, once that is known
        try:
            self._handle = _Source(path)
        except (OSError, ValueError) as error:
            raise Undecodable(getattr(error, "strerror", None) or str(error)) from error
        try:
            self._open()
        except Undecodable:
            self._handle.close()
            raise

    def _open(self) -> None:
        if not os.fstat(self._handle.fileno()).st_size:
            raise Undecodable("the file is empty")
        self._sound = self._with_libsndfile()
        if self._sound is None:
            self._rewind()
        else:
            self.rate, self.channels = self._sound.samplerate, self._sound.channels

    def close(self) -> None:
        if self._sound is None:
            self._stream.close()
        else:
            self._sound.close()
        self._handle.close()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Frames `start` to `stop`, or as many as decode, as float32 [frames, channels]."""
        stop = _UNKNOWN_LENGTH if stop is None else stop
        if self._sound is None:
            return self._slice_stream(start, stop)
        return self._read(self._sound, start, stop)

    def _with_libsndfile(self) -> soundfile.SoundFile | None:
        if _MP3.match(os.pread(self._handle.fileno(), 3, 0)):
            return None
        try:
            # By descriptor, so that the content decides and not the name.
            sound = soundfile.SoundFile(os.dup(self._handle.fileno()))
        except soundfile.SoundFileError:
            return None
        if _SHORT_DATA.search(sound.extra_info):
            self.damage = "it ends before its header says"
        if sound.frames == _UNKNOWN_LENGTH or sound.subtype.startswith("MPEG"):
            sound.close()
            return None
        return sound

    def _read(self, sound: soundfile.SoundFile, start: int, stop: int) -> Iterator[np.ndarray]:
        stop = min(stop, sound.frames)
        try:
            if start < stop and start != sound.tell():
                sound.seek(start)
            while start < stop:
                block = sound.read(min(_FRAMES, stop - start), "float32", always_2d=True)
                if not len(block):
                    self.damage = "it ends before its header says"
                    return
                start += len(block)
                yield block
        except soundfile.SoundFileError:
            # libsndfile loses the whole block that holds the fault; FFmpeg keeps what is good.
            self.damage = "it is damaged or cut short"
            sound.close()
            self._sound = None
            self._rewind()
            yield from self._slice_stream(start, stop)

    def _rewind(self) -> None:
        self._stream = self._decode()
        self._position = 0  # of the first frame of `_held`
        self._held = next(self._stream, np.empty((0, 1), np.float32))
        if not len(self._held):
            raise Undecodable("it holds no audio that can be decoded")

    def _slice_stream(self, start: int, stop: int) -> Iterator[np.ndarray]:
        # FFmpeg's seeks are not exact to the sample, so decode on from where the last read ended.
        if start < self._position:
            self._stream.close()
            self._rewind()
        while True:
            part = self._held[max(start - self._position, 0) : stop - self._position]
            if len(part):
                yield part
            end = self._position + len(self._held)
            if end >= stop or (following := next(self._stream, None)) is None:
                return
            self._position, self._held = end, following

    def _decode(self) -> Generator[np.ndarray, None, None]:
        # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
        closed = {"protocol_whitelist": "none"}
        try:
            with (
                _Source(self.path) as handle,
                av.open(handle, "r", options=closed, metadata_errors="ignore") as container,
            ):
                if container.streams.audio:
                    yield from self._frames(container)
        except (av.FFmpegError, OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise Undecodable(f"it cannot be decoded ({reason})") from error

    def _frames(self, container: av.container.InputContainer) -> Iterator[np.ndarray]:
        stream = container.streams.audio[0]
        to_float = av.AudioResampler("flt", frame_size=_FRAMES)
        count = 0
        for frame in self._good_frames(container, stream):
            if frame is not None and not count:
                self.rate, self.channels = frame.sample_rate, frame.layout.nb_channels
            count += frame.samples if frame else 0
            for block in to_float.resample(frame):
                yield block.to_ndarray().reshape(-1, self.channels)
        # Lossy formats' lengths are often estimates: only a clear shortfall counts.
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        if count and count / self.rate < 0.98 * stated - 0.25:
            self.damage = "it ends before its header says"

    def _good_frames(
        self, container: av.container.InputContainer, stream: av.AudioStream
    ) -> Iterator[av.AudioFrame | None]:
        for packet in container.demux(stream):
            try:
                yield from stream.decode(packet)
            except av.InvalidDataError:
                self.damage = "it is damaged or cut short"
        yield None  # flushes the converter


def read_whole(path: Path) -> tuple[np.ndarray, int]:
    """A file's float32 [frames, channels], and its rate."""
    try:
        with closing(AudioFile(str(path))) as audio:
            blocks = list(audio.blocks())
        if not blocks or not all(np.isfinite(block).all() for block in blocks):
            raise Undecodable("it is empty, or holds samples that are not finite")
    except Undecodable as error:
        raise UserError(f"{path}: {error}. Give an audio file.") from error
    if audio.damage:
        say(f"{path} is truncated: {audio.damage}.")
    return np.concatenate(blocks), audio.rate

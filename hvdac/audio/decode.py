"""Decodes any audio file, a block at a time, with libsndfile or else with FFmpeg."""

import errno
import functools
import io
import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import soundfile
import soxr
import xxhash

from hvdac.audio import containers, ffmpeg
from hvdac.audio.ffmpeg import DAMAGED, ENDS_EARLY, FRAMES, Findings, Undecodable
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.files import LFS_POINTER, is_lfs_pointer, raise_if_passing

_ENDLESS = 2**63 - 1
_SHORT_DATA = re.compile(r"(data|SSND) *: \d+ \(should be|truncated|lacks an end-of-stream", re.I)
_SYSTEM_ERROR = 2  # libsndfile's code for a read that has failed
# The bytes of a sample in each encoding in which libsndfile seeks exactly. In Vorbis it does not.
_SEEKABLE = {"PCM_S8": 1, "PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3}
_SEEKABLE |= {"PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_WEAK_SIGNATURES = {"MPC2K": ".snd", "MAT4": ".mat"}  # believed only with their extension
_PLAIN_FORMATS = "AU", "CAF", "NIST", "RF64", "W64"  # hardly more than a header and samples
_HEADER_BYTES = 1 << 14  # at most, in those
_RATES, _MOST_CHANNELS = (1000, 3_072_000), 256
_HELD_BLOCKS = 16  # for segments that overlap


class AudioFile:
    """An open audio file. Segments that are read in order of their starts cost one pass.

    With `data`, those bytes are the file, and only the extension of `path` is used.
    """

    rate: int
    channels: int

    def __init__(self, path: str, data: bytes | None = None) -> None:
        self.path, self.findings = path, Findings()
        self.frames: int | None = None  # the file's length, once that is known
        self._suffix = os.path.splitext(path)[1].lower()
        if not re.fullmatch(r"\.[a-z0-9]+", self._suffix):
            self._suffix = ""
        self._sound: soundfile.SoundFile | None = None
        self._stream: Generator[np.ndarray, None, None] | None = None
        with self._explaining():
            if data is None:
                self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            else:
                self._descriptor = os.memfd_create("audio")
            try:
                if data is not None:
                    with open(self._descriptor, "wb", closefd=False) as file:
                        file.write(data)
                self._open()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        if self._sound is not None:
            self._sound.close()
        os.close(self._descriptor)

    @functools.cached_property
    def digest(self) -> int:
        """A 64-bit hash of all of the file's bytes."""
        digest = xxhash.xxh3_64()
        with self._explaining():
            for offset in range(0, self._size, 1 << 20):
                digest.update(os.pread(self._descriptor, min(self._size - offset, 1 << 20), offset))
        return digest.intdigest()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yields frames `[start:stop]`, or as many as decode, as float32 [frames, channels]."""
        with self._explaining():
            if self._sound is not None and not self._stream:
                try:
                    for block in self._read(self._sound, start, stop):
                        start += len(block)
                        yield block
                    return
                except soundfile.SoundFileError as error:
                    self._give_up_libsndfile(error)
                    self._rewind()
            yield from self._slice_stream(start, stop)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise_if_passing(Path(self.path), error)
            raise Undecodable(getattr(error, "strerror", None) or str(error)) from error

    def _open(self) -> None:
        facts = os.fstat(self._descriptor)
        if not stat.S_ISREG(facts.st_mode):
            raise Undecodable("it is not a file")
        if not facts.st_size:
            raise Undecodable("the file is empty")
        self._size, head = facts.st_size, os.pread(self._descriptor, 64, 0)
        if is_lfs_pointer(head):
            raise Undecodable(LFS_POINTER)
        self._structure = containers.inspect(self._descriptor, self._size, head)
        if len(self._structure.starts) == 1 and not self._structure.needs_ffmpeg:
            self._sound = self._with_libsndfile()
        if self._sound is not None and self._sound.subtype in _SEEKABLE:
            self.rate, self.channels = self._sound.samplerate, self._sound.channels
            self.frames = self._sound.frames
        else:
            try:
                self._rewind()
            except Undecodable as error:
                if self._suffix in ffmpeg.BARE_SUFFIXES:
                    raise Undecodable(ffmpeg.NO_HEADER) from error
                raise
        if not _RATES[0] <= self.rate <= _RATES[1] or self.channels > _MOST_CHANNELS:
            raise Undecodable(
                f"it claims {self.rate:,} Hz and {self.channels} channels, where the limits are "
                f"{_RATES[0]:,} to {_RATES[1]:,} Hz and {_MOST_CHANNELS} channels"
            )
        if unread := self._structure.unread:
            self.findings.left_out = (
                f"{unread:,} bytes that lie past the length in its header. If they are audio, "
                "rewrite the file, as in `ffmpeg -ignore_length 1 -i FILE OUT.wav`"
            )

    def _with_libsndfile(self) -> soundfile.SoundFile | None:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        try:
            # By descriptor, so that the contents decide the format, and not the name.
            sound = soundfile.SoundFile(os.dup(self._descriptor))
        except soundfile.SoundFileError:
            return None
        kind, subtype = sound.format, sound.subtype
        is_believed = _WEAK_SIGNATURES.get(kind, self._suffix) == self._suffix
        if not is_believed or sound.frames == _ENDLESS or subtype.startswith("MPEG"):
            sound.close()
            if is_believed and kind == "OGG":
                self.findings.damage = ENDS_EARLY
            return None
        # In GSM, libsndfile takes an odd number of blocks for a cut, and invents one more.
        is_gsm = (kind, subtype) == ("WAV", "GSM610")
        log = sound.extra_info.replace("truncated", "") if is_gsm else sound.extra_info
        if _SHORT_DATA.search(log) and not self._structure.has_no_length:
            self.findings.damage = ENDS_EARLY
        if is_gsm:
            sound.close()
            return None
        if kind in _PLAIN_FORMATS and subtype in _SEEKABLE:
            unread = self._size - sound.frames * sound.channels * _SEEKABLE[subtype]
            if unread > _HEADER_BYTES:
                self._structure = self._structure._replace(unread=unread)
        return sound

    def _read(
        self, sound: soundfile.SoundFile, start: int, stop: int | None
    ) -> Iterator[np.ndarray]:
        stop = sound.frames if stop is None else min(stop, sound.frames)
        if start < stop and sound.subtype in _SEEKABLE and start != sound.tell():
            sound.seek(start)
        while start < stop:
            block = sound.read(min(FRAMES, stop - start), "float32", always_2d=True)
            if not len(block):
                self.findings.damage = ENDS_EARLY
                return
            start += len(block)
            yield block

    def _give_up_libsndfile(self, error: soundfile.SoundFileError) -> None:
        """libsndfile loses the whole block that holds a fault, where FFmpeg keeps what is good."""
        if getattr(error, "code", None) == _SYSTEM_ERROR:
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from error
        self.findings.damage = DAMAGED
        if self._sound is not None:
            self._sound.close()
        self._sound = self.frames = None

    def _rewind(self) -> None:
        """Starts decoding from the beginning, for a file in which a seek would not be exact."""
        if self._stream:
            self._stream.close()
            if self._sound is not None:
                self._sound.close()
                self._sound = self._with_libsndfile()
        self._stream = self._in_one_format(self._decode())
        self._held = deque(itertools.islice(self._stream, 1))
        self._position = 0  # of the first frame in `_held`
        if not self._held:
            raise Undecodable("it holds no audio that can be decoded")

    def _slice_stream(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        if start < self._position:
            self._rewind()
        assert self._stream
        # The next segment may begin before this one ends, so this one's blocks are held on to.
        most_held, stop = (1, _ENDLESS) if stop is None else (_HELD_BLOCKS, stop)
        position, waiting = self._position, deque(self._held)
        while position < stop:
            if waiting:
                block = waiting.popleft()
            elif (following := next(self._stream, None)) is not None:
                self._held.append(block := following)
            else:
                self.frames = position
                return
            while len(self._held) > 1 and (
                len(self._held) > most_held or self._position + len(self._held[0]) <= start
            ):
                self._position += len(self._held.popleft())
            if len(part := block[max(start - position, 0) : stop - position]):
                yield part
            position += len(block)

    def _decode(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the whole file as (rate, block)."""
        if len(self._structure.starts) > 1:
            yield from self._decode_parts()
            return
        done = 0
        if self._sound is not None:
            try:
                for block in self._read(self._sound, 0, None):
                    done += len(block)
                    yield self._sound.samplerate, block
                return
            except soundfile.SoundFileError as error:
                self._give_up_libsndfile(error)
        for rate, block in ffmpeg.decode(self._descriptor, self._size, self._suffix, self.findings):
            if len(block) > done:
                yield rate, block[done:]
            done = max(done - len(block), 0)

    def _decode_parts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Decodes, one by one, the whole files that this one was joined from."""
        for start, stop in itertools.pairwise([*self._structure.starts, self._size]):
            offsets = range(start, stop, 1 << 30)  # one read returns under 2 GiB
            data = b"".join(
                os.pread(self._descriptor, min(1 << 30, stop - at), at) for at in offsets
            )
            try:
                with closing(AudioFile(self.path, data)) as part:
                    yield from ((part.rate, block) for block in part.blocks())
                self.findings.damage = self.findings.damage or part.findings.damage
                self.findings.left_out = self.findings.left_out or part.findings.left_out
            except Undecodable as error:
                self.findings.left_out = f"its part from byte {start:,}, since {error}"

    def _in_one_format(
        self, blocks: Iterator[tuple[int, np.ndarray]]
    ) -> Generator[np.ndarray, None, None]:
        """Converts a file whose rate or channels change to the format in which it begins."""
        runs = itertools.groupby(blocks, lambda pair: (pair[0], pair[1].shape[1]))
        for number, ((rate, channels), run) in enumerate(runs):
            if number == 0:
                self.rate, self.channels = rate, channels
            pieces: Iterator[np.ndarray] = (block for _, block in run)
            if (rate, channels) != (self.rate, self.channels):
                self.findings.conversion = (
                    f"it changes from {self.channels} channels at {self.rate} Hz to {channels} at "
                    f"{rate} Hz, and all of it is converted to the first"
                )
            if channels != self.channels:
                pieces = (np.tile(one.mean(1, keepdims=True), self.channels) for one in pieces)
            yield from filter(len, resampled(pieces, rate, self.rate))


def resampled(pieces: Iterable[np.ndarray], source: int, target: int) -> Iterator[np.ndarray]:
    """Resamples audio that comes in float32 pieces, all [samples] or all [samples, channels]."""
    if source == target:
        yield from pieces
        return
    stream = None
    for piece in pieces:
        if stream is None:
            channels = piece.shape[1] if piece.ndim == 2 else 1
            stream = soxr.ResampleStream(source, target, channels, "float32")
        yield stream.resample_chunk(piece)
    if stream is None:
        return
    yield stream.resample_chunk(piece[:0], last=True)


@contextmanager
def opened(path: Path) -> Iterator[AudioFile]:
    """Opens a file that the user has named, and afterwards says what was wrong with it."""
    try:
        with closing(AudioFile(str(path))) as audio:
            yield audio
    except Undecodable as error:
        raise UserError(f"{path}: {error}. Give an audio file.") from error
    if audio.findings.damage:
        say(f"{path} is truncated: {audio.findings.damage}.")
    if audio.findings.left_out:
        say(f"{path}: left out {audio.findings.left_out}.")
    if audio.findings.conversion:
        say(f"{path}: {audio.findings.conversion}.")


def checked_blocks(audio: AudioFile) -> Iterator[np.ndarray]:
    """Yields the whole file, as `AudioFile.blocks` does, unless it is empty or not finite."""
    is_empty = True
    for block in audio.blocks():
        if not np.isfinite(block).all():
            raise Undecodable("it holds samples that are not finite")
        is_empty = False
        yield block
    if is_empty:
        raise Undecodable("it is empty")


def measured(path: str, data: bytes | None, exact: bool) -> tuple[float, int]:
    """Returns a file's seconds, and its rate as `AudioFile` reads it.

    Unless they have to be `exact`, what its header states will do.
    """
    if not exact and (stated := _stated_length(path, data)):
        return stated
    with closing(AudioFile(path, data)) as audio:
        frames = sum(map(len, audio.blocks())) if audio.frames is None else audio.frames
        return frames / audio.rate, audio.rate


def _stated_length(path: str, data: bytes | None) -> tuple[float, int] | None:
    with suppress(OSError), open(path, "rb") if data is None else io.BytesIO(data) as file:
        # libsndfile comes first, as in decoding: FFmpeg gives every Opus file 48 kHz.
        with suppress(soundfile.SoundFileError, TypeError), soundfile.SoundFile(file) as sound:
            if 0 < sound.frames < _ENDLESS and not sound.subtype.startswith("MPEG"):
                return sound.frames / sound.samplerate, sound.samplerate
        file.seek(0)
        return ffmpeg.stated_length(file)
    return None

"""Passes an audio file through a codec, keeping the audio on disk so that any length will fit."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from hvdac.data.decode import checked_blocks, opened, resampled
from hvdac.data.loudness import Meter
from hvdac.data.signals import as_stereo
from hvdac.data.wav import write_wav
from hvdac.tasks.codec import inference
from hvdac.tasks.codec.trained import TrainedCodec, decoded_rate, full_precision
from hvdac.util.files import writing

_BLOCK = 1 << 16  # samples


class _Track:
    """Audio of one or two channels in a temporary file, with its peak and its loudness."""

    def __init__(self, file: IO[bytes], rate: int, channels: int) -> None:
        self._file, self.rate, self.channels = file, rate, channels
        self._meter, self.length, self.peak = Meter(rate, channels), 0, 0.0

    def append(self, block: np.ndarray) -> None:
        """Takes [samples, channels]."""
        self._file.write(np.ascontiguousarray(block, np.float32).data)
        self._meter.add(block)
        self.length += len(block)
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns [stop - start, channels], with zeros past the end."""
        block = np.zeros((stop - start, self.channels), np.float32)
        self._file.seek(start * block[0].nbytes)
        self._file.readinto(block.data)  # type: ignore[attr-defined]
        return block

    def blocks(self, length: int) -> Iterator[np.ndarray]:
        return (self.read(at, min(at + _BLOCK, length)) for at in range(0, length, _BLOCK))

    def loudness(self) -> float:
        """It is measured at full scale, so that very quiet audio is not under the meter's gate."""
        peak = self.peak or 1
        return self._meter.loudness(1 / peak) + 20 * float(np.log10(peak))


def reconstruct_file(
    codec: TrainedCodec, source: Path, target: Path, codebooks: int | None
) -> None:
    """Keeps the file's channels, duration and loudness. A mono codec takes each channel alone."""
    with ExitStack() as stack, writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)

        def track(rate: int, channels: int, blocks: Iterable[np.ndarray] = ()) -> _Track:
            file = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
            made = _Track(file, rate, channels)
            for block in blocks:
                made.append(block)
            return made

        with opened(source) as audio:
            count = audio.channels if codec.channels == 1 else 1
            originals = [track(audio.rate, codec.channels) for _ in range(count)]
            for block in checked_blocks(audio):
                whole = block if codec.channels == 1 else as_stereo(block.T, source).T
                for original, part in zip(originals, np.split(whole, count, 1), strict=True):
                    original.append(part)

        rate = decoded_rate(codec, audio.rate)
        length = max(round(originals[0].length * rate / audio.rate), 1)
        parts = []
        for original in originals:
            padded = original.blocks(original.length + audio.rate // 100)  # for the resampler
            given = track(
                codec.sample_rate, codec.channels, resampled(padded, audio.rate, codec.sample_rate)
            )
            decoded = resampled(_round_trip(codec, given, codebooks), codec.output_rate, rate)
            result = track(rate, codec.channels, _first(decoded, length))
            parts.append(_at_level_of(original, result, length, codec.loudness is not None))
        blocks = (np.concatenate(own, 1) for own in zip(*parts, strict=True))
        if audio.channels < codec.channels:
            blocks = (block.mean(1) for block in blocks)
        write_wav(target, blocks, rate, (length, audio.channels))


def _round_trip(codec: TrainedCodec, given: _Track, codebooks: int | None) -> Iterator[np.ndarray]:
    gain = 1.0
    if codec.loudness is not None and given.peak:
        gain = min(10 ** ((codec.loudness - given.loudness()) / 20), 1 / given.peak)

    def read(start: int, stop: int) -> np.ndarray:
        return given.read(start, stop).T * np.float32(gain)

    module = codec.module
    with full_precision(module):
        chunks = inference.codes_in_chunks(module, read, module.padded_length(given.length))
        for chunk in inference.audio_in_chunks(module, np.concatenate([*chunks])[:, :codebooks]):
            yield np.ascontiguousarray(np.atleast_2d(chunk).T)


def _first(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    for block in blocks:
        yield block[:length]
        length -= min(len(block), length)


def _at_level_of(
    original: _Track, result: _Track, length: int, was_levelled: bool
) -> Iterator[np.ndarray]:
    """Silence stays silent."""
    gain = 10 ** ((original.loudness() - result.loudness()) / 20) if was_levelled else 1.0
    return (block * np.float32(gain if original.peak else 0) for block in result.blocks(length))

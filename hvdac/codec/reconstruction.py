"""Passes an audio file through a codec, keeping the audio on disk so that any length will fit."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hvdac.audio.decode import checked_blocks, opened, resampled
from hvdac.audio.signals import as_stereo, first_samples
from hvdac.audio.spool import Spool
from hvdac.audio.wav import write_wav
from hvdac.codec import inference
from hvdac.codec.arrays import check_scale
from hvdac.codec.levels import gain_to
from hvdac.codec.trained import TrainedCodec, decoded_size, full_precision
from hvdac.util.files import writing


def reconstruct_file(
    codec: TrainedCodec, source: Path, target: Path, codebooks: int | None
) -> None:
    """Keeps the file's channels, duration and loudness. A mono codec takes each channel alone."""
    with ExitStack() as stack, writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)

        def spool(rate: int, channels: int, blocks: Iterable[np.ndarray] = ()) -> Spool:
            file = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
            return Spool(file, rate, channels, blocks)

        with opened(source) as audio:
            count = audio.channels if codec.channels == 1 else 1
            originals = [spool(audio.rate, codec.channels) for _ in range(count)]
            for block in checked_blocks(audio):
                check_scale(block, source, is_levelled=codec.loudness is not None)
                whole = block if codec.channels == 1 else as_stereo(block.T, source).T
                for original, part in zip(originals, np.split(whole, count, 1), strict=True):
                    original.append(part)

        rate, length = decoded_size(codec, audio.rate, originals[0].length)
        parts = []
        for original in originals:
            padded = original.blocks(original.length + audio.rate // 100)  # for the resampler
            given = spool(
                codec.sample_rate, codec.channels, resampled(padded, audio.rate, codec.sample_rate)
            )
            decoded = resampled(_round_trip(codec, given, codebooks), codec.output_rate, rate)
            result = spool(rate, codec.channels, first_samples(decoded, length))
            parts.append(_at_level_of(original, result, length, codec.loudness is not None))
        blocks = (np.concatenate(own, 1) for own in zip(*parts, strict=True))
        if audio.channels < codec.channels:
            blocks = (block.mean(1) for block in blocks)
        write_wav(target, blocks, rate, (length, audio.channels))


def _round_trip(codec: TrainedCodec, given: Spool, codebooks: int | None) -> Iterator[np.ndarray]:
    """Levels, encodes and decodes the audio, and yields it as blocks [samples, channels]."""
    module, gain = codec.module, gain_to(codec.loudness, given.loudness(), given.peak)
    blocks = given.blocks(module.padded_length(given.length))
    with full_precision(module):
        codes = inference.codes_in_chunks(module, (block.T * np.float32(gain) for block in blocks))
        for chunk in inference.audio_in_chunks(module, (one[:, :codebooks] for one in codes)):
            yield np.ascontiguousarray(np.atleast_2d(chunk).T)


def _at_level_of(
    original: Spool, result: Spool, length: int, was_levelled: bool
) -> Iterator[np.ndarray]:
    """Yields the result, at the original's loudness if it was levelled. Silence stays silent."""
    gain = 10 ** ((original.loudness() - result.loudness()) / 20) if was_levelled else 1.0
    return (block * np.float32(gain if original.peak else 0) for block in result.blocks(length))

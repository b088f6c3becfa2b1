"""Turns audio files into .hvc files and back, in memory that holds only their codes."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdac.audio.decode import checked_blocks, opened, resampled
from hvdac.audio.signals import as_stereo, channel_energies, chosen_channel, first_samples, mean_of
from hvdac.audio.spool import Spool
from hvdac.audio.wav import write_wav
from hvdac.codec.arrays import as_codes, check_scale
from hvdac.codec.bitstream import MAGIC, Tokens, from_bytes
from hvdac.codec.inference import audio_in_chunks, codes_in_chunks
from hvdac.codec.trained import TrainedCodec, as_taken, decoded_size, full_precision
from hvdac.util.console import say
from hvdac.util.files import atomic, writing


def encode_file(codec: TrainedCodec, source: Path, target: Path, codebooks: int | None) -> None:
    """Writes the bytes of the `Tokens` that `TrainedCodec.encode` gives the file's samples."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(dir=target.parent) as original,
            tempfile.TemporaryFile(dir=target.parent) as scratch,
            full_precision(codec.module),
        ):
            with opened(source) as audio:
                spool = Spool(original, audio.rate, audio.channels, checked_blocks(audio))
            check_scale(np.array(spool.peak), source, is_levelled=codec.loudness is not None)
            shape = (spool.length,) if codec.channels == 1 else (2, spool.length)
            channels = _channels(codec, spool, source)
            blocks, gain = as_taken(codec, channels, spool.rate, codec.loudness, scratch)
            chunks = codes_in_chunks(codec.module, blocks)
            codes = np.concatenate([chunk[:, :codebooks] for chunk in chunks])
    with atomic(target) as temporary:
        temporary.write_bytes(Tokens(codes, spool.rate, shape, gain, codec.vocabulary).to_bytes())


def _channels(codec: TrainedCodec, spool: Spool, source: Path) -> Iterator[np.ndarray]:
    """Returns the blocks with the channels that the codec takes, and says if any are lost."""

    def blocks() -> Iterator[np.ndarray]:
        return (block.T for block in spool.blocks(spool.length))

    if codec.channels == 2:
        return (as_stereo(block, source) for block in blocks())
    if spool.channels == 1:
        return (block[0] for block in blocks())
    channel = chosen_channel(np.sum([*map(channel_energies, blocks())], 0), codec.mono)
    taken = "are averaged" if channel is None else f"give way to channel {channel}"
    say(f"Warning: the codec is mono, so the {spool.channels} channels of {source} {taken}.")
    return (mean_of(block) if channel is None else block[channel] for block in blocks())


def decode_file(codec: TrainedCodec, source: Path, target: Path, codebooks: int | None) -> None:
    """Writes the audio that `TrainedCodec.decode` gives a .hvc file's tokens."""
    with source.open("rb") as file:
        data = file.read(len(MAGIC))  # by which a large file of another kind is refused unread
        tokens = from_bytes(data + file.read() if data == MAGIC else data, codec.vocabulary, source)
    codes, (rate, length) = (
        as_codes(tokens.codes, codec.module, codebooks),
        decoded_size(codec, tokens.sample_rate, tokens.shape[-1]),
    )

    def blocks() -> Iterator[np.ndarray]:
        for chunk in audio_in_chunks(codec.module, [codes]):
            yield np.ascontiguousarray(np.atleast_2d(chunk).T) / np.float32(tokens.gain)

    # Resampling may leave the audio a few samples short.
    silence = np.zeros((rate // 100, codec.channels), np.float32)
    audio = itertools.chain(resampled(blocks(), codec.output_rate, rate), [silence])
    with full_precision(codec.module):
        write_wav(target, first_samples(audio, length), rate, (length, codec.channels))

"""A trained codec for Python programs: audio in, tokens out, and back."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, overload

import numpy as np
import torch

from hvdac.audio.loudness import LevelRule
from hvdac.audio.signals import MonoRule, resample, with_length
from hvdac.codec import arrays, inference
from hvdac.codec.bitstream import MAGIC, Tokens, Vocabulary, from_bytes
from hvdac.codec.levels import gain_to
from hvdac.codec.stream import CodecStream
from hvdac.codec.usage import bits_per_frame, strides_of
from hvdac.extraction.extract import AsStored
from hvdac.formats.weights import Weights
from hvdac.models.interfaces import Codec
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError, explaining_memory

Array: TypeAlias = np.ndarray | torch.Tensor


class TrainedCodec:
    """What `hvdac.load` returns. It computes in fp32, and codes long audio in chunks."""

    module: Codec
    """The torch module, in eval mode."""
    loudness: float | None
    """The LUFS to which `encode` sets audio, or None if the codec takes it at its own level."""
    sample_rate: int
    """The sample rate that the encoder reads, in Hz."""
    output_rate: int
    """The sample rate that the decoder writes, which is `sample_rate` or a multiple of it."""
    channels: int
    """1 for a mono codec, and 2 for a stereo one."""
    frame_rate: float
    """Frames in a second."""
    codebook_sizes: tuple[int, ...]
    """The number of codes in each codebook. A VAE has no codebook."""
    codebook_strides: tuple[int, ...]
    """The frames over which each codebook repeats one code, such as (4, 2, 1) for SNAC."""
    bitrate: float | None
    """Bits in a second, with all codebooks. It is None for a VAE."""

    def __init__(
        self, module: Codec, loudness: LevelRule, mono: MonoRule = "mix", encoder: str = ""
    ) -> None:
        self.module, self.loudness = module, None if isinstance(loudness, tuple) else loudness
        self.sample_rate, self.output_rate = module.sample_rate, module.output_rate
        self.channels, self.mono = module.audio_channels, mono
        self.frame_rate = module.sample_rate / module.hop_length
        self.codebook_sizes = tuple(module.codebook_sizes)
        self.codebook_strides = tuple(strides_of(module))
        bits = bits_per_frame(self.codebook_sizes, self.codebook_strides)
        self.bitrate = bits * self.frame_rate if self.codebook_sizes else None
        frames = module.hop_length, module.frame_multiple, module.code_width()
        own = Vocabulary(
            encoder,
            self.sample_rate,
            self.channels,
            *frames,
            self.codebook_sizes,
            self.codebook_strides,
        )
        self._vocabulary = own

    def __repr__(self) -> str:
        frame = f"{self.module.code_width()} dimensions"
        if self.bitrate:
            frame = f"{len(self.codebook_sizes)} codebooks, {self.bitrate / 1000:.3g} kbit/s"
        rates = f"{self.sample_rate} Hz, {self.frame_rate:.4g} frames/s"
        return f"<{type(self.module).__name__}: {rates}, {frame}>"

    @overload
    def encode(self, audio: Array, sample_rate: int, *, keep_level: bool = False) -> Any: ...

    @overload
    def encode(
        self, audio: Sequence[Array], sample_rate: int, *, keep_level: bool = False
    ) -> list[Tokens]: ...

    def encode(self, audio: Any, sample_rate: int, *, keep_level: bool = False) -> Any:
        """Turns floating-point audio, [samples] or [channels, samples], into `Tokens`.

        The audio is resampled and levelled exactly as for a token store, so the codes are that
        store's. With `keep_level` it is not levelled. A mono codec takes several channels as its
        `data.mono` says, with a warning. A stereo codec takes mono audio as a source in the centre.

        A batch, which is a list of recordings or [batch, channels, samples], gives a list.
        """
        rate = arrays.as_rate(sample_rate)
        with full_precision(self.module), explaining_memory("this audio"):
            if arrays.is_batch(audio, 1):
                return [self._encode(one, rate, keep_level) for one in audio]
            return self._encode(audio, rate, keep_level)

    def decode(
        self,
        tokens: Tokens | Array | Sequence[Tokens | Array],
        *,
        codebooks: int | None = None,
        layout: arrays.Layout | None = None,
    ) -> Any:
        """Turns `Tokens` into float32 NumPy audio of the original's rate, length and level.

        A decoder with a higher rate than its encoder's always gives its `output_rate`.

        Bare codes [frames, codebooks], or SNAC's list of levels, give audio at the `output_rate`
        and the codec's loudness. For other libraries' [codebooks, frames], give the `layout`
        "codebooks_first". A shape that looks like that is refused unless the layout is given.

        `codebooks` keeps only the first so many, for a lower bitrate. A batch, which is a list or
        has one more axis, gives a list.
        """
        with full_precision(self.module), explaining_memory("these codes"):
            return self._decode_any(tokens, codebooks, layout)

    def from_bytes(self, data: bytes) -> Tokens:
        """Reads what `Tokens.to_bytes` gave, or a .hvc file's contents, for `decode`.

        It refuses data that is damaged, or that another encoder made.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UserError(f"The data is a {type(data).__name__}. Give bytes, such as a file's.")
        return from_bytes(bytes(data), self._vocabulary)

    def stream(self) -> CodecStream:
        """Returns a new stream of a causal codec, which codes one recording as it arrives."""
        with default_settings(tf32=False):
            stream = CodecStream(self.module, self.mono)
        if self.loudness is not None:
            warnings.warn(
                f"This codec was trained at {self.loudness:g} LUFS alone, and a stream does not "
                "level. Give it audio at that level, or train with data.loudness_range.",
                stacklevel=2,
            )
        return stream

    def _encode(self, audio: Any, rate: int, keep_level: bool) -> Tokens:
        given = arrays.as_audio(audio, self.channels, mono=self.mono)
        target = None if keep_level else self.loudness
        arrays.check_scale(given, "The audio", is_levelled=target is not None)
        shape = given.shape if arrays.dimensions_of(audio) == 1 else np.atleast_2d(given).shape
        return encode_blocks(self, [given], rate, shape, target, io.BytesIO())

    def _decode_any(self, given: Any, codebooks: int | None, layout: arrays.Layout | None) -> Any:
        if (stacked := arrays.from_levels(given, self.module)) is not None:
            given, layout = stacked, "frames_first"
        if getattr(given, "ndim", 0) == 4 and len(given) == 1:  # EnCodec's axis for its one chunk
            given = given[0]
        if arrays.is_batch(given, 2):
            return [self._decode_any(one, codebooks, layout) for one in given]
        return self._decode(given, codebooks, layout)

    def _decode(self, tokens: Any, codebooks: int | None, layout: arrays.Layout | None) -> Any:
        is_bare = not isinstance(tokens, Tokens)
        given = arrays.frames_first(tokens, self.module, layout) if is_bare else tokens.codes
        codes = arrays.as_codes(given, self.module, codebooks)
        audio = np.concatenate([*inference.audio_in_chunks(self.module, [codes])], -1)
        if is_bare:
            return audio
        rate, length = decoded_size(self, tokens.sample_rate, tokens.shape[-1])
        audio = with_length(resample(audio, self.output_rate, rate), length)
        return (audio / np.float32(tokens.gain)).reshape(*tokens.shape[:-1], length)


def codec_of(weights: Weights, device: str | torch.device) -> TrainedCodec:
    """Builds the weights' codec on a device."""
    module = weights.build().to(device)
    return TrainedCodec(module, weights.loudness, weights.mono, weights.encoder_digest())


def encode_blocks(
    codec: TrainedCodec,
    blocks: Iterable[np.ndarray],
    rate: int,
    shape: tuple[int, ...],
    loudness: float | None,
    scratch: IO[bytes],
) -> Tokens:
    """Encodes one recording that comes in blocks, which it may keep in the empty file `scratch`."""
    gain = 1.0
    with ExitStack() as held:
        # Otherwise the codec takes the audio as its own library would be given it.
        if codec.loudness is not None or rate != codec.sample_rate:
            new = AsStored(blocks, rate, codec.sample_rate, codec.channels, scratch)
            gain = gain_to(loudness, held.enter_context(closing(new)).loudness, new.peak)
            blocks = (block * np.float32(gain) for block in new.blocks())
        codes = np.concatenate([*inference.codes_in_chunks(codec.module, blocks)])
    return Tokens(codes, rate, shape, gain, codec._vocabulary)


def read_tokens(codec: TrainedCodec, path: Path) -> Tokens:
    """Reads a .hvc file. One of another kind is refused by its first bytes."""
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
        return from_bytes(start + file.read() if start == MAGIC else start, codec._vocabulary, path)


def decoded_size(codec: TrainedCodec, rate: int, samples: int) -> tuple[int, int]:
    """Returns a recording's rate and length once decoded: its own, unless the decoder upsamples."""
    new_rate = rate if codec.output_rate == codec.sample_rate else codec.output_rate
    return new_rate, max(round(samples * new_rate / rate), 1)


@contextmanager
def full_precision(codec: Codec) -> Iterator[None]:
    """Evaluates the codec in fp32 with no TF32, whatever the host program has set."""
    with default_settings(tf32=False), inference.evaluating(codec):
        yield

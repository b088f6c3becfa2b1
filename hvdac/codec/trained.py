"""A trained codec for Python programs: audio in, tokens out, and back."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Any, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from hvdac.audio.loudness import LevelRule
from hvdac.audio.signals import MonoRule, resample, with_length
from hvdac.codec import arrays, inference, tensors
from hvdac.codec.batching import decode_clips, encode_clips, pools
from hvdac.codec.bitstream import Tokens, Vocabulary, are_of, from_bytes
from hvdac.codec.levels import AsStored, gain_to
from hvdac.codec.stream import CodecStream
from hvdac.codec.usage import all_codebooks, bits_per_frame, strides_of
from hvdac.formats.weights import Weights
from hvdac.models.interfaces import Codec
from hvdac.torchkit.device import cudnn_flag
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError, explaining_memory

Array: TypeAlias = np.ndarray | Tensor
Lengths: TypeAlias = Sequence[int] | Tensor | None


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
        sizes, strides = all_codebooks(module)
        frames = module.hop_length, module.frame_multiple, len(sizes) or module.latent_dim
        self.vocabulary = Vocabulary(
            encoder, self.sample_rate, self.channels, *frames, sizes, strides
        )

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
            target, is_batch = None if keep_level else self.loudness, arrays.is_batch(audio, 1)
            given = (self._prepared(one, rate, target) for one in (audio if is_batch else [audio]))
            found = []
            for pool in pools(given, lambda one: one[0].shape[-1] / self.sample_rate):
                codes = encode_clips(self.module, [samples for samples, _, _ in pool])
                for own, (_, shape, gain) in zip(codes, pool, strict=True):
                    found.append(Tokens(own, rate, shape, gain, self.vocabulary))
        return found if is_batch else found[0]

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
            checked: list[tuple[np.ndarray, Tokens | None]] = []
            places = self._gather(tokens, codebooks, layout, checked)
            decoded = decode_clips(self.module, [codes for codes, _ in checked])

        def restored(place: Any) -> Any:
            if isinstance(place, list):
                return [*map(restored, place)]
            return self._restored(decoded[place], checked[place][1])

        return restored(places)

    def encode_tensor(
        self, audio: Tensor, lengths: Lengths = None, *, keep_level: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Turns a batch [batch, channels, samples] at `sample_rate` into codes on its own device.

        Returns the codes [batch, frames, codebooks], and each recording's number of frames, after
        which its codes are zeros. `lengths` are the recordings' samples, if they are padded.
        Setting their level takes a copy to the host, which `keep_level` avoids.
        """
        audio, own = tensors.checked_audio(self.module, audio, lengths)
        with full_precision(self.module), explaining_memory("this audio"):
            if self.loudness is not None and not keep_level:
                clips = (row[:, :n] for row, n in zip(audio.cpu().numpy(), own, strict=True))
                rows = (self._prepared(x, self.sample_rate, self.loudness)[0] for x in clips)
                levelled = np.stack([with_length(x, audio.shape[2]) for x in rows])
                audio = torch.from_numpy(levelled).to(audio.device)
            return tensors.encode(self.module, audio, own)

    def decode_tensor(self, codes: Tensor, lengths: Lengths = None) -> Tensor:
        """Turns codes [batch, frames, codebooks] into [batch, channels, samples] on their device.

        `lengths` are the recordings' frames, after which their audio is zeros. Floats are taken as
        `latents`, and get gradients. The audio is at the `output_rate` and the codec's loudness.
        """
        needs_gradient = torch.is_grad_enabled()
        has_lstm = any(isinstance(layer, torch.nn.LSTM) for layer in self.module.modules())
        # cuDNN's LSTM has no backward pass in eval mode.
        backend = cudnn_flag("enabled", False) if has_lstm and needs_gradient else nullcontext()
        with full_precision(self.module), torch.set_grad_enabled(needs_gradient), backend:
            return tensors.decode(self.module, codes, lengths)

    def latents(self, codes: Tensor, lengths: Lengths = None) -> Tensor:
        """Turns codes [batch, frames, codebooks] into the decoder's input, [batch, frames, n]."""
        with full_precision(self.module):
            return tensors.latents(self.module, codes, lengths)

    def from_bytes(self, data: bytes) -> Tokens:
        """Reads what `Tokens.to_bytes` gave, or a .hvc file's contents, for `decode`.

        It refuses data that is damaged, or that another encoder made.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UserError(f"The data is a {type(data).__name__}. Give bytes, such as a file's.")
        return from_bytes(bytes(data), self.vocabulary)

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

    def _prepared(
        self, audio: Any, rate: int, target: float | None
    ) -> tuple[np.ndarray, tuple[int, ...], float]:
        """Returns a recording as the encoder takes it, its own shape, and the gain between them."""
        given = arrays.as_audio(audio, self.channels, mono=self.mono)
        arrays.check_scale(given, "The audio", is_levelled=target is not None)
        shape = given.shape if arrays.dimensions_of(audio) == 1 else np.atleast_2d(given).shape
        blocks, gain = as_taken(self, [given], rate, target, io.BytesIO())
        return np.concatenate([*blocks], -1), shape, gain

    def _gather(
        self, given: Any, codebooks: int | None, layout: arrays.Layout | None, checked: list[Any]
    ) -> Any:
        """Adds each recording's codes and any `Tokens` to `checked`.

        Returns their places there, in lists that nest as `given` does.
        """
        if (stacked := arrays.from_levels(given, self.module)) is not None:
            given, layout = stacked, "frames_first"
        if getattr(given, "ndim", 0) == 4 and len(given) == 1:  # EnCodec's axis for its one chunk
            given = given[0]
        if arrays.is_batch(given, 2):
            return [self._gather(one, codebooks, layout, checked) for one in given]
        tokens = given if isinstance(given, Tokens) else None
        if tokens and not are_of(tokens, self.vocabulary):
            raise UserError(
                "These Tokens are from another encoder, so they would decode to noise. Give them "
                "to the codec that made them, or if the two do share their codes, give `.codes`."
            )
        codes = tokens.codes if tokens else arrays.frames_first(given, self.module, layout)
        checked.append((arrays.as_codes(codes, self.module, codebooks), tokens))
        return len(checked) - 1

    def _restored(self, audio: np.ndarray, tokens: Tokens | None) -> np.ndarray:
        """Gives decoded audio the rate, length and level that any `tokens` record."""
        if tokens is None:
            return audio
        rate, length = decoded_size(self, tokens.sample_rate, tokens.shape[-1])
        audio = with_length(resample(audio, self.output_rate, rate), length)
        return (audio / np.float32(tokens.gain)).reshape(*tokens.shape[:-1], length)


def codec_of(weights: Weights, device: str | torch.device) -> TrainedCodec:
    """Builds the weights' codec on a device."""
    module = weights.build().to(device)
    return TrainedCodec(module, weights.loudness, weights.mono, weights.encoder_digest())


def as_taken(
    codec: TrainedCodec,
    blocks: Iterable[np.ndarray],
    rate: int,
    loudness: float | None,
    scratch: IO[bytes],
) -> tuple[Iterable[np.ndarray], float]:
    """Returns a recording's blocks as a token store's encoder would get them, and their gain.

    It may keep them in the empty file `scratch`.
    """
    if codec.loudness is None and rate == codec.sample_rate:  # as its own library is given them
        return blocks, 1.0
    new = AsStored(blocks, rate, codec.sample_rate, codec.channels, scratch)
    gain = gain_to(loudness, new.loudness, new.peak)
    return (block * np.float32(gain) for block in new.blocks()), gain


def decoded_size(codec: TrainedCodec, rate: int, samples: int) -> tuple[int, int]:
    """Returns a recording's rate and length once decoded: its own, unless the decoder upsamples."""
    new_rate = rate if codec.output_rate == codec.sample_rate else codec.output_rate
    return new_rate, max(round(samples * new_rate / rate), 1)


@contextmanager
def full_precision(codec: Codec) -> Iterator[None]:
    """Evaluates the codec in fp32 with no TF32, whatever the host program has set."""
    with default_settings(tf32=False), inference.evaluating(codec):
        yield

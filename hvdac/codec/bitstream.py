"""`Tokens`, and their bytes, which are what a .hvc file holds. docs/formats.md has the layout."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hvdac.util.errors import UserError
from hvdac.util.varint import read_varint, varint

MAGIC = b"HVC"
_VERSION = 1
_ID_BYTES = _CHECKSUM_BYTES = 4
_GAIN = struct.Struct("<f")
_RATES = range(1000, 3_072_001)  # as for a source file
_WORD_BITS = 63


class Vocabulary(NamedTuple):
    """Which tokens a codec has. Every decoder of the same tokens has the same."""

    encoder: str  # the digest of the weights that decide the codes
    sample_rate: int
    channels: int
    hop_length: int
    frame_multiple: int
    width: int  # the codebooks, or a VAE's dimensions
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def identity(self) -> bytes:
        return bytes.fromhex(self.encoder)[:_ID_BYTES]


@dataclass(frozen=True, eq=False)
class Tokens:
    """The codes of one recording, with what `decode` needs to restore its length and level."""

    codes: np.ndarray
    """int64 [frames, codebooks], or a VAE's latents as float32 [frames, dimensions]."""
    sample_rate: int
    """The recording's own sample rate."""
    shape: tuple[int, ...]
    """The shape of the audio that was coded: [samples], or [channels, samples]."""
    gain: float
    """The factor by which the audio was multiplied before it was encoded."""
    _vocabulary: Vocabulary | None = field(default=None, repr=False)

    def to_bytes(self) -> bytes:
        """Returns the contents of a .hvc file, which `TrainedCodec.from_bytes` reads."""
        if not ((own := self._vocabulary) and own.encoder):
            raise UserError("These Tokens name no codec. Get them from `hvdac.load(...).encode`.")
        codes = np.asarray(self.codes)
        _check_codes(codes, own)
        rate = 0 if self.sample_rate == own.sample_rate else self.sample_rate
        channels = self.shape[0] if len(self.shape) == 2 else 0
        samples, (frames, width) = self.shape[-1], codes.shape
        if problem := _wrong_in_header(
            own, self.sample_rate, channels, samples, frames, width, self.gain
        ):
            raise UserError(f"These Tokens have {problem}. Keep their fields as `encode` set them.")
        numbers = rate, channels, samples, frames, width
        data = MAGIC + bytes([_VERSION]) + own.identity() + b"".join(map(varint, numbers))
        data += _GAIN.pack(self.gain) + _packed(codes, own)
        return data + _checksum(data)


def are_of(tokens: Tokens, own: Vocabulary) -> bool:
    """Tells whether the tokens are of this encoder, or either names none."""
    theirs = tokens._vocabulary.encoder if tokens._vocabulary else ""
    return theirs == own.encoder or not (theirs and own.encoder)


def from_bytes(data: bytes, own: Vocabulary, name: object = "The data") -> Tokens:
    """Reads what `Tokens.to_bytes` gave. Nothing is allocated before the sizes are known to fit."""
    if not data.startswith(MAGIC):
        raise UserError(f"{name} is no .hvc file. Make one with `hvdac encode` or `to_bytes`.")
    if _checksum(body := data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise UserError(f"{name} is cut short or damaged. Fetch or encode it again.")
    file = io.BytesIO(body[len(MAGIC) :])
    if file.read(1) != bytes([_VERSION]):
        raise UserError(f"{name} is from a later hvdac. Upgrade hvdac.")
    if (encoder := file.read(_ID_BYTES)) != own.identity():
        raise UserError(
            f"{name} is from the encoder {encoder.hex()}, and this model's is "
            f"{own.identity().hex()}, so it would decode to noise. Give the model and the "
            "checkpoint that encoded it, or another decoder of that model's tokens."
        )
    try:
        rate, channels, samples, frames, width = (read_varint(file) for _ in range(5))
        (gain,), rate = _GAIN.unpack(file.read(_GAIN.size)), rate or own.sample_rate
        if problem := _wrong_in_header(own, rate, channels, samples, frames, width, gain):
            raise ValueError(problem)
        codes = _unpacked(file.read(), frames, width, own)
    except (ValueError, struct.error) as error:
        cause = error if isinstance(error, ValueError) else "no whole header"
        raise UserError(f"{name} is damaged: it has {cause}. Encode it again.") from error
    return Tokens(codes, rate, (channels, samples) if channels else (samples,), gain, own)


def _wrong_in_header(
    own: Vocabulary, rate: int, channels: int, samples: int, frames: int, width: int, gain: float
) -> str | None:
    """Says which of a header's numbers cannot be right, if any."""
    if rate not in _RATES:
        return f"a sample rate of {rate} Hz"
    if max(channels, 1) != own.channels:
        return f"{channels} channels"
    if not (1 if own.sizes else own.width) <= width <= own.width:
        return f"{width} values in a frame"
    if not 1e-30 < gain < 1e30:
        return f"a gain of {gain}"
    # Resampling rounds the length, and padding adds less than a group of frames.
    padding = frames * own.hop_length - samples * own.sample_rate / rate
    is_whole = samples and frames and not frames % own.frame_multiple
    if not (is_whole and -1 <= padding <= own.hop_length * own.frame_multiple + 1):
        return f"{frames:,} frames for {samples:,} samples"
    return None


def _check_codes(codes: np.ndarray, own: Vocabulary) -> None:
    """Refuses codes that their bytes would not give back."""
    is_valid = codes.ndim == 2 and codes.dtype.kind in ("iu" if own.sizes else "f")
    if is_valid and np.isfinite(codes).all():
        columns = zip(
            codes.T.astype(np.int64) if own.sizes else (), own.sizes, own.strides, strict=False
        )
        if all(np.array_equal(x[::n].repeat(n) % size, x) for x, size, n in columns):
            return
    raise UserError("These Tokens hold codes that their codec cannot decode. Encode them again.")


def _packed(codes: np.ndarray, own: Vocabulary) -> bytes:
    if not own.sizes:
        return codes.astype("<f4").tobytes()
    bits = []
    for column, size, stride in zip(codes.T, own.sizes, own.strides, strict=False):
        digits = column[::stride].astype(np.int64)
        for words, length, width in _runs(len(digits), size):
            run, digits = np.split(digits, [words * length])
            values = run.reshape(words, length) @ _place_values(size, length)
            whole = np.unpackbits(values.astype(">i8").view(np.uint8)).reshape(words, 64)
            bits.append(whole[:, 64 - width :].ravel())
    return np.packbits(np.concatenate(bits)).tobytes()


def _unpacked(payload: bytes, frames: int, width: int, own: Vocabulary) -> np.ndarray:
    books = [*zip(own.sizes[:width], own.strides, strict=False)]
    runs = [[*_runs(frames // stride, size)] for size, stride in books]
    needed = sum(words * bits for book in runs for words, _, bits in book)
    if len(payload) != (wanted := -(-needed // 8) if books else 4 * frames * width):
        raise ValueError(f"{len(payload):,} bytes of codes, where its header claims {wanted:,}")
    if not books:
        latents = np.frombuffer(payload, "<f4").reshape(frames, width)
        if not np.isfinite(latents).all():
            raise ValueError("latents that are not finite")
        return latents.astype(np.float32)
    rest, columns = np.unpackbits(np.frombuffer(payload, np.uint8)), []
    for (size, stride), book in zip(books, runs, strict=True):
        digits = []
        for words, length, bits in book:
            run, rest = np.split(rest, [words * bits])
            whole = np.pad(run.reshape(words, bits), [(0, 0), (64 - bits, 0)])
            values = np.packbits(whole, 1).view(">i8")  # [words, 1]
            if (values >= size**length).any():
                raise ValueError("a code beyond its codebook")
            digits.append((values // _place_values(size, length) % size).ravel())
        columns.append(np.concatenate(digits).repeat(stride))
    return np.stack(columns, 1)


def _runs(count: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Divides so many codes into words, and yields (words, codes in each, bits of each).

    A word is a number in base `size`, so that a size such as 1000 wastes almost no bits.
    """
    full = max(n for n in range(1, _WORD_BITS + 1) if size**n <= 1 << _WORD_BITS)
    for words, length in (count // full, full), (1, count % full):
        if words and length:
            yield words, length, (size**length - 1).bit_length()


def _place_values(size: int, length: int) -> np.ndarray:
    return np.array([size**place for place in reversed(range(length))], np.int64)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")

"""What `evaluate` can score: a neural codec, Opus, or the files that any other system has made."""

import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import av
import numpy as np
import soundfile
import soxr

from hvdac.data.decode import read_whole
from hvdac.data.sampler import Sampling
from hvdac.data.store import Store
from hvdac.tasks.codec.codebooks import bits_per_frame
from hvdac.tasks.codec.inference import at_bitrates
from hvdac.tasks.codec.trained import TrainedCodec, full_precision
from hvdac.util.errors import UserError

_OPUS_RATES = 8000, 12000, 16000, 24000, 48000
_LONGEST_NAME = 200  # bytes; file systems take 255, and a temporary name needs some of those
_LENGTH_TOLERANCE = 0.25  # seconds by which a decoded file may differ, for a codec's last frame


class Piece(NamedTuple):
    """Part of a recording, as it is scored."""

    samples: np.ndarray  # after the gain
    gain: float
    recording: int
    start: int


class Coded(NamedTuple):
    """What a system makes of a piece, at each of its settings."""

    audio: dict[int | None, np.ndarray]  # by the number of codebooks, if there are codebooks
    bits: dict[int | None, float | None]
    codes: np.ndarray | None = None  # [codebooks, frames]


class System(Protocol):
    loudness: float  # to which recordings are set first
    settings: Sequence[int | None]
    codebook_sizes: Sequence[int]

    def code(self, piece: Piece, rate: int) -> Coded:
        """Returns audio of the piece's own rate and length."""


class Neural:
    """A trained codec. Audio is resampled to its rate and back, if that is not the store's."""

    def __init__(self, codec: TrainedCodec, codebooks: Sequence[int]) -> None:
        self._codec, self._codebooks = codec, codebooks
        self.settings: Sequence[int | None] = codebooks
        self.loudness = codec.loudness
        self.codebook_sizes: Sequence[int] = codec.codebook_sizes

    def code(self, piece: Piece, rate: int) -> Coded:
        codec, length = self._codec, len(piece.samples)
        given = _resampled(piece.samples, rate, codec.sample_rate)
        with full_precision(codec.module):
            fakes, codes = at_bitrates(codec.module, given, self._codebooks)
        coded = Coded({}, {}, codes[0].cpu().numpy())
        for kept, fake in fakes.items():
            coded.audio[kept] = _fitted(
                _resampled(fake.cpu().numpy(), codec.sample_rate, rate), length
            )
            frames = codec.frame_rate * length / rate
            coded.bits[kept] = bits_per_frame(codec.codebook_sizes[:kept]) * frames
        return coded


class Opus:
    """libopus through PyAV, at a variable bitrate in frames of 20 ms."""

    loudness = Sampling.loudness
    settings: Sequence[int | None] = (None,)
    codebook_sizes: Sequence[int] = ()

    def __init__(self, kilobits: str) -> None:
        if not re.fullmatch(r"\d+(\.\d+)?", kilobits) or not 5 <= float(kilobits) <= 256:
            raise UserError(
                f"opus:{kilobits} has no bitrate of 5 to 256 kbit/s. Write as in opus:6."
            )
        self._bitrate = round(1000 * float(kilobits))

    def code(self, piece: Piece, rate: int) -> Coded:
        own_rate = next((one for one in _OPUS_RATES if one >= rate), _OPUS_RATES[-1])
        frame = av.AudioFrame.from_ndarray(
            _resampled(piece.samples, rate, own_rate)[None], "flt", "mono"
        )
        frame.sample_rate, frame.pts, file = own_rate, 0, io.BytesIO()
        # An Ogg file records the encoder's delay, and its decoder then takes that off again.
        with av.open(file, "w", "ogg") as container:
            stream = container.add_stream("libopus", own_rate, layout="mono")
            assert isinstance(stream, av.AudioStream)
            stream.bit_rate, stream.format = self._bitrate, "flt"
            packets = [*stream.encode(frame), *stream.encode(None)]
            bits = 8 * sum(packet.size for packet in packets)  # without the container's own
            container.mux(packets)
        # libsndfile decodes with libopus. FFmpeg's own decoder is late at low bitrates.
        decoded, decoded_rate = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")
        audio = _fitted(_resampled(decoded, decoded_rate, rate), len(piece.samples))
        return Coded({None: audio}, {None: bits})


class Decoded:
    """A folder with a file for each recording, at the original's level and with no delay."""

    loudness = Sampling.loudness
    settings: Sequence[int | None] = (None,)
    codebook_sizes: Sequence[int] = ()

    def __init__(self, folder: Path, store: Store, recordings: Sequence[int]) -> None:
        if not folder.is_dir():
            raise UserError(f"decoded:{folder} is no folder. Give the folder of the decoded files.")
        self._store, self._files = store, {}
        self._read = functools.lru_cache(1)(self._whole)
        by_stem: dict[Path, list[Path]] = {}
        for file in sorted(path for path in folder.rglob("*.*") if path.is_file()):
            if file.suffix.lower() not in (".txt", ".json", ".lab"):
                by_stem.setdefault(file.relative_to(folder).with_suffix(""), []).append(file)
        names = file_names(store.column("id").tolist())
        for number in recordings:
            found = by_stem.get(stem := names[number].with_suffix(""), [])
            if len(found) != 1:
                raise UserError(
                    f"{folder} has {len(found)} files for {store.recording(number).id}. "
                    f"Give it exactly one, named {stem}.wav or with another extension of audio."
                )
            self._files[number] = found[0]

    def code(self, piece: Piece, rate: int) -> Coded:
        samples = self._read(piece.recording)[piece.start : piece.start + len(piece.samples)]
        return Coded({None: samples * np.float32(piece.gain)}, {None: None})

    def _whole(self, number: int) -> np.ndarray:
        file, rate, length = (
            self._files[number],
            self._store.sample_rate,
            int(self._store.lengths[number]),
        )
        channels, own_rate = read_whole(file)
        if abs(len(channels) / own_rate - length / rate) > _LENGTH_TOLERANCE:
            raise UserError(
                f"{file} lasts {len(channels) / own_rate:.2f} s, but its original lasts "
                f"{length / rate:.2f} s. Decode the whole recording, and only that."
            )
        return _fitted(_resampled(channels.mean(1), own_rate, rate), length)


def file_names(ids: Sequence[str]) -> list[Path]:
    """Turns ids into distinct WAV files within a folder, whatever text the ids hold."""
    names: dict[Path, None] = {}
    for number, text in enumerate(ids):
        without_extension = re.sub(r"\.[A-Za-z][A-Za-z\d]{1,3}$", "", text)
        parts = [part.lstrip(".") for part in without_extension.split("/")]
        parts = [part.encode()[:_LONGEST_NAME].decode(errors="ignore") for part in parts if part]
        name = Path("/".join(parts or ["unnamed"]) + ".wav")
        while name in names:
            name = name.with_stem(f"{name.stem}-{number}")
        names[name] = None
    return list(names)


def _resampled(samples: np.ndarray, source: int, target: int) -> np.ndarray:
    if source == target:
        return samples
    length = max(round(len(samples) * target / source), 1)
    return _fitted(soxr.resample(samples, source, target), length)


def _fitted(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))

"""What `evaluate` can score: a neural codec, Opus, or the files that any other system has made."""

import io
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import av
import numpy as np
import soundfile
import torch

from hvdac.audio.decode import checked_blocks, opened, resampled
from hvdac.audio.signals import MonoRule, as_mono, resample, with_length
from hvdac.audio.spool import Spool
from hvdac.codec.batching import decode_clips, encode_clips
from hvdac.codec.inference import as_original, at_bitrates, device_of
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.codec.usage import bits_per_frame
from hvdac.formats.original import encoder_of
from hvdac.sampling.sampler import SCORING_LOUDNESS
from hvdac.scores.alignment import LONGEST_DELAY
from hvdac.store.names import file_names
from hvdac.store.store import Store
from hvdac.util import host
from hvdac.util.errors import UserError

_OPUS_RATES = 8000, 12000, 16000, 24000, 48000
_LENGTH_TOLERANCE = 0.25  # seconds by which a decoded file may differ, for a codec's last frame


class Piece(NamedTuple):
    """Part of a recording, as it is scored."""

    samples: np.ndarray  # after the gain, with the channels that the system takes
    gain: float
    recording: int
    start: int


class Coded(NamedTuple):
    """What a system makes of a piece, at each of its settings."""

    audio: dict[int | None, np.ndarray]  # by the number of codebooks, if there are codebooks
    bits: dict[int | None, float | None]
    codes: np.ndarray | None = None  # [codebooks, frames]
    frame_rate: float = 0


class System(Protocol):
    loudness: float | None  # to which recordings are set first
    channels: int  # that it is given
    mono: MonoRule
    settings: Sequence[int | None]
    codebook_sizes: Sequence[int]
    codebook_strides: Sequence[int]
    device: torch.device  # which sizes its batches

    def code(self, piece: Piece, rate: int) -> Coded:
        """Returns audio of the piece's own rate and length."""

    def code_clips(self, pieces: Sequence[Piece], rate: int) -> list[Coded]:
        """Returns what `code` would for each of many short pieces, perhaps sooner."""


class Neural:
    """A trained codec. Audio is resampled to its rate and back, if that is not the store's."""

    def __init__(self, codec: TrainedCodec, codebooks: Sequence[int | None]) -> None:
        self._codec, self.settings, self.device = codec, codebooks, device_of(codec.module)
        self.loudness, self.channels, self.mono = codec.loudness, codec.channels, codec.mono
        self.codebook_sizes: Sequence[int] = codec.codebook_sizes
        self.codebook_strides: Sequence[int] = codec.codebook_strides

    def code(self, piece: Piece, rate: int) -> Coded:
        with full_precision(self._codec.module):
            fakes, codes = at_bitrates(self._codec.module, piece.samples, rate, self.settings)
        return self._coded(fakes, codes[0].cpu().numpy(), piece.samples.shape[-1] / rate)

    def code_clips(self, pieces: Sequence[Piece], rate: int) -> list[Coded]:
        module, encoder = self._codec.module, encoder_of(self._codec.module)
        given = [resample(piece.samples, rate, module.sample_rate) for piece in pieces]
        with full_precision(module):
            codes = encode_clips(
                module, [with_length(x, encoder.padded_length(x.shape[-1])) for x in given]
            )
            decoded = {k: decode_clips(module, [x[:, :k] for x in codes]) for k in self.settings}
        found = []
        for number, (piece, own) in enumerate(zip(pieces, given, strict=True)):
            sizes = own.shape[-1], rate, piece.samples.shape[-1]
            fakes = {k: as_original(module, x[number], *sizes) for k, x in decoded.items()}
            found.append(self._coded(fakes, codes[number].T, piece.samples.shape[-1] / rate))
        return found

    def _coded(
        self, fakes: dict[int | None, np.ndarray], codes: np.ndarray, seconds: float
    ) -> Coded:
        codec = self._codec
        if not codec.codebook_sizes:
            return Coded(fakes, {None: None})
        frames, strides = codec.frame_rate * seconds, codec.codebook_strides
        bits = {k: bits_per_frame(codec.codebook_sizes[:k], strides) * frames for k in fakes}
        return Coded(fakes, {**bits}, codes, codec.frame_rate)


class _Baseline:
    """What the systems with no codebooks share."""

    loudness: float | None = SCORING_LOUDNESS
    channels = 1
    mono: MonoRule = "mix"
    settings: Sequence[int | None] = (None,)
    codebook_sizes: Sequence[int] = ()
    codebook_strides: Sequence[int] = ()
    device = torch.device("cpu")

    def code(self, piece: Piece, rate: int) -> Coded:
        raise NotImplementedError

    def code_clips(self, pieces: Sequence[Piece], rate: int) -> list[Coded]:
        return [self.code(piece, rate) for piece in pieces]


class Opus(_Baseline):
    """libopus through PyAV, in mono, at a variable bitrate in frames of 20 ms."""

    def __init__(self, kilobits: str) -> None:
        if not re.fullmatch(r"\d+(\.\d+)?", kilobits) or not 5 <= float(kilobits) <= 256:
            raise UserError(
                f"opus:{kilobits} has no bitrate of 5 to 256 kbit/s. Write as in opus:6."
            )
        self._bitrate = round(1000 * float(kilobits))

    def code(self, piece: Piece, rate: int) -> Coded:
        own_rate = next((one for one in _OPUS_RATES if one >= rate), _OPUS_RATES[-1])
        frame = av.AudioFrame.from_ndarray(
            resample(piece.samples, rate, own_rate)[None], "flt", "mono"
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
        audio = with_length(resample(decoded, decoded_rate, rate), len(piece.samples))
        return Coded({None: audio}, {None: bits})


class Decoded(_Baseline):
    """A folder with a file for each recording."""

    def __init__(self, folder: Path, store: Store, recordings: Sequence[int]) -> None:
        if not folder.is_dir():
            raise UserError(f"decoded:{folder} is no folder. Give the folder of the decoded files.")
        self._store, self._files = store, {}
        self._temporary = tempfile.TemporaryFile()  # noqa: SIM115
        host.undo_later(self._temporary.close)
        self._current: tuple[int, Spool] | None = None
        by_stem: dict[Path, list[Path]] = {}
        for file in sorted(path for path in folder.rglob("*.*") if path.is_file()):
            if file.suffix.lower() not in (".txt", ".json", ".lab"):
                by_stem.setdefault(file.relative_to(folder).with_suffix(""), []).append(file)
        names, _ = file_names(store.column("id").tolist(), store.column("path").tolist())
        for number in recordings:
            found = by_stem.get(stem := Path(names[number]).with_suffix(""), [])
            if len(found) != 1:
                raise UserError(
                    f"{folder} has {len(found)} files for {store.recording(number).id}. "
                    f"Give it exactly one, named {stem}.wav or with another extension of audio."
                )
            self._files[number] = found[0]

    def code(self, piece: Piece, rate: int) -> Coded:
        if not self._current or self._current[0] != piece.recording:
            self._current = piece.recording, self._read(piece.recording)
        samples = self._current[1].read(piece.start, piece.start + len(piece.samples)).T
        audio = samples if len(samples) == 2 else as_mono(samples)
        return Coded({None: audio * np.float32(piece.gain)}, {None: None})

    def _read(self, number: int) -> Spool:
        """Decodes a recording's file, at the store's rate, in place of the one before."""
        file, rate = self._files[number], self._store.sample_rate
        self._temporary.truncate(self._temporary.seek(0))
        with opened(file) as audio:
            blocks = resampled(checked_blocks(audio), audio.rate, rate)
            spool = Spool(self._temporary, rate, audio.channels, filter(len, blocks))
        found, wanted = spool.length / rate, self._store.lengths[number] / rate
        if not -_LENGTH_TOLERANCE <= found - wanted <= _LENGTH_TOLERANCE + LONGEST_DELAY:
            raise UserError(
                f"{file} lasts {found:.2f} s, but its original lasts {wanted:.2f} s. Decode the "
                "whole recording, and only that."
            )
        return spool

"""A causal decoder that makes its own phase: pulses at a predicted pitch, and noise, are filtered.

Each hop of those two sources goes through its own minimum-phase filters, whose tails are added to
the hops after it. So no sample waits for a later frame, and nothing is iterated. The sources and
their filters follow the neural homomorphic vocoder (Liu et al., 2020).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.interfaces import Batch, Codec, CodecOutput, CodeWindow
from hvdac.models.spectral import pitch
from hvdac.models.spectral.networks import KERNEL, blocks_of, spectral_losses
from hvdac.torchkit.device import autocast
from hvdac.torchkit.past import recall, remember
from hvdac.torchkit.spectra import InvertibleStft, hann_window
from hvdac.util.settings import Repeats, Whole, Width, check_parameters

_FILTER_HOPS = 4  # the length of a hop with its tail
_NOISE_HOPS = 256  # after which the noise repeats
_LARGEST_LOG_GAIN = 3
_SHARPNESS = 6  # which keeps the mean of the predicted pitches at their mode
_NEAR_THE_MODE = 0.09  # octaves
_TARGET_SPREAD = 0.04  # octaves


@dataclass(frozen=True)
class DecoderSizes:
    """The decoder has blocks of `width` for each frame, and then narrower ones for each hop."""

    mel_bands: Width = 80
    width: Width = 192
    decoder_blocks: Repeats = 2
    hop_width: Width = 96
    hop_blocks: Whole = 2

    def __post_init__(self) -> None:
        blocks = self.decoder_blocks * self.width**2 + self.hop_blocks * self.hop_width**2
        check_parameters(4 * blocks + self.mel_bands * self.hop_width)


class Decoded(NamedTuple):
    audio: Tensor  # [batch, channels, samples]
    pitch_logits: Tensor  # [batch, hops, pitches]
    voicing_logit: Tensor  # [batch, hops, 1]


class SourceFilterDecoder(nn.Module):
    """Turns latents [batch, width, frames] into `Decoded`, with `stride` hops for each frame."""

    pitches: Tensor
    filter_shapes: Tensor  # [bands, bins * 2]
    noise: Tensor  # [hops, hop]

    def __init__(
        self, sizes: DecoderSizes, rate: int, hop: int, stride: int, channels: int = 1
    ) -> None:
        super().__init__()
        self.rate, self.hop, self.stride, self.channels = rate, hop, stride, channels
        self.blocks = blocks_of(sizes.width, sizes.decoder_blocks, causal=True)
        self.upsample = nn.Linear(sizes.width, stride * sizes.hop_width)
        self.hop_blocks = blocks_of(sizes.hop_width, sizes.hop_blocks, causal=True)
        self.norm = nn.LayerNorm(sizes.hop_width)
        self.gains = nn.Linear(sizes.hop_width, channels * 2 * sizes.mel_bands)
        self.pitch = nn.Linear(sizes.hop_width, len(pitch.PITCHES) + 1)
        shapes = _filter_shapes(rate, _FILTER_HOPS * hop, sizes.mel_bands)
        constants = {"pitches": pitch.PITCHES, "filter_shapes": shapes, "noise": _flat_noise(hop)}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, latents: Tensor, cut: Callable[[Tensor], Tensor] | None = None) -> Decoded:
        """`cut` keeps the frames of [batch, width, frames] that are not merely context."""
        x = self.blocks(latents.mT)
        x = self.upsample(cut(x.mT).mT if cut else x)
        x = self.hop_blocks(x.reshape(x.shape[0], -1, self.gains.in_features))
        with autocast(x.device, torch.float32):
            x = self.norm(x.float())
            logits, voicing = self.pitch(x).split(len(self.pitches), 2)
            sources = self._pulses(logits.detach(), voicing.detach()), self._noise(x)
            audio = self._filtered(sources, (self.gains(x) - 4).clamp(max=_LARGEST_LOG_GAIN))
            return Decoded(audio, logits, voicing)

    def _pulses(self, logits: Tensor, voicing: Tensor) -> Tensor:
        """Returns band-limited pulses [batch, hops, hop] of unit power, with no constant part."""
        # The phase adds up every error in the pitch, so that is averaged in float64.
        weights = (_SHARPNESS * logits).softmax(2).double()
        if not self.training:
            # A mean of two distant modes magnifies rounding, so streams would differ from one pass.
            mode = self.pitches[logits.argmax(2, keepdim=True)]
            weights = weights * ((self.pitches - mode).abs() < _NEAR_THE_MODE)
        octaves = (weights * self.pitches).sum(2, keepdim=True) / weights.sum(2, keepdim=True)
        exact = 2**octaves * (pitch.LOWEST / self.rate)  # in cycles for each sample
        frequency, gate = exact.float(), ((voicing + 3) / 2).clamp(0, 1)
        start = _running_phase(exact[:, :, 0] * self.hop, gate[:, :, 0] == 0)
        phase = start[:, :, None] + frequency * torch.arange(self.hop, device=logits.device)
        angle = (phase - phase.floor() - 0.5).abs() * torch.pi / frequency + 1e-6
        return (angle.sin() / angle - frequency) * (gate / frequency.sqrt())

    def _noise(self, x: Tensor) -> Tensor:
        """Returns [batch, hops, channels, hop], from a table, so that decoding can be repeated."""
        rows = recall(x, 1) + torch.arange(x.shape[1] + 1, device=x.device) % _NOISE_HOPS
        remember(rows[:, -1:] % _NOISE_HOPS)
        offsets = torch.arange(self.channels, device=x.device) * (_NOISE_HOPS // 2)
        return F.embedding((rows[:, :-1, None].long() + offsets) % _NOISE_HOPS, self.noise)

    def _filtered(self, sources: tuple[Tensor, Tensor], log_gains: Tensor) -> Tensor:
        """Filters the pulses and the noise by their bands' log gains, and adds up the tails."""
        (pulses, noise), size = sources, _FILTER_HOPS * self.hop
        both = torch.stack([pulses[:, :, None].expand_as(noise), noise], 3)
        source = torch.fft.rfft(both, size)
        real, imaginary = source.real, source.imag  # [batch, hops, channels, sources, bins]
        shaped = log_gains.unflatten(2, (self.channels, 2, -1)) @ self.filter_shapes
        log_gain, phase = shaped.chunk(2, -1)
        cos, sin = (gain := log_gain.exp()) * phase.cos(), gain * phase.sin()
        parts = (real * cos - imaginary * sin).sum(3), (real * sin + imaginary * cos).sum(3)
        pieces = torch.fft.irfft(torch.complex(*parts), size)
        total = F.pad(
            recall(pieces, self.channels, size - self.hop), (0, pieces.shape[1] * self.hop)
        )
        for delay, part in enumerate(pieces.transpose(1, 2).split(self.hop, 3)):
            total = total + F.pad(
                part.flatten(2), (delay * self.hop, size - (delay + 1) * self.hop)
            )
        remember(total[:, :, self.hop - size :])
        return total[:, :, : self.hop - size]

    def losses(self, decoded: Decoded, original: Tensor) -> dict[str, Tensor]:
        """Compares the audio and the pitch with those of `original`, which may be shorter."""
        hops, stft = original.shape[2] // self.hop, InvertibleStft(self.hop // 2 * 2, 4)
        with autocast(original.device, torch.float32):
            fake, real = (x[:, :, : hops * self.hop] for x in (decoded.audio, original))
            spectrum = stft(fake.flatten(0, 1))
            log_magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-10).log() / 2
            found = spectral_losses(log_magnitude, stft(real.flatten(0, 1)).abs(), self.rate)
            losses = {name: x.view(len(real), -1).mean(1) for name, x in found.items()}
            logits = decoded.pitch_logits[:, :hops], decoded.voicing_logit[:, :hops]
            return losses | {"pitch": self._pitch_loss(*logits, real.mean(1))}

    def _pitch_loss(self, logits: Tensor, voicing: Tensor, original: Tensor) -> Tensor:
        """Returns the cross-entropy with the original's pitch, where that is voiced and loud."""
        size = round(pitch.WINDOW_SECONDS * self.rate)
        before = (size - self.hop) // 2
        windows = F.pad(original, (before, size - self.hop - before)).unfold(1, size, self.hop)
        tapered = windows * hann_window(size, original.device)
        magnitude = torch.fft.rfft(tapered, pitch.fft_size(size)).abs()
        probabilities, voiced = pitch.estimate_pitch(magnitude, self.rate)
        distances = (self.pitches - self.pitches[:, None]) / _TARGET_SPREAD
        target = probabilities @ (-distances.square() / 2).softmax(1)
        loudness = magnitude[:, :, 4:128].square().mean(2, keepdim=True) ** 0.15  # 60 to 2,000 Hz
        weight = voiced * loudness / (loudness.mean(1, keepdim=True) + 1e-3)
        of_pitch = -(weight * target * logits.log_softmax(2)).sum(2)
        of_voicing = F.binary_cross_entropy_with_logits(voicing, voiced, reduction="none")[:, :, 0]
        return (of_pitch + of_voicing / 10).mean(1)


class SourceFilterCodec(Codec):
    """A codec with that `decoder`. A subclass turns audio into codes, and those into latents."""

    loss_weights: ClassVar = {"magnitude": 50.0, "envelope": 20.0, "pitch": 6.0}
    decoder: SourceFilterDecoder

    def to_latents(self, codes: Tensor, kept: Tensor | None = None) -> Tensor:
        """Turns codes into the decoder's input, with `kept` [batch] codebooks for each example."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        audio: Tensor = self.decoder(self.to_latents(codes)).audio
        return audio

    def forward_from_codes(self, batch: Batch, window: CodeWindow) -> CodecOutput:
        if not self.is_unmodified():
            return super().forward_from_codes(batch, window)
        latents = self.to_latents(window.codes, batch.draws["codebooks"])
        decoded = self.decoder(latents, window.excerpts)
        losses = self.decoder.losses(decoded, batch.audio)
        return CodecOutput(
            decoded.audio, window.excerpts(window.codes), losses, window.excerpts(latents)
        )

    def is_unmodified(self) -> bool:
        """Tells whether this is one of hvdac's classes, all of whose layers are causal."""
        return type(self).__module__.startswith(f"{__package__}.")

    def decoder_reach(self) -> tuple[int | None, int | None]:
        frames = (KERNEL - 1) * len(self.decoder.blocks)
        return (frames, 0) if self.is_unmodified() else (None, None)

    def receptive_field(self) -> int | None:
        return 0 if self.is_unmodified() else None  # beyond what a `Past` carries


def _running_phase(cycles: Tensor, restarts: Tensor) -> Tensor:
    """Returns the phase at which each hop starts, from 0 to 1, given its `cycles` [batch, hops].

    It is 0 after a hop that `restarts`, as those with no pulses do. So the rounding of one voiced
    stretch does not shift the next, and a stream stays in step with one pass.
    """
    carried, total = recall(cycles.float(), 1), cycles.double().cumsum(1)
    stretch = restarts.long().cumsum(1)
    origins = F.pad(-carried.double(), (0, cycles.shape[1])).scatter_add(
        1, stretch, total * restarts
    )
    ends = total - origins.gather(1, stretch)
    phase = torch.cat([carried, (ends - ends.floor()).float()], 1)
    remember(phase[:, -1:])
    return phase[:, :-1]


def _filter_shapes(rate: int, size: int, bands: int) -> np.ndarray:
    """Returns the log gain and then the minimum phase that each mel band's log gain gives."""
    mel = np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700)
    triangles = (1 - abs(mel / mel[-1] * (bands - 1) - np.arange(bands)[:, None])).clip(0)
    cepstra = np.fft.irfft(triangles)
    cepstra[:, size // 2 :] = 0  # which leaves the causal half
    return np.hstack([triangles, np.fft.rfft(2 * cepstra).imag])


@functools.cache
def _flat_noise(hop: int) -> np.ndarray:
    """Returns noise [hops, hop] whose short spectra are nearly flat, to leave them to a filter."""
    values = np.random.default_rng(0).standard_normal((1, _NOISE_HOPS * hop), np.float32)
    with torch.device("cpu"):
        noise, stft = torch.from_numpy(values), InvertibleStft(max(hop // 4, 1) * 2, 4)
        noise = F.pad(noise, (0, -noise.shape[1] % stft.hop))
        for _ in range(8):
            noise = stft.inverse(stft(noise).sgn())
    return (noise / noise.std())[0, : values.size].view(-1, hop).numpy()

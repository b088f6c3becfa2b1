"""Two losses for speech, after the models of hearing in PESQ and STOI.

A codec that learns from them is flattered by those two scores, so judge it by others too.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.models.interfaces import Batch, CodecOutput, Loss
from hvdac.torchkit.spectra import stft

_WINDOW_SECONDS = 0.032  # with a hop of a quarter of that
# The figures of ITU-T P.862. Powers are in its units, in which 1 is about the threshold of hearing.
_LISTENING_POWER = 7e8  # of the speech band, from 350 to 3250 Hz
_SYLLABLE_FRAMES = 40
_WORST = 45  # a frame's disturbance, beyond which the standard counts no more
_SEGMENT_FRAMES = 48  # of STOI's, which last 384 ms


class _OfBands(Loss):
    """Measures the power in some bands of each short window."""

    bands: Tensor  # [bins, bands]

    def __init__(self, config: object, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        self._size = 4 * round(_WINDOW_SECONDS * sample_rate / 4)
        self._hertz = np.fft.rfftfreq(self._size, 1 / sample_rate)

    def _keep(self, **constants: np.ndarray) -> None:
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def _power(self, audio: Tensor) -> Tensor:
        """Turns [batch, channels, samples] into [batch * channels, frames, bins]."""
        spectrum = stft(audio.flatten(0, 1), self._size)
        return (spectrum.real.square() + spectrum.imag.square()) / self._size


class PerceptualLoss(_OfBands):
    """The audible difference in loudness in each Bark band, where what is added counts the most.

    It follows PESQ, with soft edges where that has none to learn from. PESQ forgives a constant
    gain or filter, so the squared log of that is added.
    """

    replayable = True
    speech_band: Tensor  # [bins]
    widths: Tensor  # [bands], in Bark
    thresholds: Tensor
    exponents: Tensor

    def __init__(self, config: object, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        hertz = self._hertz
        bark = 13 * np.arctan(0.00076 * hertz) + 3.5 * np.arctan((hertz / 7500) ** 2)
        # Bands widen from 0.3 Bark to 0.6. The lowest are single bins, which tell harmonics apart.
        numbers = np.floor(np.log1p(bark / 26) * 26 / 0.31)
        members = numbers[:, None] == np.unique(numbers[hertz > 50])
        widths = np.gradient(bark) @ members
        centres, khz = (x @ members / members.sum(0) for x in (bark, hertz / 1000))
        decibels = 3.64 * khz**-0.8 - 6.5 * np.exp(-0.6 * (khz - 3.3) ** 2) + 1e-3 * khz**4
        high_pass = hertz**4 / (hertz**4 + 100**4)
        self._keep(
            bands=members * high_pass[:, None] / widths,
            speech_band=(hertz > 350) & (hertz < 3250),
            widths=widths,
            thresholds=10 ** (decibels.clip(0, 100) / 10) / 4,  # Terhardt's
            exponents=0.23 * (6 / (centres + 2)).clip(1, 2) ** 0.15,  # Zwicker's
        )

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        (fake, fake_level), (real, real_level) = map(self._levelled, (output.audio, batch.audio))
        # [batch, 1, bands]: the constant filter, and [batch, frames, 1]: the slowly varying gain.
        response = (fake.mean(1, True) + 1000) / (real.mean(1, True) + 1000)
        colouring = (response * fake_level / real_level).log().square().mean((1, 2))
        real = real * response.clamp(0.01, 100)
        gain = ((real.sum(2, True) + 5000) / (fake.sum(2, True) + 5000)).clamp(3e-4, 5)
        fake = fake * (0.8 * gain + 0.2 * F.pad(gain, (0, 0, 2, 0), value=1.0)[:, :-2])

        heard, wanted = self._loudness(fake), self._loudness(real)
        masked = 0.25 * torch.minimum(heard, wanted)
        difference = ((heard - wanted).abs() - masked).relu() * self.widths
        excess = 1.2 * ((fake + 50) / (real + 50)).log()
        added = excess.clamp(max=math.log(12)).exp() * torch.sigmoid(2 * (excess - math.log(3)))
        symmetric = (difference.square().sum(2) * self.widths.sum() + 1e-8).sqrt()
        asymmetric = (difference * added).sum(2)
        emphasis = ((real.sum(2).detach() + 1e5) / 1e7) ** -0.04  # of quiet frames
        total = 0.1 * _pooled(symmetric * emphasis) + 0.031 * _pooled(asymmetric * emphasis)
        return (total + colouring).view(len(batch.audio), -1).mean(1)

    def _levelled(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the bands' powers [batch, frames, bands] at the listening level, and its own."""
        power = self._power(audio)
        level = (power @ self.speech_band).mean(1)[:, None, None] + 1e-4
        return power @ self.bands * (_LISTENING_POWER / level), level

    def _loudness(self, power: Tensor) -> Tensor:
        above = (0.5 + 0.5 * power / self.thresholds) ** self.exponents - 1
        return 0.1866 * (2 * self.thresholds) ** self.exponents * above.relu()


def _pooled(frames: Tensor) -> Tensor:
    """Takes the L6 mean of [batch, frames] within each syllable, and the L2 mean of those."""
    capped = (frames - 0.7 * (frames - _WORST).relu()) / _WORST + 1e-3
    size = min(_SYLLABLE_FRAMES, frames.shape[1])
    syllables = F.avg_pool1d(capped[:, None] ** 6, size, max(size // 2, 1), ceil_mode=True)
    return _WORST * (syllables[:, 0] ** (1 / 3)).mean(1).sqrt()


class IntelligibilityLoss(_OfBands):
    """One minus the correlation between the envelopes of third-octave bands, as in STOI."""

    replayable = True

    def __init__(self, config: object, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        edges = 150 * 2 ** ((np.arange(16) - 0.5) / 3)
        members = np.digitize(self._hertz, edges)[:, None] == np.arange(1, 16)
        self._keep(bands=members[:, members.any(0)])

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        fake, real = self._segments(output.audio), self._segments(batch.audio)
        return 1 - F.cosine_similarity(fake, real, 3, 1e-4).view(len(batch.audio), -1).mean(1)

    def _segments(self, audio: Tensor) -> Tensor:
        """Returns the envelopes as [batch, segments, bands, frames], each less its mean."""
        envelopes = (self._power(audio) @ self.bands + 1e-7).sqrt()
        segments = envelopes.unfold(1, min(_SEGMENT_FRAMES, envelopes.shape[1]), 8)
        return segments - segments.mean(3, keepdim=True)

"""The two spectral distances of the DAC paper, which serve both as losses and as scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdac.torchkit.spectra import magnitudes, mel_filters

MEL_WINDOWS = 32, 64, 128, 256, 512, 1024, 2048
MEL_BANDS = 5, 10, 20, 40, 80, 160, 320
STFT_WINDOWS = 2048, 512
LONGEST_WINDOW = max(*MEL_WINDOWS, *STFT_WINDOWS)
_FLOOR = 1e-5


def mel_distance(
    fake: Tensor,
    real: Tensor,
    rate: int,
    windows: Sequence[int] = MEL_WINDOWS,
    bands: Sequence[int] = MEL_BANDS,
) -> Tensor:
    """Returns the L1 distance [batch] between log10 mel spectra, summed over the window sizes.

    The audio is [batch, samples] or [batch, channels, samples].
    """
    filters = [mel_filters(rate, *pair, fake.device) for pair in zip(windows, bands, strict=True)]

    def mel_spectra(audio: Tensor) -> list[Tensor]:
        pairs = zip(magnitudes(audio, windows), filters, strict=True)
        return [(spectrum @ weights).flatten(1) for spectrum, weights in pairs]

    # The scales are joined, so that a GPU launches each pointwise kernel once and not seven times.
    fakes, reals = mel_spectra(fake), mel_spectra(real)
    errors = (_log(torch.cat(fakes, 1)) - _log(torch.cat(reals, 1))).abs()
    by_scale = errors.split([spectrum.shape[1] for spectrum in fakes], 1)
    return torch.stack([error.mean(1) for error in by_scale]).sum(0)


def stft_distance(fake: Tensor, real: Tensor, windows: Sequence[int] = STFT_WINDOWS) -> Tensor:
    """Returns the L1 distance [batch] between magnitudes, plus that between log10 powers."""
    pairs = zip(magnitudes(fake, windows), magnitudes(real, windows), strict=True)
    distances = [_l1(a, b) + 2 * _l1(_log(a), _log(b)) for a, b in pairs]
    return torch.stack(distances).sum(0)


def _log(values: Tensor) -> Tensor:
    return values.clamp(_FLOOR).log10()


def _l1(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs().flatten(1).mean(1)

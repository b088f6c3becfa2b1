"""Checks that a decoder with a higher rate has something to learn in its new band."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hvdac.audio.signals import with_length
from hvdac.store.store import Store
from hvdac.torchkit.spectra import stft
from hvdac.util.console import say

_RECORDINGS = 32  # of which the middle two seconds are heard
_WINDOW = 1024
_EMPTY = 1e-6  # of all the power. A resampler, and rounding to 16 bits, leave less than that


def note_missing_band(train: Sequence[Path | str], old_rate: int, rate: int) -> None:
    """Names each store at `rate` whose audio has nothing that `old_rate` could not hold."""
    is_new = np.fft.rfftfreq(_WINDOW, 1 / rate) > 1.05 * old_rate / 2
    for path in train if is_new.any() else ():
        with Store(path) as store:
            store.require_audio()
            powers = _power_spectrum(store)
            if store.sample_rate == rate and powers[is_new].sum() < _EMPTY * powers.sum():
                say(
                    f"Warning: {path} has no sound above {old_rate / 2000:g} kHz, so a decoder for "
                    f"{rate} Hz learns none there. Extract audio that has that band, or this audio "
                    f"with --sample-rate {old_rate}."
                )


def _power_spectrum(store: Store) -> np.ndarray:
    total, length = np.zeros(_WINDOW // 2 + 1), 2 * store.sample_rate
    for number in np.unique(np.linspace(0, len(store) - 1, _RECORDINGS).astype(int)).tolist():
        start = max(int(store.lengths[number]) - length, 0) // 2
        audio = store.audio(number, start, start + length)
        spectrum = stft(torch.from_numpy(with_length(audio, max(len(audio), _WINDOW))), _WINDOW)
        total += spectrum.abs().square().sum(0).numpy()
    return total

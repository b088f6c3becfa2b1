"""Scores any pair of signals, with the metrics of `evaluate`."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hvdac.audio.loudness import loudness
from hvdac.audio.signals import as_mono
from hvdac.codec.arrays import as_audio, as_rate, check_scale
from hvdac.codec.levels import gain_to
from hvdac.codec.trained import Array
from hvdac.sampling.sampler import SCORING_LOUDNESS
from hvdac.scores.alignment import find_delay
from hvdac.scores.scorer import Scorer, choose_metrics, is_silent, pieces
from hvdac.scores.table import DEFAULT_RECOGNISER, OF_TOKENS, need_stereo
from hvdac.util.errors import UserError
from hvdac.workflows.common import sheltered


def score(
    reconstruction: Array,
    original: Array,
    sample_rate: int,
    *,
    metrics: Sequence[str] = (),
    transcript: str = "",
    recogniser: str = DEFAULT_RECOGNISER,
    language: str | None = None,
    keep_level: bool = False,
) -> dict[str, Any]:
    """Scores a reconstruction against its original, and returns each metric's value by its name.

    As in `evaluate`, both get the gain that sets the original to -16 LUFS. Any delay is taken off,
    with a warning. A value is None if the metric cannot score them, as when the original is too
    short or silent.

    Args:
        reconstruction: Floating-point audio, as [samples], or for "stereo_error" [2, samples].
        original: The same, of the same length.
        sample_rate: Of both, in Hz.
        metrics: The scores to compute. By default, as for `evaluate`, but for `stereo_error`.
        transcript: The words spoken, for "wer". Without it, those heard in the original count.
        recogniser: The Whisper or CTC model that listens for "wer" and "cer".
        language: The language spoken, as a code such as "hi". By default Whisper detects it.
        keep_level: Scores the signals at their own level, on which the distances depend.
    """
    names, _ = choose_metrics([metrics] if isinstance(metrics, str) else metrics)
    for name in set(names) & set(OF_TOKENS):
        raise UserError(f"{name} scores a codec's tokens over a store. Ask hvdac.evaluate for it.")
    channels = 2 if need_stereo(names) else 1
    fake, real = as_audio(reconstruction, channels), as_audio(original, channels)
    if fake.shape != real.shape:
        raise UserError(
            f"The reconstruction has {fake.shape[-1]} samples, and the original {real.shape[-1]}. "
            "Cut or pad the reconstruction's end to that length."
        )
    rate, scored = as_rate(sample_rate, least=8000), []
    check_scale(real, "The original")
    measured, peak = loudness(as_mono(real), rate), float(np.abs(real).max())
    gain = np.float32(gain_to(None if keep_level else SCORING_LOUDNESS, measured, peak))
    with sheltered():
        scorer = _scorer(tuple(names), recogniser, language)
        language = scorer.language()
        for start, stop in pieces(0, real.shape[-1], rate):
            if is_silent(real[..., start:stop], rate):
                continue
            pair = gain * fake[..., start:stop], gain * real[..., start:stop]
            if delay := find_delay(*pair, rate):
                text = f"The reconstruction's delay of {1000 * delay / rate:.1f} ms is taken off."
                warnings.warn(text, stacklevel=2)
            scored.append(scorer.score_piece(*pair, rate, delay, language))
            language = scored[-1]["language"]
        return scorer.row(scored, transcript)


@functools.lru_cache(1)
def _scorer(metrics: tuple[str, ...], recogniser: str, language: str | None) -> Scorer:
    """A program scores many pairs, so the recogniser stays loaded between its calls."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Scorer(metrics, recogniser, device, language)

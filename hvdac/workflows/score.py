"""Scores any pair of signals, with the metrics of `evaluate`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hvdac.scores.judges import DEFAULT_RECOGNISER
from hvdac.scores.scorer import STEREO, Scorer, choose_metrics, is_silent, pieces
from hvdac.tasks.codec.arrays import as_audio
from hvdac.tasks.codec.trained import Array
from hvdac.util.errors import UserError


def score(
    reconstruction: Array,
    original: Array,
    sample_rate: int,
    *,
    metrics: Sequence[str] = (),
    transcript: str = "",
    recogniser: str = DEFAULT_RECOGNISER,
) -> dict[str, Any]:
    """Scores a reconstruction against its original, and returns each metric's value by its name.

    The signals are scored as they are, with no levelling or alignment. A value is None if the
    metric cannot score them, as when the original is too short or silent.

    Args:
        reconstruction: Floating-point audio, as [samples], or for "stereo_error" [2, samples].
        original: The same, of the same length.
        sample_rate: Of both, in Hz.
        metrics: The scores to compute. By default, as for `evaluate`, but for `stereo_error`.
        transcript: The words spoken, for "wer". Without it, those heard in the original count.
        recogniser: The Whisper or CTC model that listens for "wer" and "cer".
    """
    names, _ = choose_metrics([metrics] if isinstance(metrics, str) else metrics)
    channels = 2 if STEREO in names else 1
    fake, real = as_audio(reconstruction, channels), as_audio(original, channels)
    if fake.shape != real.shape:
        raise UserError(
            f"The reconstruction has {fake.shape[-1]} samples, and the original {real.shape[-1]}. "
            "Align them, and cut them to one length."
        )
    if not isinstance(sample_rate, int | np.integer) or sample_rate < 8000:
        raise UserError(f"The sample rate is {sample_rate!r}. Give 8000 Hz or more, as an integer.")
    scorer = _scorer(tuple(names), recogniser)
    scored = [
        scorer.score_piece(fake[..., start:stop], real[..., start:stop], sample_rate)
        for start, stop in pieces(0, real.shape[-1], sample_rate)
        if not is_silent(real[..., start:stop], sample_rate)
    ]
    return scorer.row(scored, transcript)


@functools.lru_cache(1)
def _scorer(metrics: tuple[str, ...], recogniser: str) -> Scorer:
    """A program scores many pairs, so the recogniser stays loaded between its calls."""
    return Scorer(metrics, recogniser, torch.device("cuda" if torch.cuda.is_available() else "cpu"))

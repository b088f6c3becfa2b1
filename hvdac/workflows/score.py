"""Scores any pair of signals, with the metrics of `evaluate`."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from hvdac.scores.delay import find_delay
from hvdac.scores.judges import DEFAULT_RECOGNISER
from hvdac.scores.scorer import STEREO, Scorer, choose_metrics, is_silent, pieces
from hvdac.tasks.codec.arrays import as_audio, as_rate, check_scale
from hvdac.tasks.codec.trained import Array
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
) -> dict[str, Any]:
    """Scores a reconstruction against its original, and returns each metric's value by its name.

    The pair is scored at the original's level. Any delay of the reconstruction is taken off, with a
    warning. A value is None if the metric cannot score them, as when the original is too short or
    silent.

    Args:
        reconstruction: Floating-point audio, as [samples], or for "stereo_error" [2, samples].
        original: The same, of the same length.
        sample_rate: Of both, in Hz.
        metrics: The scores to compute. By default, as for `evaluate`, but for `stereo_error`.
        transcript: The words spoken, for "wer". Without it, those heard in the original count.
        recogniser: The Whisper or CTC model that listens for "wer" and "cer".
        language: The language spoken, as a code such as "hi". By default Whisper detects it.
    """
    names, _ = choose_metrics([metrics] if isinstance(metrics, str) else metrics)
    channels = 2 if STEREO in names else 1
    fake, real = as_audio(reconstruction, channels), as_audio(original, channels)
    if fake.shape != real.shape:
        raise UserError(
            f"The reconstruction has {fake.shape[-1]} samples, and the original {real.shape[-1]}. "
            "Align them, and cut them to one length."
        )
    rate, scored = as_rate(sample_rate, least=8000), []
    check_scale(real, "The original")
    with sheltered():
        scorer = _scorer(tuple(names), recogniser, language)
        language = scorer.language()
        for start, stop in pieces(0, real.shape[-1], rate):
            pair = fake[..., start:stop], real[..., start:stop]
            if is_silent(pair[1], rate):
                continue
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

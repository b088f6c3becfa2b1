"""Scores one recording with the chosen metrics."""

import importlib.util
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from hvdac.audio.signals import as_mono
from hvdac.scores import judges
from hvdac.scores.alignment import overlap
from hvdac.scores.intervals import Counted
from hvdac.scores.table import ERROR_RATES, OF_TOKENS, SCORES
from hvdac.scores.words import count_errors, evenly_vowelled
from hvdac.util.errors import UserError

Row = dict[str, Any]

# Longer recordings are scored in equal pieces, since PESQ holds only 50 utterances of 0.4 s.
_PIECE_SECONDS = 20
_SILENT_RANGE = 3 / 32768  # an offset, with 16-bit dither on it


def choose_metrics(asked: Sequence[str], stereo: bool = False) -> tuple[list[str], str | None]:
    """Returns the metrics asked for, or else the usual ones and a notice of any not installed."""
    if unknown := [name for name in asked if name not in SCORES]:
        raise UserError(f"There is no metric {unknown[0]!r}. Choose from: {', '.join(SCORES)}.")
    usual = [k for k, one in SCORES.items() if one.is_default and (stereo or one.kind != "stereo")]
    wanted = {*asked, *ERROR_RATES} if set(asked) & set(ERROR_RATES) else asked or usual
    names = [name for name in SCORES if name in wanted]
    extras = {name: needs for name in names if (needs := SCORES[name].needs)}
    missing = [name for name, (module, _) in extras.items() if not importlib.util.find_spec(module)]
    cure = f"`pip install {' '.join(dict.fromkeys(extras[name][1] for name in missing))}`"
    if asked and missing:
        raise UserError(f"What {missing[0]} needs is not installed. Run {cure}.")
    notice = f"For {' and '.join(missing)} too, run {cure}." if missing else None
    return [name for name in names if name not in missing], notice


def pieces(start: int, stop: int, rate: int) -> list[tuple[int, int]]:
    """Cuts a span of samples into the equal pieces that are scored."""
    count = max(math.ceil((stop - start) / (_PIECE_SECONDS * rate)), 1)
    return list(itertools.pairwise(start + (stop - start) * i // count for i in range(count + 1)))


def is_silent(samples: np.ndarray, rate: int) -> bool:
    """Tells whether audio is constant, at its own level. Resampling rings at the very ends."""
    length = samples.shape[-1]
    edge = min(rate // 100, length // 4)
    return not length or bool(np.ptp(samples[..., edge : length - edge], -1).max() <= _SILENT_RANGE)


def counted(row: Row, name: str) -> Counted:
    """Returns a row's score as the total and count that a mean over recordings adds up."""
    if row[name] is None:
        return None
    length = row.get(f"{name.removeprefix('original_')}_length", 1)  # an error rate has one
    return row[name] * length, length


class Scorer:
    """Scores pieces of a recording, and joins their scores into the recording's row."""

    def __init__(
        self,
        metrics: Sequence[str],
        recogniser: str,
        device: torch.device,
        language: str | None = None,
    ) -> None:
        self.metrics, self.judges, self._recogniser = list(metrics), {}, None
        self._language = None
        if "wer" in metrics:
            self._recogniser = judges.Transcriber(recogniser, device)
            self.judges["recogniser"] = recogniser
            self._language = self._recogniser.language_for(language, is_asked=True)
        self._scores = {k: SCORES[k] for k in metrics if k not in (*ERROR_RATES, *OF_TOKENS)}
        self.judges |= {x.judge[0]: x.judge_name() for x in self._scores.values() if x.judge}
        # The scores that an original has too, which show what a perfect codec would get.
        self.of_originals = [k for k in metrics if SCORES[k].kind in ("no reference", "words")]

    def language(self, stated: str | None = None) -> str | None:
        """Returns the language to listen for: the one asked for, or else the one that is stated."""
        if self._language or not self._recogniser:
            return self._language
        return self._recogniser.language_for(stated, is_asked=False)

    def score_piece(
        self,
        fake: np.ndarray,
        real: np.ndarray,
        rate: int,
        delay: int,
        language: str | None,
        in_line: np.ndarray | None = None,
    ) -> Row:
        """Scores a piece whose original is not silent. Mono metrics take the channels' mean.

        `fake` is `delay` samples late. `in_line` is the same audio with the delay taken off and its
        end restored, if there is more of it. The piece's "language" is for the next piece.
        """
        piece: Row = {"language": language}
        if not np.isfinite(fake).all():  # or a broken model's worst pieces would go unscored
            fake = np.zeros_like(fake)
        if self._recogniser:  # to which a delay is nothing, and the ends may hold a word
            words, language = self._recogniser.hear_original(as_mono(real), rate, language)
            spoken = as_mono(fake if in_line is None else in_line)
            heard = self._recogniser.hear(spoken, rate, words, language)
            piece |= {"heard": heard, "heard_in_original": words, "language": language}
        fake, real = overlap(fake, real, delay)
        for name, score in self._scores.items():
            function = score.load()
            own, original = (x if score.kind == "stereo" else as_mono(x) for x in (fake, real))
            if score.kind == "no reference":
                piece[name] = function(own, rate)
                judge = score.judge_name() if score.judge else None
                piece[f"original_{name}"] = judges.remembered(judge, function, original, rate)
            elif score.floor is not None and not own.any():
                piece[name] = score.floor
            else:
                piece[name] = function(own, original, rate)
        return piece

    def row(self, scored: Sequence[Row], transcript: str) -> Row:
        """Returns each score of a recording, or None for one that none of its pieces has."""
        names = [*self._scores, *(f"original_{k}" for k in self.of_originals if k in self._scores)]
        row = {name: _mean(piece[name] for piece in scored) for name in names}
        return row | self._errors(scored, transcript) if self._recogniser else row

    def _errors(self, scored: Sequence[Row], transcript: str) -> Row:
        """With no transcript, the reference is what the recogniser hears in the original."""
        assert self._recogniser
        heard, original = (
            " ".join(p[key] for p in scored) for key in ("heard", "heard_in_original")
        )
        given = transcript or original
        language = scored[0]["language"] if scored else None
        is_english = self._recogniser.is_english(given, language)
        reference, heard, original = (
            self._recogniser.normalised(text, language, is_english)
            for text in (given, heard, original)
        )
        row: Row = {}
        for name in ERROR_RATES:
            row |= {name: None, f"original_{name}": None, f"{name}_length": 0}
        if reference and scored:
            errors, own = (count_errors(*evenly_vowelled(reference, x)) for x in (heard, original))
            for name, (edits, length) in errors.items():
                row |= {name: edits / length, f"{name}_length": length}
            for name, (edits, length) in own.items():
                row[f"original_{name}"] = edits / length if transcript else None
        row |= {"transcribed": bool(transcript), "language": language}
        return row | {"reference": reference, "heard": heard}


def _mean(scores: Iterable[float]) -> float | None:
    finite = [score for score in scores if math.isfinite(score)]
    return statistics.fmean(finite) if finite else None

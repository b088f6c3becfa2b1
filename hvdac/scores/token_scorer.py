"""Gathers a codec's tokens over a store, and scores them with the chosen metrics."""

from collections.abc import Sequence

import numpy as np
import torch

from hvdac.audio.signals import as_mono
from hvdac.scores.intervals import Counted
from hvdac.scores.labels import Labeller
from hvdac.scores.table import OF_TOKENS, SCORES
from hvdac.scores.tokens import TokenPiece
from hvdac.store.store import Store

Totals = np.ndarray  # [pieces, codebooks, 2]: a total and a count, as in `Counted`


class TokenScorer:
    """Makes a `piece` of each stretch of audio, on any rank, and then takes the `totals` of all."""

    def __init__(
        self,
        metrics: Sequence[str],
        store: Store,
        labels: str | None,
        recogniser: str | None,
        device: torch.device,
    ) -> None:
        self.metrics, self._rate = (
            [name for name in metrics if name in OF_TOKENS],
            store.sample_rate,
        )
        self._labeller, self.judges = None, {}
        if any(SCORES[name].needs_labels for name in self.metrics):
            self._labeller = Labeller(store, labels, recogniser, device)
            self.judges["source_of_labels"] = self._labeller.source

    def piece(
        self, codes: np.ndarray, frame_rate: float, real: np.ndarray, recording: int, start: int
    ) -> TokenPiece:
        """Takes the codes [codebooks, frames] of `real`, which lies at this place in the store."""
        seconds = real.shape[-1] / self._rate
        codes = codes[:, : max(round(seconds * frame_rate), 1)]  # the rest stand for padding
        labels = self._labeller(as_mono(real), recording, start) if self._labeller else (None, None)
        return TokenPiece(codes.astype(np.uint16), frame_rate, seconds, *labels)

    def totals(
        self, pieces: Sequence[TokenPiece], sizes: Sequence[int], strides: Sequence[int]
    ) -> dict[str, Totals]:
        books = list(zip(range(len(sizes)), sizes, strides, strict=False))
        return {
            name: np.stack([SCORES[name].load()(pieces, *book) for book in books], 1)
            for name in (self.metrics if pieces else ())
        }


def counted_tokens(name: str, totals: Totals, codebooks: int) -> Counted:
    """Returns the score of some pieces together, for a codec's first so many codebooks."""
    sums = totals.sum(0)[: codebooks if SCORES[name].adds_up else 1]
    return (float(sums[:, 0].sum()), float(sums[0, 1])) if sums[0, 1] > 0 else None

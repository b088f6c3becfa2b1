"""Scores of tokens. They need a whole corpus, and give each piece of it a total and a count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SHIFTS = 16  # of the tokens against the labels, which show what chance alone gives
_EM_STEPS = 100


class TokenPiece(NamedTuple):
    """A piece of a recording as a codec's tokens, and as labels of what is spoken."""

    codes: np.ndarray  # [codebooks, frames]
    frame_rate: float
    seconds: float
    labels: np.ndarray | None = None  # [labels], evenly spaced
    label_times: np.ndarray | None = None  # [labels]: the middle of each, in seconds


def pnmi(pieces: Sequence[TokenPiece], codebook: int, size: int, stride: int) -> np.ndarray:
    """Returns [pieces, 2]: a codebook's information about the labels, and the labels' entropy.

    In a small sample even random tokens seem to inform. So the information that is left when the
    tokens are shifted far out of line is taken off both, as in adjusted mutual information (Vinh
    et al., 2010). A shift, unlike a shuffle, keeps the runs of equal tokens that add to the bias.
    """
    tokens, labels = [], []
    for piece in pieces:
        assert piece.labels is not None and piece.label_times is not None
        frames = (piece.label_times * piece.frame_rate).astype(int)
        tokens.append(piece.codes[codebook].take(frames, mode="clip"))
        labels.append(piece.labels)
    owners = np.repeat(np.arange(len(pieces)), [*map(len, labels)])
    token, label = np.concatenate(tokens).astype(int), _numbered(np.concatenate(labels))
    shifts = np.linspace(0.1, 0.9, _SHIFTS) * len(token)
    by_chance = sum(_surprise(label, np.roll(token, int(shift))) for shift in shifts) / _SHIFTS
    sums = (by_chance - _surprise(label, token), by_chance)
    return np.stack([np.bincount(owners, one, len(pieces)) for one in sums], 1)


def token_bits(pieces: Sequence[TokenPiece], codebook: int, size: int, stride: int) -> np.ndarray:
    """Returns [pieces, 2]: the bits that each piece's tokens take under a model, and its seconds.

    The model mixes four guesses: any code, the codes' frequencies, their frequencies after the
    token before, and that token again. The frequencies are counted in the other pieces alone.
    Only the four weights of the mixture are fitted to all.
    """
    tokens = [piece.codes[codebook, ::stride].astype(int) for piece in pieces]
    lengths = np.array([*map(len, tokens)])
    owners, token = np.repeat(np.arange(len(pieces)), lengths), np.concatenate(tokens)
    before = np.concatenate([[size, *own[:-1]] for own in tokens])  # `size` is a piece's start

    def elsewhere(keys: np.ndarray) -> np.ndarray:
        """Returns how often each frame's key occurs in the other pieces."""
        keys = _numbered(keys)
        return np.asarray(_counts(keys) - _counts(keys * len(pieces) + owners))

    def share(count: np.ndarray, total: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        return np.where(total > 0, count / total.clip(1), otherwise)

    uniform = np.full(len(token), 1 / size)
    frequency = share(elsewhere(token), len(token) - lengths[owners], uniform)
    following = share(elsewhere(before * size + token), elsewhere(before), frequency)
    repeat = np.where(before < size, token == before, frequency)
    guesses, weights = np.stack([uniform, frequency, following, repeat]), np.full(4, 0.25)
    for _ in range(_EM_STEPS):
        weights *= guesses @ (1 / (weights @ guesses)) / len(token)
    bits = np.bincount(owners, -np.log2(weights @ guesses)) / lengths  # for one token
    rates, seconds = np.array([(one.frame_rate / stride, one.seconds) for one in pieces]).T
    return np.stack([bits * rates * seconds, seconds], 1)


def _surprise(labels: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns each frame's -log p(label | token), by the frequencies in these very frames."""
    return np.asarray(
        np.log(_counts(tokens) / _counts(tokens * (labels.max(initial=0) + 1) + labels))
    )


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _counts(values: np.ndarray) -> np.ndarray:
    """Returns how often each element occurs among them all."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts[places])

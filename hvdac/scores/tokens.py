"""Scores of tokens. They need a whole corpus, and give each piece of it a total and a count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_PRIOR_WEIGHTS = [1e-6, *2.0 ** np.arange(-4, 12), 1e12]  # in frames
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

    Counted on the very frames that are scored, even random tokens would seem to inform. So each
    piece's labels are predicted from the tokens by the counts of the other pieces. These are
    smoothed towards the labels' frequencies, as much as predicts best. The result is a lower bound.
    """
    tokens, labels = [], []
    for piece in pieces:
        assert piece.labels is not None and piece.label_times is not None
        frames = (piece.label_times * piece.frame_rate).astype(int)
        tokens.append(piece.codes[codebook].take(frames, mode="clip"))
        labels.append(piece.labels)
    owners = np.repeat(np.arange(len(pieces)), [*map(len, labels)])
    token, label = np.concatenate(tokens).astype(int), _numbered(np.concatenate(labels))
    if len(pieces) < 2 or not len(label):
        return np.zeros((len(pieces), 2))
    prior = _counts(label) / len(label)
    together, alone = _elsewhere(token * len(label) + label, owners), _elsewhere(token, owners)
    gains = (np.log((together / prior + weight) / (alone + weight)) for weight in _PRIOR_WEIGHTS)
    sums = max(gains, key=np.sum), -np.log(prior)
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

    def share(count: np.ndarray, total: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        return np.where(total > 0, count / total.clip(1), otherwise)

    uniform = np.full(len(token), 1 / size)
    frequency = share(_elsewhere(token, owners), len(token) - lengths[owners], uniform)
    following = share(
        _elsewhere(before * size + token, owners), _elsewhere(before, owners), frequency
    )
    repeat = np.where(before < size, token == before, frequency)
    guesses, weights = np.stack([uniform, frequency, following, repeat]), np.full(4, 0.25)
    for _ in range(_EM_STEPS):
        weights *= guesses @ (1 / (weights @ guesses)) / len(token)
    bits = np.bincount(owners, -np.log2(weights @ guesses)) / lengths  # for one token
    rates, seconds = np.array([(one.frame_rate / stride, one.seconds) for one in pieces]).T
    return np.stack([bits * rates * seconds, seconds], 1)


def _elsewhere(keys: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns how often each frame's key occurs in other pieces than its owner."""
    keys = _numbered(keys)
    return np.asarray(_counts(keys) - _counts(keys * (owners.max() + 1) + owners))


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _counts(values: np.ndarray) -> np.ndarray:
    """Returns how often each element occurs among them all."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts[places])

"""How fully the codebooks are used, and how dead codes are replaced."""

import math

import torch
from torch import Tensor

from hvdac.engine.task import Mean


def count_codes(codes: Tensor, size: int) -> Tensor:
    """Codes [batch, codebooks, frames] as counts [codebooks, size]. `bincount` stalls a GPU."""
    flat = codes.transpose(0, 1).flatten(1)
    counts = torch.zeros(len(flat), size, device=codes.device)
    return counts.scatter_add_(1, flat, torch.ones_like(flat, dtype=counts.dtype))


def entropy(counts: Tensor) -> Tensor:
    """Of each codebook, in bits."""
    shares = counts / counts.sum(1, keepdim=True)
    return -torch.xlogy(shares, shares).sum(1) / math.log(2)


def usage_metrics(counts: Tensor, least: float = 0.5) -> dict[str, Mean]:
    """Each codebook's share of codes counted `least` times or more, and its entropy."""
    usage, bits = (counts >= least).float().mean(1), entropy(counts)
    return {
        **{f"usage/{number}": Mean(value) for number, value in enumerate(usage)},
        **{f"entropy/{number}": Mean(value) for number, value in enumerate(bits)},
        "bitrate_efficiency": Mean(bits.mean() / math.log2(counts.shape[1])),
    }


def replacements(dead: Tensor, queries: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs dead codes [codebooks, size] with queries [codebooks, frames, dim], each used once.

    Returns which codes have one, and the values [codebooks, size, dim].
    """
    turn = dead.cumsum(1) - 1
    frame = order[turn.clamp(0, len(order) - 1)]
    values = queries.gather(1, frame[:, :, None].expand(-1, -1, queries.shape[2]))
    return dead & (turn < len(order)), values

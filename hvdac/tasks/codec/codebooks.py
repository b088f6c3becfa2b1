"""How fully the codebooks are used."""

import math

import torch
from torch import Tensor

from hvdac.engine.task import Mean


def count_codes(codes: Tensor, size: int) -> Tensor:
    """Codes [batch, codebooks, frames] as counts [codebooks, size]. `bincount` stalls a GPU."""
    flat = codes.transpose(0, 1).flatten(1)
    counts = torch.zeros(len(flat), size, device=codes.device)
    return counts.scatter_add_(1, flat, torch.ones_like(flat, dtype=counts.dtype))


def usage_metrics(counts: Tensor, least: float = 0.5) -> dict[str, Mean]:
    """Each codebook's share of codes counted `least` times or more, and its entropy in bits."""
    usage = (counts >= least).float().mean(1)
    shares = counts / counts.sum(1, keepdim=True)
    bits = -torch.xlogy(shares, shares).sum(1) / math.log(2)
    metrics = {f"usage/{number}": Mean(value) for number, value in enumerate(usage)}
    return metrics | {f"entropy/{number}": Mean(value) for number, value in enumerate(bits)}

"""Measures the bits that a codec spends, and how fully it uses its codebooks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import NewDecoder


def count_codes(codes: Tensor, size: int) -> Tensor:
    """Turns codes [batch, codebooks, frames] into counts [codebooks, size]."""
    flat = codes.transpose(0, 1).flatten(1).long()
    counts = torch.zeros(len(flat), size, device=codes.device)
    return counts.scatter_add_(1, flat, torch.ones_like(flat, dtype=counts.dtype))  # no GPU sync


def entropy(counts: Tensor) -> Tensor:
    """Returns the entropy of each codebook's counts, in bits."""
    shares = counts / counts.sum(1, keepdim=True)
    return -torch.xlogy(shares, shares).sum(1) / math.log(2)


def strides_of(codec: Codec) -> Sequence[int]:
    """Returns the frames that each codebook's code lasts for."""
    return codec.codebook_strides or (1,) * len(codec.codebook_sizes)


def all_codebooks(codec: Codec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the sizes and strides of the encoder's codebooks. A new decoder may use fewer."""
    own = codec.config.original if isinstance(codec, NewDecoder) else codec
    return tuple(own.codebook_sizes), tuple(own.codebook_strides or [1] * len(own.codebook_sizes))


def bits_per_frame(sizes: Sequence[int], strides: Sequence[int]) -> float:
    """Returns the bits of the codebooks in `sizes`, which may be only the first few."""
    return sum(math.log2(size) / stride for size, stride in zip(sizes, strides, strict=False))


def usage_metrics(
    counts: Tensor, sizes: Tensor, strides: Tensor, least: float = 0.5
) -> dict[str, Tensor]:
    """Returns each codebook's entropy, and its share of codes that are counted `least` times."""
    if not len(sizes):
        return {}
    usage, bits = (counts >= least).sum(1) / sizes, entropy(counts)
    return {
        **{f"usage/{number}": value for number, value in enumerate(usage)},
        **{f"entropy/{number}": value for number, value in enumerate(bits)},
        "bitrate_efficiency": (bits / strides).sum() / (sizes.log2() / strides).sum(),
    }

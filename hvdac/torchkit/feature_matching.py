"""The feature-matching loss of a GAN: the L1 distances between pairs of feature maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdac.torchkit.kernels import fused, pointwise
from hvdac.torchkit.layers import Options

Roots = list[tuple[Tensor, Tensor]]  # tensors to run backward from, each with its gradient


def feature_matching(
    fake: Sequence[Tensor], real: Sequence[Tensor], weight: float, options: Options
) -> tuple[Tensor, Roots]:
    """Returns the sum of the maps' mean distances, and the roots of `weight` times that sum."""
    pairs = list(zip(fake, real, strict=True))
    if options.fused and all(_can_fuse(a, b, fake[0].requires_grad) for a, b in pairs):
        total, gradients = fused.l1_distances(fake, real, weight)
        return total, list(zip(fake, gradients, strict=False))
    total = torch.stack([pointwise.l1_distance(a, b, options.compiled) for a, b in pairs]).sum()
    return total.detach(), [(total, torch.full_like(total, weight))] if total.requires_grad else []


def _can_fuse(a: Tensor, b: Tensor, requires_grad: bool) -> bool:
    """The kernel walks both maps in the order of their memory."""
    are_alike = a.shape == b.shape and a.requires_grad == requires_grad and a.ndim > 1
    return are_alike and (
        (a.is_contiguous() and b.is_contiguous())
        or (a.movedim(1, -1).is_contiguous() and b.movedim(1, -1).is_contiguous())
    )

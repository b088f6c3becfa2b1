"""Muon's update (Jordan et al., 2024): momentum, orthogonalised by Newton-Schulz iterations."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

_ITERATIONS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # of x, x^3 and x^5, for each singular value x
_UPDATE_RMS = 0.2  # about that of AdamW's updates, so that both can have one learning rate


def weight_matrices(*models: nn.Module) -> set[Tensor]:
    """Returns the parameters that suit Muon: those of linear maps between several channels."""
    return {
        parameter
        for model in models
        for layer in model.modules()
        if not isinstance(layer, nn.Embedding) and getattr(layer, "groups", 1) == 1
        for parameter in layer.parameters(recurse=False)
        if parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()
    }


def as_matrix(weight: Tensor) -> Tensor:
    """Returns a view [first dimension, all the others] of a weight with no gaps in its memory.

    The columns are in the order of memory, which makes no difference to orthogonalisation.
    """
    others = sorted(range(1, weight.ndim), key=weight.stride, reverse=True)
    return weight.permute(0, *others).view(len(weight), -1)


def orthogonalise(matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Turns each matrix into Muon's update, in place. Matrices of one shape go together."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
        by_shape[wide.shape].append(wide)
    a, b, c = _COEFFICIENTS
    for (_, columns), group in by_shape.items():
        x = torch.stack(group)  # [matrices, rows, columns]
        x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        torch._foreach_copy_(group, (x.float() * (_UPDATE_RMS * math.sqrt(columns))).unbind())


def assign_ranks(matrices: Sequence[Tensor], ranks: int) -> list[int]:
    """Returns the rank that orthogonalises each matrix, so that all have about equal work."""
    costs = [matrix.numel() * min(matrix.shape) for matrix in matrices]
    work, owners = [0] * ranks, [0] * len(matrices)
    for number in sorted(range(len(matrices)), key=lambda number: -costs[number]):
        owners[number] = work.index(min(work))
        work[owners[number]] += costs[number]
    return owners

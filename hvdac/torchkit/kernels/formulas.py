"""What each fused kernel must compute, in plain torch and in fp32.

A function here takes the arguments of the operator of its name in `fused`. It yields what is
`Expected` of each of the operator's outputs, if they held zeros before.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hvdac.torchkit.kernels.fused import aligned_offsets

_PARTS = 8  # in which a batch is computed, so that fp32 takes less memory than the step itself


class Expected(NamedTuple):
    """A part of an output, and the values that belong there."""

    output: Tensor
    values: Tensor
    terms: Tensor | float = 0  # the size of what they are sums of, which may cancel to nothing


def activate(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: Tensor | None,
    total: Tensor | None,
    out: Tensor,
    slope: float,
) -> Iterator[Expected]:
    for part in _parts(x):
        summed = x[part].float() + (0 if bias is None else bias)
        summed = summed + (0 if residual is None else residual[part])
        if total is not None:
            yield Expected(total[part], summed)
        if alpha is None:
            yield Expected(out[part], summed.where(summed > 0, slope * summed))
        else:
            a = alpha.flatten()
            yield Expected(out[part], summed + (a * summed).sin().square() / (a + 1e-9))


def activate_backward(
    out_grad: Tensor,
    total_grad: Tensor | None,
    saved: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor | None,
    x_grad: Tensor,
    bias_grad: Tensor | None,
    alpha_grad: Tensor | None,
    slope: float,
) -> Iterator[Expected]:
    by_bias, by_alpha = torch.zeros(2, 2, x_grad.shape[-1], device=x_grad.device)
    for part in _parts(x_grad):
        grad = out_grad[part].float()
        if saved is not None:
            x = saved[part].float() + (0 if bias is None else bias)
            if alpha is None:
                grad = grad.where(x > 0, slope * grad)
            else:
                a = alpha.flatten()
                by_angle = (2 * a * x).sin() / (a + 1e-9)
                by_alpha += _by_channel(grad * (x * by_angle - ((a * x).sin() / (a + 1e-9)) ** 2))
                grad = grad * (1 + a * by_angle)
        grad = grad + (0 if total_grad is None else total_grad[part])
        by_bias += _by_channel(grad)
        yield Expected(x_grad[part], grad)
    for output, (values, terms) in ((bias_grad, by_bias), (alpha_grad, by_alpha)):
        if output is not None:
            yield Expected(output, values.view_as(output), terms.norm())


def weight_norm(table: Tensor, inputs: list[Tensor], out: Tensor) -> Iterator[Expected]:
    offsets = aligned_offsets([v.numel() for v in inputs[::2]])
    for v, g, start in zip(inputs[::2], inputs[1::2], offsets, strict=False):
        weight = g * v / torch.norm_except_dim(v)
        yield Expected(out[start : start + v.numel()], weight.movedim(1, -1).flatten())


def weight_norm_backward(
    table: Tensor, inputs: list[Tensor], grad: Tensor, grads: list[Tensor]
) -> Iterator[Expected]:
    by_weights = grad.split([v.numel() for v in inputs[::2]])
    for i, flat in enumerate(by_weights):
        (v, g), (v_grad, g_grad) = inputs[2 * i : 2 * i + 2], grads[2 * i : 2 * i + 2]
        by_weight, norm = flat.view(v.movedim(1, -1).shape).movedim(-1, 1), torch.norm_except_dim(v)
        by_g = (by_weight * v / norm).flatten(1).sum(1).view_as(g)
        yield Expected(g_grad, by_g, by_weight.norm())
        yield Expected(
            v_grad, g / norm * (by_weight - by_g * v / norm), (g / norm * by_weight).norm()
        )


def l1_distances(
    a: list[Tensor], b: list[Tensor], total: Tensor, grads: list[Tensor], scale: float
) -> Iterator[Expected]:
    summed = torch.zeros_like(total)
    for i, (fake, real) in enumerate(zip(a, b, strict=True)):
        difference = fake.float() - real
        summed += difference.abs().mean()
        if grads:
            yield Expected(grads[i], difference.sign() * (scale / fake.numel()))
    yield Expected(total, summed)


def _parts(x: Tensor) -> list[slice]:
    size = -(-len(x) // _PARTS)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _by_channel(values: Tensor) -> Tensor:
    """Returns the sums of the values and of their magnitudes, as [2, channels]."""
    rows = values.flatten(0, -2)
    return torch.stack([rows.sum(0), rows.abs().sum(0)])

"""Convolutions over channels-last tensors: x is [batch, height, width, channels].

Weights are [out, height, width, in], or [in, height, width, out] if transposed.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.tasks.torchkit.device import cpu_has_bf16

_PATCH_VALUES = 1 << 19  # gathered for one matrix product: few enough to stay in the cache
_NARROW = 32  # channels; below it, gathering patches costs more than it saves


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    transposed: bool = False


def convolve(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if x.is_cuda:
        return _forward(x, weight, bias, geometry)
    if weight.shape[1:3] == (1, 1) and _arithmetic(x) == x.dtype:
        return F.linear(x, weight.flatten(1), bias)
    result: Tensor = _CpuConvolution.apply(x, weight, bias, geometry)
    return result


def _arithmetic(x: Tensor) -> torch.dtype:
    """Without bf16 hardware, fp32 on the same values is the same sum, and far quicker."""
    return x.dtype if cpu_has_bf16() else torch.float32


def _first(x: Tensor) -> Tensor:
    return x.contiguous().permute(0, 3, 1, 2)


def _last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _forward(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    return _last(torch.convolution(_first(x), _first(weight), bias, *geometry, (0, 0), 1))


class _CpuConvolution(torch.autograd.Function):
    """oneDNN runs near the CPU's peak forward, but 2 to 10 times slower for weight gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
        ctx.geometry, ctx.shape = geometry, x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        wide = _arithmetic(x)
        result = _forward(x.to(wide), weight.to(wide), bias.to(wide), geometry)
        return result.to(x.dtype).data  # no view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        geometry, grad = ctx.geometry, grad.to(_arithmetic(grad)).contiguous()
        x, weight = (kept if kept is None else kept.to(grad.dtype) for kept in ctx.saved_tensors)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_x = grad_weight = None
        if for_x and weight.shape[3] == 2 and not geometry.transposed:
            grad_x = _spectrum_gradient(grad, weight, ctx.shape, geometry)
        if for_weight and min(weight.shape[0], weight.shape[3]) >= _NARROW:
            long, short = (grad, x) if geometry.transposed else (x, grad)
            grad_weight = _weight_gradient(long, short, weight.shape, geometry)
        left = [for_x and grad_x is None, for_weight and grad_weight is None, False]
        if any(left):
            shaped = grad.new_empty(ctx.shape) if x is None else x
            by_x, by_weight, _ = torch.ops.aten.convolution_backward(
                _first(grad), _first(shaped), _first(weight), None, *geometry, (0, 0), 1, left
            )
            grad_x = _last(by_x) if left[0] else grad_x
            grad_weight = _last(by_weight) if left[1] else grad_weight
        return grad_x, grad_weight, grad.flatten(0, 2).sum(0) if for_bias else None, None


def _spectrum_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, by: Geometry) -> Tensor:
    """For an input of two channels, which would leave most of oneDNN's vector lanes empty."""
    patches = weight.permute(3, 1, 2, 0).flatten(0, 2) @ grad.flatten(1, 2).mT
    return _last(F.fold(patches, shape[1:3], weight.shape[1:3], by.dilation, by.padding, by.stride))


def _weight_gradient(x: Tensor, grad: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """A matrix product of the output's gradient with the patches of x that the outputs saw.

    Only the taps along the width are gathered from x. Those along the height, where the stride is
    always 1, are gathered from the gradient, which is less to copy and makes the product squarer.
    """
    (_, stride), (pad_height, pad_width), (_, gap), _ = geometry
    outputs, height, width, inputs = shape
    places = (*x.shape[:2], grad.shape[2])
    x, grad = _padded(x, 2, pad_width), _padded(grad, 1, height - 1 - pad_height)
    batch, row, column, _ = x.stride()
    patches = x.as_strided((*places, width, inputs), (batch, row, column * stride, column * gap, 1))
    batch, row, column, _ = grad.stride()
    shifted = grad.as_strided((*places, height, outputs), (batch, row, column, row, 1))
    total = torch.empty(height * outputs, width * inputs)
    rows = max(_PATCH_VALUES // (width * inputs), 2 * outputs)
    for i, (seen, part) in enumerate(_pieces(patches, shifted, rows)):
        left, right = part.reshape(-1, height * outputs).T, seen.reshape(-1, width * inputs)
        if x.dtype == total.dtype:
            total.addmm_(left, right, beta=min(i, 1))
        else:  # partial sums stay in fp32
            (total.add_ if i else total.copy_)(left @ right)
    by_tap = total.view(height, outputs, width, inputs)
    return (by_tap.flip(0) if height > 1 else by_tap).transpose(0, 1).contiguous().to(x.dtype)


def _padded(x: Tensor, axis: int, amount: int) -> Tensor:
    """In one pass, where `F.pad` takes two."""
    zeros = x.new_zeros((*x.shape[:axis], amount, *x.shape[axis + 1 :]))
    return torch.cat([zeros, x, zeros], axis) if amount else x.contiguous()


def _pieces(patches: Tensor, grad: Tensor, rows: int, axis: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Splits both alike, along their outermost axes, into parts of about `rows` outputs."""
    count = -(-grad.shape[:3].numel() // rows)
    pairs = list(zip(patches.chunk(count, axis), grad.chunk(count, axis), strict=True))
    if count <= grad.shape[axis]:
        return pairs
    return [piece for pair in pairs for piece in _pieces(*pair, rows, axis + 1)]

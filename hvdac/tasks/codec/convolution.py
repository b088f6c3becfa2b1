"""Convolutions over channels-last tensors: x is [batch, height, width, channels].

Weights are [out, height, width, in], or [in, height, width, out] if transposed.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PATCH_VALUES = 2 << 20  # gathered for one matrix product: few enough to stay in the cache
_NARROW = 32  # channels; below it, gathering patches costs more than it saves


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    transposed: bool = False


def convolve(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if x.is_cuda:
        return _forward(x, weight, bias, geometry)
    result: Tensor = _CpuConvolution.apply(x, weight, bias, geometry)
    return result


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
        return _forward(x, weight, bias, geometry).data  # no view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        geometry, grad = ctx.geometry, grad.contiguous()
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        own = for_weight and min(weight.shape[0], weight.shape[3]) >= _NARROW
        mask = [for_x, for_weight and not own, False]
        shaped = grad.new_empty(ctx.shape) if x is None else x
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            _first(grad), _first(shaped), _first(weight), None, *geometry, (0, 0), 1, mask
        )
        if own:
            sides = (grad, x) if geometry.transposed else (x, grad)
            grad_weight = _weight_gradient(*sides, weight.shape, geometry)
        elif for_weight:
            grad_weight = _last(grad_weight)
        grad_bias = grad.flatten(0, 2).sum(0) if for_bias else None
        return _last(grad_x) if for_x else None, grad_weight, grad_bias, None


def _weight_gradient(x: Tensor, grad: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """The output's gradient, transposed, times the patch of x that each output saw."""
    (step_h, step_w), (pad_h, pad_w), (gap_h, gap_w), _ = geometry
    x = F.pad(x, (0, 0, pad_w, pad_w, pad_h, pad_h)) if pad_h or pad_w else x.contiguous()
    batch, row, column, _ = x.stride()
    patches = x.as_strided(  # [batch, height, width, kernel height, kernel width, in]
        (*grad.shape[:3], *shape[1:]),
        (batch, row * step_h, column * step_w, row * gap_h, column * gap_w, 1),
    )
    width = shape[1:].numel()
    total = torch.zeros(shape[0], width)
    for seen, part in _pieces(patches, grad, max(_PATCH_VALUES // width, 1024)):
        left, right = part.reshape(-1, shape[0]).T, seen.reshape(-1, width)
        if x.dtype == total.dtype:
            total.addmm_(left, right)
        else:
            total += left @ right
    return total.view(shape).to(x.dtype)


def _pieces(patches: Tensor, grad: Tensor, rows: int, axis: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Splits both alike, along their outermost axes, into parts of about `rows` outputs."""
    count = -(-grad.shape[:3].numel() // rows)
    pairs = list(zip(patches.chunk(count, axis), grad.chunk(count, axis), strict=True))
    if count <= grad.shape[axis]:
        return pairs
    return [piece for pair in pairs for piece in _pieces(*pair, rows, axis + 1)]

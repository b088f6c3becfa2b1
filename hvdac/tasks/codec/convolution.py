"""Convolutions over channels-last tensors: x is [batch, height, width, channels].

Weights are [out, height, width, in], or [in, height, width, out] if transposed. A GPU uses cuDNN
throughout. A CPU uses oneDNN, except where the matrix products of `products` measure faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.tasks.codec import products
from hvdac.tasks.codec.products import Geometry
from hvdac.tasks.torchkit.device import cpu_has_bf16

_NARROW = 32  # channels; from here up, oneDNN's weight gradients are 2 to 10 times too slow
_WIDE = 512  # channels; from here up, it spends much of its time re-laying the weights


def convolve(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if x.is_cuda:
        return _library(x, weight, bias, geometry)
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


def _library(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    return _last(torch.convolution(_first(x), _first(weight), bias, *geometry, (0, 0), 1))


def _channels(weight: Tensor) -> int:
    return min(weight.shape[0], weight.shape[3])


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
        ctx.geometry, ctx.shape = geometry, x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        stored = x.dtype
        x, weight, bias = (tensor.to(_arithmetic(x)) for tensor in (x, weight, bias))
        if _channels(weight) < _WIDE:
            result = _library(x, weight, bias, geometry)
        elif geometry.transposed:
            width = (
                (x.shape[2] - 1) * geometry.stride[1] + weight.shape[2] - 2 * geometry.padding[1]
            )
            result = products.scatter(x, weight, width, geometry).add_(bias)
        else:
            result = products.gather(x, weight, geometry).add_(bias)
        return result.to(stored).data  # no view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        geometry, grad = ctx.geometry, grad.to(_arithmetic(grad)).contiguous()
        x, weight = (kept if kept is None else kept.to(grad.dtype) for kept in ctx.saved_tensors)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_x = grad_weight = None
        if for_x and _channels(weight) >= _WIDE:
            if geometry.transposed:
                grad_x = products.gather(grad, weight, geometry)
            else:
                grad_x = products.scatter(grad, weight, ctx.shape[2], geometry)
        elif for_x and weight.shape[3] == 2 and not geometry.transposed:
            grad_x = products.spectrum_gradient(grad, weight, ctx.shape, geometry)
        if for_weight and _channels(weight) >= _NARROW:
            long, short = (grad, x) if geometry.transposed else (x, grad)
            grad_weight = products.weight_gradient(long, short, weight.shape, geometry)
        left = [for_x and grad_x is None, for_weight and grad_weight is None, False]
        if any(left):
            shaped = grad.new_empty(ctx.shape) if x is None else x
            by_x, by_weight, _ = torch.ops.aten.convolution_backward(
                _first(grad), _first(shaped), _first(weight), None, *geometry, (0, 0), 1, left
            )
            grad_x = _last(by_x) if left[0] else grad_x
            grad_weight = _last(by_weight) if left[1] else grad_weight
        return grad_x, grad_weight, grad.flatten(0, 2).sum(0) if for_bias else None, None

"""Convolutions over channels-last tensors: x is [batch, height, width, channels].

Weights are [out, height, width, in], or [in, height, width, out] if transposed. A GPU uses cuDNN
throughout. A CPU uses oneDNN, except where `products` or `winograd` measures faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.torchkit.device import cpu_has_bf16, mkl_is_slow
from hvdac.torchkit.kernels import products, winograd
from hvdac.torchkit.kernels.products import Geometry

_NARROW = 32  # channels; from here up, oneDNN's weight gradients are 2 to 10 times too slow
_NARROW_ON_AMD = 192  # the same limit where `mkl_is_slow`: below it, oneDNN's are no slower
_WINOGRAD = 192  # channels; from here up, the products saved outweigh the transforms
_WIDE = 512  # channels; from here up, oneDNN spends much of its time re-laying the weights


def convolve(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if x.is_cuda:
        return _library(x, weight, bias, geometry)
    if weight.shape[1:3] == (1, 1) and _arithmetic(x) == x.dtype and not mkl_is_slow():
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


def _suits_winograd(weight: Tensor, geometry: Geometry) -> bool:
    plain = geometry.stride == (1, 1) and weight.shape[1:3] in ((1, 5), (1, 7))
    return plain and _channels(weight) >= _WINOGRAD and weight.dtype == torch.float32


def _output(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.gather(x, weight, geometry.dilation[1]).add_(bias)
    if _channels(weight) < _WIDE:
        return _library(x, weight, bias, geometry)
    if geometry.transposed:
        width = (x.shape[2] - 1) * geometry.stride[1] + weight.shape[2] - 2 * geometry.padding[1]
        return products.scatter(x, weight, width, geometry).add_(bias)
    return products.gather(x, weight, geometry).add_(bias)


def _input_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.scatter(grad, weight, geometry.dilation[1])
    if _channels(weight) >= _WIDE and geometry.transposed:
        return products.gather(grad, weight, geometry)
    if _channels(weight) >= _WIDE:
        return products.scatter(grad, weight, shape[2], geometry)
    if weight.shape[3] == 2 and not geometry.transposed:
        return products.spectrum_gradient(grad, weight, shape, geometry)
    return _library_gradient(0, grad, grad.new_empty(shape), weight, geometry)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.weight_gradient(x, grad, weight.shape[2], geometry.dilation[1])
    if _channels(weight) < (_NARROW_ON_AMD if mkl_is_slow() else _NARROW):
        return _library_gradient(1, grad, x, weight, geometry)
    long, short = (grad, x) if geometry.transposed else (x, grad)
    return products.weight_gradient(long, short, weight.shape, geometry)


def _library_gradient(which: int, grad: Tensor, x: Tensor, weight: Tensor, by: Geometry) -> Tensor:
    """For x if `which` is 0, and for the weight if it is 1."""
    tensors, mask = map(_first, (grad, x, weight)), [which == 0, which == 1, False]
    return _last(torch.ops.aten.convolution_backward(*tensors, None, *by, (0, 0), 1, mask)[which])


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
        ctx.geometry, ctx.shape, wide = geometry, x.shape, _arithmetic(x)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        result = _output(x.to(wide), weight.to(wide), bias.to(wide), geometry)
        return result.to(x.dtype).data  # no view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.to(_arithmetic(grad)).contiguous()
        x, weight = ctx.saved_tensors
        weight = weight.to(grad.dtype)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            _input_gradient(grad, weight, ctx.shape, ctx.geometry) if for_x else None,
            _weight_gradient(grad, x.to(grad.dtype), weight, ctx.geometry) if for_weight else None,
            grad.flatten(0, 2).sum(0) if for_bias else None,
            None,
        )

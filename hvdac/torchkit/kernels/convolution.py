"""Convolutions over channels-last tensors: x is [batch, height, width, channels].

Weights are [out, height, width, in], or [in, height, width, out] if transposed. A GPU uses cuDNN
throughout. A CPU uses oneDNN, except where `products` or `winograd` measures faster.
Those two are used only for the geometries that they compute correctly.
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
_WIDE = 512  # channels; from here up, oneDNN spends much of its time reordering the weights
_NARROW_IN_BF16 = 32  # channels; see `_bf16_miscomputes`
_POINTWISE = Geometry((1, 1), (0, 0), (1, 1))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Returns the convolution of x, by the fastest method that suits its geometry."""
    if not x.is_cpu:
        return _library(x, weight, bias, geometry)
    if bias is None:  # in the fused step, for which a CPU only stands in: see `_bf16_miscomputes`
        return _library(x.float(), weight.float(), None, geometry).to(x.dtype)
    is_pointwise = weight.shape[1:3] == (1, 1) and geometry == _POINTWISE
    if is_pointwise and _arithmetic(x, weight, geometry) == x.dtype and not mkl_is_slow():
        return F.linear(x, weight.flatten(1), bias)
    result: Tensor = _CpuConvolution.apply(x, weight, bias, geometry)
    return result


def _arithmetic(x: Tensor, weight: Tensor, geometry: Geometry) -> torch.dtype:
    """Without bf16 hardware, fp32 on the same values is the same sum, and far quicker."""
    is_safe = cpu_has_bf16() and not _bf16_miscomputes(x, weight, geometry)
    return x.dtype if is_safe else torch.float32


def _bf16_miscomputes(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Tells whether oneDNN 3.12 may give wrong results in bf16, with no error.

    It does on Intel's AMX and on AMD's Zen 4, for strided layers with few channels, with one output
    to a row, or that skip inputs.
    """
    if max(geometry.stride) == 1:
        return False
    _, height, taps, channels = weight.shape
    stride, span = geometry.stride[1], (taps - 1) * geometry.dilation[1] + 1
    outputs = (x.shape[2] + 2 * geometry.padding[1] - span) // stride + 1
    shorter_side = x.shape[2] if geometry.transposed else outputs
    skips_inputs = height < geometry.stride[0] or taps < stride
    return channels < _NARROW_IN_BF16 or shorter_side == 1 or skips_inputs


def _channels_first(x: Tensor) -> Tensor:
    return x.contiguous().permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _library(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    x, weight = _channels_first(x), _channels_first(weight)
    return _channels_last(torch.convolution(x, weight, bias, *geometry, (0, 0), 1))


def _channels(weight: Tensor) -> int:
    return min(weight.shape[0], weight.shape[3])


def _is_horizontal(weight: Tensor, geometry: Geometry) -> bool:
    return weight.shape[1] == 1 and geometry.stride[0] == 1 and geometry.padding[0] == 0


def _suits_winograd(weight: Tensor, geometry: Geometry) -> bool:
    taps = weight.shape[2]
    keeps_length = (
        geometry.stride[1] == 1 and geometry.padding[1] == taps // 2 * geometry.dilation[1]
    )
    fits = _is_horizontal(weight, geometry) and taps in (5, 7) and not geometry.transposed
    return (
        fits and keeps_length and _channels(weight) >= _WINOGRAD and weight.dtype == torch.float32
    )


def _suits_products(weight: Tensor, geometry: Geometry) -> bool:
    return _is_horizontal(weight, geometry) and _channels(weight) >= _WIDE


def _output(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.conv(x, weight, geometry.dilation[1]).add_(bias)
    if not _suits_products(weight, geometry):
        return _library(x, weight, bias, geometry)
    if geometry.transposed:
        span = (weight.shape[2] - 1) * geometry.dilation[1] + 1
        width = (x.shape[2] - 1) * geometry.stride[1] + span - 2 * geometry.padding[1]
        return products.conv_transpose(x, weight, width, geometry).add_(bias)
    return products.conv(x, weight, geometry).add_(bias)


def _input_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.conv_transpose(grad, weight, geometry.dilation[1])
    if _suits_products(weight, geometry) and geometry.transposed:
        return products.conv(grad, weight, geometry)
    if _suits_products(weight, geometry):
        return products.conv_transpose(grad, weight, shape[2], geometry)
    if weight.shape[3] == 2 and not geometry.transposed:
        return products.spectrum_gradient(grad, weight, shape, geometry)
    return _library_gradient(grad, grad.new_empty(shape), weight, geometry, for_weight=False)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _suits_winograd(weight, geometry):
        return winograd.weight_gradient(x, grad, weight.shape[2], geometry.dilation[1])
    is_narrow = _channels(weight) < (_NARROW_ON_AMD if mkl_is_slow() else _NARROW)
    is_dense = geometry.stride[0] == geometry.dilation[0] == 1
    if is_narrow or not is_dense or geometry.padding[0] >= weight.shape[1]:
        return _library_gradient(grad, x, weight, geometry, for_weight=True)
    long, short = (grad, x) if geometry.transposed else (x, grad)
    return products.weight_gradient(long, short, weight.shape, geometry)


def _library_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_weight: bool
) -> Tensor:
    tensors, wanted = map(_channels_first, (grad, x, weight)), [not for_weight, for_weight, False]
    by_x, by_weight, _ = torch.ops.aten.convolution_backward(
        *tensors, None, *geometry, (0, 0), 1, wanted
    )
    return _channels_last(by_weight if for_weight else by_x)


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry) -> Tensor:
        dtype = _arithmetic(x, weight, geometry)
        ctx.geometry, ctx.shape, ctx.dtype = geometry, x.shape, dtype
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        result = _output(x.to(dtype), weight.to(dtype), bias.to(dtype), geometry)
        return result.to(x.dtype).data  # no view, so it can be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.to(ctx.dtype).contiguous()
        x, weight = ctx.saved_tensors
        weight = weight.to(grad.dtype)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            _input_gradient(grad, weight, ctx.shape, ctx.geometry) if for_x else None,
            _weight_gradient(grad, x.to(grad.dtype), weight, ctx.geometry) if for_weight else None,
            grad.flatten(0, 2).sum(0) if for_bias else None,
            None,
        )

"""Fused operations for GPUs, each one launch of a Triton kernel forward and one backward.

They are written in Triton because torch.compile cannot do what saves most launches: work on many
weights in one kernel, and add a parameter's gradient straight into its `.grad`, with the reduction
inside the kernel. So they need parameters that already have a `.grad`, as `Optimizer` gives them.
Those sums are atomic, so their last bits vary from run to run.

Each launch is a torch custom operator, so that it can be counted on the meta device and recorded.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_TILE = 2048  # values that one program handles at a time
_PROGRAMS = 1024  # the most that add to the same sum; enough to fill the largest GPUs
_ALIGNMENT = 64  # values; cuDNN wants aligned weights


def _launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
    from hvdac.torchkit.kernels import triton_kernels  # a torch for CPUs comes without Triton

    getattr(triton_kernels, name)[grid](*arguments, **constants)


def _operator(*mutated: str) -> Any:
    """Registers a function that returns nothing, and writes to the arguments named."""

    def register(function: Any) -> Any:
        name = f"hvdac::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=mutated)
        operator.register_fake(lambda *_: None)
        return operator

    return register


def _tiling(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], dict[str, int]]:
    """Returns the grid, the rows and channels, and the tile's shape, for x [..., channels]."""
    channels = x.shape[-1]
    rows, dividing = x.numel() // channels, channels & -channels  # its largest power-of-two factor
    width = min(dividing if dividing >= 16 else 1 << (channels - 1).bit_length(), 128)
    grid = -(-rows // (_TILE // width)), -(-channels // width)
    return grid, (rows, channels), {"ROWS": _TILE // width, "CHANNELS": width}


@_operator("total", "out")
def _activate(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: Tensor | None,
    total: Tensor | None,
    out: Tensor,
    slope: float,
) -> None:
    grid, shape, tile = _tiling(x)
    _launch("activate", grid, x, bias, residual, alpha, total, out, *shape, slope, **tile)


@_operator("x_grad", "bias_grad", "alpha_grad")
def _activate_backward(
    out_grad: Tensor,
    total_grad: Tensor | None,
    saved: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor | None,
    x_grad: Tensor,
    bias_grad: Tensor | None,
    alpha_grad: Tensor | None,
    slope: float,
) -> None:
    (row_blocks, channel_blocks), shape, tile = _tiling(out_grad)
    grid = min(row_blocks, -(-_PROGRAMS // channel_blocks)), channel_blocks
    tensors = out_grad, total_grad, saved, bias, alpha, x_grad, bias_grad, alpha_grad
    _launch("activate_backward", grid, *tensors, *shape, slope, **tile)


@_operator("out")
def _weight_norm(table: Tensor, inputs: list[Tensor], out: Tensor) -> None:
    _launch("weight_norm", (len(table),), table, out, BLOCK=1024)


@_operator("grads")
def _weight_norm_backward(
    table: Tensor, inputs: list[Tensor], grad: Tensor, grads: list[Tensor]
) -> None:
    _launch("weight_norm_backward", (len(table),), table, grad, BLOCK=1024)


@_operator("total", "grads")
def _l1_distances(
    a: list[Tensor], b: list[Tensor], total: Tensor, grads: list[Tensor], scale: float
) -> None:
    sizes = tuple(one.numel() for one in a)
    grid = (min(-(-max(sizes) // _TILE), _PROGRAMS),)
    arguments = tuple(a), tuple(b), sizes, total, tuple(grads) or None, scale
    _launch("l1_distances", grid, *arguments, COUNT=len(a), BLOCK=_TILE)


class Activate(torch.autograd.Function):
    """Returns (activation(total), total), where total = x + bias + residual, in `dtype`.

    Tensors are [..., channels]. The activation is Snake if there is an `alpha`, and otherwise a
    LeakyReLU, whose `slope` may be 1. `total` is None unless `keep_total` is set.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: nn.Parameter | None,
        residual: Tensor | None,
        alpha: nn.Parameter | None,
        slope: float,
        dtype: torch.dtype,
        keep_total: bool,
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        out = torch.empty_like(x, dtype=dtype)
        needs_total = keep_total or (alpha is not None and residual is not None)
        total = torch.empty_like(out) if needs_total else None
        _activate(x, bias, residual, alpha, total, out, slope)
        if alpha is not None:
            ctx.save_for_backward(x if total is None else total)
        else:
            ctx.save_for_backward(None if slope == 1 else out)
        ctx.bias, ctx.alpha, ctx.slope, ctx.dtype = bias, alpha, slope, x.dtype
        ctx.saved_lacks_bias = alpha is not None and total is None
        return out, total if keep_total else None

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, total_grad: Tensor | None) -> tuple[Any, ...]:
        _, for_bias, for_residual, for_alpha, *_ = ctx.needs_input_grad
        out_grad = out_grad.contiguous()
        x_grad = torch.empty_like(out_grad, dtype=ctx.dtype)
        _activate_backward(
            out_grad,
            None if total_grad is None else total_grad.contiguous(),
            ctx.saved_tensors[0],
            ctx.bias if ctx.saved_lacks_bias else None,
            ctx.alpha,
            x_grad,
            _grad_of(ctx.bias) if for_bias else None,
            _grad_of(ctx.alpha) if for_alpha else None,
            ctx.slope,
        )
        return x_grad, None, x_grad if for_residual else None, None, None, None, None


class WeightTable:
    """Normalises and casts several weights in one launch, as [out, *kernel, in].

    The table has an entry for each row of each weight: the addresses of v, g and their gradients,
    the row's length, and its offsets among the outputs and among their gradients.
    """

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        """`pairs` are the weights' v and g. Each v has its second axis innermost in memory."""
        self.parameters, self.dtype = [one for pair in pairs for one in pair], dtype
        self.shapes = [v.movedim(1, -1).shape for v, _ in pairs]
        sizes = [v.numel() for v, _ in pairs]
        self.offsets = aligned_offsets(sizes)
        entries = []
        for (v, g), *offsets in zip(
            pairs, self.offsets, itertools.accumulate([0, *sizes]), strict=False
        ):
            assert v.movedim(1, -1).is_contiguous()
            grads = [_grad_of(one) if one.requires_grad else one for one in (v, g)]
            length = v.numel() // len(v)
            first = [*(one.data_ptr() for one in (v, g, *grads)), length, *offsets]
            step = [4 * length, 4, 4 * length, 4, 0, length, length]  # addresses count bytes
            entries.append(torch.tensor(first) + torch.arange(len(v))[:, None] * torch.tensor(step))
        self.table = torch.cat(entries).to(pairs[0][0].device)

    def weights(self) -> tuple[Tensor, ...]:
        result: tuple[Tensor, ...] = _NormaliseWeights.apply(self, *self.parameters)
        return result


def aligned_offsets(sizes: Sequence[int]) -> list[int]:
    """Returns where each weight starts in a flat buffer, and last the buffer's length."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


class _NormaliseWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: WeightTable, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.table = table
        flat = parameters[0].new_empty(table.offsets[-1], dtype=table.dtype)
        _weight_norm(table.table, list(parameters), flat)
        places = zip(table.offsets, table.shapes, strict=False)
        return tuple(flat[start : start + shape.numel()].view(shape) for start, shape in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        parameters = ctx.table.parameters
        flat = torch.cat([grad.flatten() for grad in grads]) if grads[1:] else grads[0].flatten()
        _weight_norm_backward(ctx.table.table, parameters, flat, list(map(_grad_of, parameters)))
        return (None,) * (1 + len(parameters))


def l1_distances(
    a: Sequence[Tensor], b: Sequence[Tensor], scale: float
) -> tuple[Tensor, list[Tensor]]:
    """Returns the sum of each pair's mean absolute difference, and `scale` times its gradients.

    The two tensors of a pair must be dense, with the same strides. There are gradients only if
    the first of `a` requires one.
    """
    total = a[0].new_zeros((), dtype=torch.float32)
    grads = [torch.empty_like(one) for one in a] if a[0].requires_grad else []
    _l1_distances([one.detach() for one in a], list(b), total, grads, scale)
    return total, grads


def _grad_of(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None, "the fused kernels add to a gradient that must exist"
    return parameter.grad

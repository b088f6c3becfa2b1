"""Containers of layers that fuse what follows a convolution into one kernel.

Only modules of exactly the types here, with no hooks, are fused. Any other runs its own `forward`.
"""

import enum
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvdac.torchkit.kernels.fused import Activate
from hvdac.torchkit.layers import FastLayer, NormedConv, Snake


class Sequential(FastLayer, nn.Sequential):
    """An `nn.Sequential` whose neighbouring layers may share a kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if self.options.fused:
            return _run_fused(deque(_flattened(self)), x)
        layers = deque(self)
        while layers:
            layer = layers.popleft()
            activation = _take(layers, nn.LeakyReLU) if _is_exactly(layer, NormedConv) else None
            x = layer(x, activation) if activation else _call(layer, x)
        return x


class Block(FastLayer):
    """Some layers in a row, under the attribute `block`, where DAC's weights have them."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.block = Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


class Residual(Block):
    """Adds its input to the output of its layers."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.options.dtype)
        if self.options.recompute and torch.is_grad_enabled():
            may_be_random = not all(isinstance(one, FastLayer) for one in self.block.modules())
            return x + checkpoint(
                self.block, x, use_reentrant=False, preserve_rng_state=may_be_random
            )
        return x + self.block(x)


class _Skip(enum.Enum):
    """The two ends of a residual connection, in a flat list of layers."""

    START = enum.auto()
    END = enum.auto()


def _flattened(sequence: nn.Sequential) -> Iterator[nn.Module | _Skip]:
    layer: Any
    for layer in sequence:
        has_plain_block = _is_exactly(getattr(layer, "block", None), Sequential)
        if _is_exactly(layer, Block) and has_plain_block:
            yield from _flattened(layer.block)
        elif _is_exactly(layer, Residual) and has_plain_block and not layer.options.recompute:
            yield from (_Skip.START, *_flattened(layer.block), _Skip.END)
        else:
            yield layer


def _run_fused(layers: deque[Any], x: Tensor) -> Tensor:
    skips: list[Tensor] = []
    while layers:
        if conv := _take(layers, NormedConv):
            # One kernel adds the bias, ends a residual connection, starts the next, and activates.
            y = conv.convolve(x, None)
            residual = skips.pop() if _take(layers, _Skip.END) else None
            starts_skip = bool(_take(layers, _Skip.START))
            activation = _take(layers, Snake) or _take(layers, nn.LeakyReLU)
            dtype = (activation if isinstance(activation, Snake) else conv).options.dtype
            out_dtype = dtype if activation or starts_skip else y.dtype
            x, total = _activate(y, conv.bias, residual, activation, out_dtype, starts_skip)
            if total is not None:
                skips.append(total)
        elif snake := _take(layers, Snake):
            x, _ = _activate(x, None, None, snake, snake.options.dtype, keep_total=False)
        elif _take(layers, _Skip.START):
            first = layers[0] if isinstance(layers[0], FastLayer) else None
            skips.append(x := x.to(first.options.dtype) if first else x)
        elif _take(layers, _Skip.END):
            x = skips.pop() + x
        else:
            x = _call(layers.popleft(), x)
    return x


def _activate(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Snake | nn.LeakyReLU | None,
    dtype: torch.dtype,
    keep_total: bool,
) -> tuple[Tensor, Tensor | None]:
    alpha = activation.alpha if isinstance(activation, Snake) else None
    slope = activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 1.0
    if slope < 0:
        raise ValueError("the fused LeakyReLU cannot have a negative slope")
    residual = None if residual is None else residual.expand_as(x).movedim(1, -1)
    out, total = Activate.apply(x.movedim(1, -1), bias, residual, alpha, slope, dtype, keep_total)
    return out.movedim(-1, 1), None if total is None else total.movedim(-1, 1)


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    """A layer that is not ours gets the usual memory layout, in which `view` works."""
    is_ours = isinstance(layer, FastLayer) or type(layer) in (nn.Tanh, nn.LeakyReLU)
    result: Tensor = layer(x if is_ours else x.contiguous())
    return result


def _take(layers: deque[Any], wanted: type | _Skip) -> Any:
    """Removes and returns the next layer, if it is the `wanted` marker or of exactly that type."""
    if layers and (layers[0] is wanted or _is_exactly(layers[0], wanted)):
        return layers.popleft()
    return None


def _is_exactly(layer: Any, kind: object) -> bool:
    if type(layer) is not kind:
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)

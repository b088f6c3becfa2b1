"""Runs a causal encoder or decoder on one chunk after another.

A chunk is so short that each layer's overhead outweighs its arithmetic. So a layer becomes a small
function of [time, channels], which holds its prepared weights and the inputs that it still needs.
"""

from collections import deque
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.conv.networks import Decoder, Encoder, NoiseInjection
from hvdac.torchkit.blocks import Block, Residual, Sequential
from hvdac.torchkit.layers import NormedConv, Snake, SnakeBeta

Streamed = Callable[[Tensor], Tensor]  # takes and returns [time, channels]


@torch.no_grad()
def streamed(layer: nn.Module, noise: deque[Tensor]) -> Streamed:
    """Returns the layer as a function that carries on from its last call, given whole frames.

    Each layer that injects noise takes its [1, time] values from the front of `noise`.
    """
    match layer:
        case Encoder(channelwise=True):
            return _on_each_channel(layer.block, deque())
        case Decoder(channelwise=True):
            return _on_each_channel(layer.model, noise)
        case Residual():
            inner = streamed(layer.block, noise)
            return lambda x: x + inner(x)
        case Block():
            return streamed(layer.block, noise)
        case Decoder():
            return streamed(layer.model, noise)
        case Sequential():
            return _chain([streamed(one, noise) for one in layer])
        case Snake() | SnakeBeta():
            alpha, inverse = layer.coefficients()
            return lambda x: x.addcmul((x * alpha).sin_().square_(), inverse)
        case NormedConv():
            return _transposed_conv(layer) if layer.transposed else _conv(layer)
        case NoiseInjection():
            gains = streamed(layer.linear, noise)
            return lambda x: x.addcmul(gains(x), noise.popleft().T)
        case nn.Tanh():
            return torch.tanh
    raise TypeError(f"{type(layer).__name__} has no streamed form")


def _chain(functions: list[Streamed]) -> Streamed:
    def run(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x

    return run


def _on_each_channel(network: nn.Module, noise: deque[Tensor]) -> Streamed:
    """Left and right each have a history of their own, and take the same noise."""
    left, right = streamed(network, noise), streamed(network, noise)

    def run(x: Tensor) -> Tensor:
        noise.extend(noise.copy())
        return torch.stack([left(x[:, 0::2]), right(x[:, 1::2])], 2).flatten(1)

    return run


def _conv(layer: NormedConv) -> Streamed:
    weight, bias = layer.normalised(), cast(Tensor, layer.bias)  # [out, taps, in]
    matrix, channels = weight.flatten(1), layer.in_channels
    (taps,), (stride,), (dilation,) = layer.kernel_size, layer.stride, layer.dilation
    if taps == 1:
        return lambda x: F.linear(x, matrix, bias)
    history, by_tap = weight.new_zeros(2 * layer.padding[0], channels), matrix.T.contiguous()

    def run(x: Tensor) -> Tensor:
        nonlocal history
        seen = torch.cat([history, x])
        history = seen[len(x) :]
        shape, steps = (len(x) // stride, taps, channels), (stride * channels, dilation * channels)
        patches = seen.as_strided(shape, (*steps, 1))
        if layer.groups > 1:
            return (patches * by_tap).sum(1).add_(bias)
        return F.linear(patches.flatten(1), matrix, bias)

    return run


def _transposed_conv(layer: NormedConv) -> Streamed:
    """The kernel is two strides long, so each input writes to its own outputs and to the next's."""
    weight, bias = layer.normalised(), cast(Tensor, layer.bias)  # [in, taps, out]
    own, following = weight.flatten(1).chunk(2, 1)
    matrix, last = torch.cat([following, own]), weight.new_zeros(1, layer.in_channels)

    def run(x: Tensor) -> Tensor:
        nonlocal last
        pairs = torch.cat([torch.cat([last, x[:-1]]), x], 1)
        last = x[-1:]
        return (pairs @ matrix).view(-1, layer.out_channels).add_(bias)

    return run

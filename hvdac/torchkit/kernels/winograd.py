"""Winograd's convolution, for fp32 layers of height 1 and stride 1 that keep their length.

Four outputs of a 7-tap layer take 10 products of channel matrices instead of 28, and of a 5-tap
layer 8 instead of 20. Both sides are treated as polynomials: evaluated at a few points, multiplied
there, and interpolated. Shapes are those of `convolution`.
"""

import functools

import torch
from torch import Tensor

from hvdac.torchkit.kernels.products import multiply

_TILE = 4  # outputs; longer tiles need more points, and lose accuracy
_POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, 3 / 4, -4 / 3)  # and infinity


def conv(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Returns the convolution of x, without a bias."""
    return _convolve(x, _at_points(weight, flipped=False).mT, dilation)


def conv_transpose(grad: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Returns the gradient of `conv` with respect to x."""
    return _convolve(grad, _at_points(weight, flipped=True), dilation)


def weight_gradient(x: Tensor, grad: Tensor, taps: int, dilation: int) -> Tensor:
    """Returns the gradient of `conv` with respect to the weight."""
    for_input, for_weight, for_output = _transforms(taps)
    at_points = _tiles(grad, for_output, 0, dilation).mT @ _tiles(x, for_input, taps // 2, dilation)
    return (for_weight.T @ at_points.transpose(0, 1))[:, None]


@functools.cache
def _transforms(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the transforms of the input, the weights and the output, each [points, terms]."""
    count = _TILE + taps - 1
    points = torch.tensor(_POINTS[: count - 1], dtype=torch.float64)

    def powers(terms: int) -> Tensor:
        return torch.cat([torch.vander(points, terms, True), torch.eye(terms)[-1:]])

    return powers(count).inverse().T.float(), powers(taps).float(), powers(_TILE).float()


def _at_points(weight: Tensor, flipped: bool) -> Tensor:
    """Evaluates the weight's polynomials at the points, as [points, out, in]."""
    transform = _transforms(weight.shape[2])[1]
    return ((transform.flip(1) if flipped else transform) @ weight[:, 0]).transpose(0, 1)


def _tiles(x: Tensor, transform: Tensor, margin: int, dilation: int) -> Tensor:
    """Transforms tiles of x, with `margin` steps on each side, to [points, tiles, channels]."""
    batch, _, length, channels = x.shape
    before, after = margin * dilation, margin * dilation + -length % (_TILE * dilation)
    zeros = x.new_zeros(batch, 1, after, channels)
    padded = torch.cat([zeros[:, :, :before], x, zeros], 2) if after else x
    # Under dilation, every `dilation`-th step is a sequence of its own.
    tiles = padded.reshape(batch, -1, dilation * channels).unfold(1, _TILE + 2 * margin, _TILE)
    return multiply(transform, tiles.movedim(3, 0).flatten(1)).view(len(transform), -1, channels)


def _convolve(x: Tensor, weights: Tensor, dilation: int) -> Tensor:
    taps = len(weights) - _TILE + 1
    for_input, _, for_output = _transforms(taps)
    at_points = multiply(_tiles(x, for_input, taps // 2, dilation), weights)
    channels = weights.shape[2]
    outputs = multiply(for_output.T, at_points.flatten(1)).view(
        _TILE, len(x), -1, dilation * channels
    )
    return outputs.movedim(0, 2).reshape(len(x), 1, -1, channels)[:, :, : x.shape[2]].contiguous()

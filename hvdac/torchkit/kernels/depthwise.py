"""Depthwise convolutions of height 1 and stride 1. Shapes are those of `convolution`."""

import torch.nn.functional as F
from torch import Tensor

from hvdac.torchkit.kernels.products import Geometry


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolves each channel of x with its own row of the weight [channels, 1, taps, 1].

    The libraries' quick kernels take no dilation. So the steps are folded into `dilation` columns,
    each of which is a sequence of its own, and the convolution runs down the columns.
    """
    batch, _, length, channels = x.shape
    taps, (_, padding), (_, dilation) = weight.shape[2], geometry.padding, geometry.dilation
    outputs = length + 2 * padding - (taps - 1) * dilation
    margin, uneven = divmod(padding, dilation)
    after = uneven + -(length + 2 * uneven) % dilation
    if after:
        x = F.pad(x, (0, 0, uneven, after))
    columns = x.reshape(batch, -1, dilation, channels).permute(0, 3, 1, 2)
    y = F.conv2d(columns, weight.view(channels, 1, taps, 1), bias, 1, (margin, 0), 1, channels)
    return y.permute(0, 2, 3, 1).reshape(batch, 1, -1, channels)[:, :, :outputs]

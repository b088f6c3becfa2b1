"""Convolutions and their gradients as matrix products. `convolution` gives the shapes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.torchkit.device import mkl_is_slow

_PATCH_VALUES = 1 << 19  # gathered for one product: few enough to stay in the cache


class Geometry(NamedTuple):
    """A 2-D convolution's arguments. Each pair is (height, width)."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool = False

    def is_vertical(self, weight: Tensor) -> bool:
        """Tells whether the convolution acts along the height alone."""
        return weight.shape[2] == 1 and self.padding[1] == 0

    def turned(self) -> "Geometry":
        """Returns a vertical convolution's geometry as a horizontal one's."""
        stride, padding, dilation = self.stride[0], self.padding[0], self.dilation[0]
        return Geometry((1, stride), (0, padding), (1, dilation), self.transposed)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b` with no gradient, where b is one matrix or a stack as long as a's."""
    if a.dtype != torch.float32 or not mkl_is_slow():
        return a @ b
    if b.ndim == 3:
        return torch.stack([multiply(*pair) for pair in zip(a, b, strict=True)])
    if not (b.is_contiguous() or b.T.is_contiguous()):
        b = b.clone()  # with gaps between its rows, oneDNN takes a kernel hundreds of times slower
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def conv(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Returns a convolution with a kernel of height 1."""
    patches = _patches(x, weight.shape[2], geometry).flatten(3).contiguous()
    return multiply(patches, weight.flatten(1).T)


def conv_transpose(y: Tensor, weight: Tensor, width: int, geometry: Geometry) -> Tensor:
    """Returns the transpose of `conv`, for an x of this width."""
    (_, stride), (_, padding), (_, dilation), _ = geometry
    parts = multiply(y, weight.flatten(1)).unflatten(3, weight.shape[2:])
    total = torch.zeros(*y.shape[:2], width + 2 * padding, weight.shape[3])
    for tap, part in enumerate(parts.unbind(3)):
        total[:, :, tap * dilation :: stride][:, :, : y.shape[2]].add_(part)
    return total[:, :, padding : padding + width].to(y.dtype).contiguous()


def spectrum_gradient(
    grad: Tensor, weight: Tensor, shape: torch.Size, geometry: Geometry
) -> Tensor:
    """Returns the gradient of a two-channel input, for which oneDNN leaves most lanes empty."""
    parts = weight.permute(3, 1, 2, 0).flatten(0, 2) @ grad.flatten(1, 2).mT
    folded = F.fold(
        parts, shape[1:3], weight.shape[1:3], geometry.dilation, geometry.padding, geometry.stride
    )
    return folded.permute(0, 2, 3, 1).contiguous()


def weight_gradient(x: Tensor, grad: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """Returns the output's gradient times the patches of x that the outputs saw.

    Only the taps along the width are gathered from x. Those along the height, where the stride is
    always 1, are gathered from the gradient, which is less to copy and makes the product squarer.
    """
    outputs, height, width, inputs = shape
    patches = _patches(x, width, geometry)
    shifted = _padded(grad, 1, height - 1 - geometry.padding[0]).unfold(1, height, 1).mT
    total = torch.empty(height * outputs, width * inputs)
    rows = max(_PATCH_VALUES // (width * inputs), 4 * outputs)
    for i, (seen, part) in enumerate(_pieces(patches, shifted, rows)):
        left, right = part.reshape(-1, height * outputs).T, seen.reshape(-1, width * inputs)
        if x.dtype == total.dtype:
            total.addmm_(left, right, beta=min(i, 1))
        elif i == 0:
            total.copy_(left @ right)
        else:  # partial sums stay in fp32
            total.add_(left @ right)
    by_tap = total.view(height, outputs, width, inputs)
    return (by_tap.flip(0) if height > 1 else by_tap).transpose(0, 1).contiguous().to(x.dtype)


def _patches(x: Tensor, taps: int, geometry: Geometry) -> Tensor:
    """Returns what each output sees, as a view [batch, height, outputs, taps, channels]."""
    (_, stride), (_, padding), (_, dilation), _ = geometry
    return _padded(x, 2, padding).unfold(2, dilation * (taps - 1) + 1, stride)[..., ::dilation].mT


def _padded(x: Tensor, axis: int, amount: int) -> Tensor:
    """Pads with zeros in one pass, where `F.pad` takes two."""
    zeros = x.new_zeros((*x.shape[:axis], amount, *x.shape[axis + 1 :]))
    return torch.cat([zeros, x, zeros], axis) if amount else x.contiguous()


def _pieces(patches: Tensor, grad: Tensor, rows: int, axis: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Splits both alike, along their outermost axes, into parts of about `rows` outputs."""
    count = -(-grad.shape[:3].numel() // rows)
    pairs = list(zip(patches.chunk(count, axis), grad.chunk(count, axis), strict=True))
    if count <= grad.shape[axis]:
        return pairs
    return [piece for pair in pairs for piece in _pieces(*pair, rows, axis + 1)]

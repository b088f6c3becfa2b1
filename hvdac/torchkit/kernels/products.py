"""The parts of a convolution as matrix products, with the shapes of `convolution`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.torchkit.device import mkl_is_slow

_PATCH_VALUES = 1 << 19  # gathered for one product: few enough to stay in the cache


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    transposed: bool = False


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for one matrix b or a stack as long as a's. It has no gradient."""
    if a.dtype != torch.float32 or not mkl_is_slow():
        return a @ b
    if b.ndim == 3:
        return torch.stack([multiply(*pair) for pair in zip(a, b, strict=True)])
    if not (b.is_contiguous() or b.T.is_contiguous()):
        b = b.clone()  # with gaps between its rows, oneDNN takes a kernel hundreds of times slower
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def gather(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """A convolution of height 1."""
    patches = _patches(x, weight.shape[2], geometry).flatten(3).contiguous()
    return multiply(patches, weight.flatten(1).T)


def scatter(y: Tensor, weight: Tensor, width: int, geometry: Geometry) -> Tensor:
    """The transpose of `gather`, for an x of this width."""
    (_, stride), (_, padding), (_, gap), _ = geometry
    parts = multiply(y, weight.flatten(1)).unflatten(3, weight.shape[2:])
    total = torch.zeros(*y.shape[:2], width + 2 * padding, weight.shape[3])
    for tap, part in enumerate(parts.unbind(3)):
        total[:, :, tap * gap :: stride][:, :, : y.shape[2]].add_(part)
    return total[:, :, padding : padding + width].to(y.dtype).contiguous()


def spectrum_gradient(grad: Tensor, weight: Tensor, shape: torch.Size, by: Geometry) -> Tensor:
    """For an input of two channels, which would leave most of oneDNN's vector lanes empty."""
    parts = weight.permute(3, 1, 2, 0).flatten(0, 2) @ grad.flatten(1, 2).mT
    folded = F.fold(parts, shape[1:3], weight.shape[1:3], by.dilation, by.padding, by.stride)
    return folded.permute(0, 2, 3, 1).contiguous()


def weight_gradient(x: Tensor, grad: Tensor, shape: torch.Size, geometry: Geometry) -> Tensor:
    """The output's gradient times the patches of x that the outputs saw.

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
        else:  # partial sums stay in fp32
            (total.add_ if i else total.copy_)(left @ right)
    by_tap = total.view(height, outputs, width, inputs)
    return (by_tap.flip(0) if height > 1 else by_tap).transpose(0, 1).contiguous().to(x.dtype)


def _patches(x: Tensor, taps: int, geometry: Geometry) -> Tensor:
    """What each output sees along the width: a view [batch, height, outputs, taps, channels]."""
    (_, stride), (_, padding), (_, gap), _ = geometry
    return _padded(x, 2, padding).unfold(2, gap * (taps - 1) + 1, stride)[..., ::gap].mT


def _padded(x: Tensor, axis: int, amount: int) -> Tensor:
    """In one pass, where `F.pad` takes two."""
    zeros = x.new_zeros((*x.shape[:axis], amount, *x.shape[axis + 1 :]))
    return torch.cat([zeros, x, zeros], axis) if amount else x.contiguous()


def _pieces(patches: Tensor, grad: Tensor, rows: int, axis: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Splits both alike, along their outermost axes, into parts of about `rows` outputs."""
    count = -(-grad.shape[:3].numel() // rows)
    pairs = list(zip(patches.chunk(count, axis), grad.chunk(count, axis), strict=True))
    if count <= grad.shape[axis]:
        return pairs
    return [piece for pair in pairs for piece in _pieces(*pair, rows, axis + 1)]

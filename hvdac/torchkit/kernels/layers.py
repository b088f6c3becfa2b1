"""Runs the `dac` package's modules on channels-last tensors, with the package's parameters."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from dac.model import dac
from dac.nn.layers import Snake1d
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvdac.torchkit.kernels.convolution import convolve
from hvdac.torchkit.kernels.pointwise import Snake
from hvdac.torchkit.kernels.products import Geometry

Convolution = nn.Conv1d | nn.ConvTranspose1d | nn.Conv2d


def normalised(layer: nn.Module) -> Tensor:
    """A weight-normalised layer's weight, as [out, *kernel, in]."""
    direction = layer.get_parameter("weight_v").movedim(1, -1)
    length = layer.get_parameter("weight_g").view(-1, 1)
    return torch._weight_norm(direction.flatten(1).contiguous(), length, 0).view(direction.shape)


def drop_cached_weights(model: nn.Module) -> None:
    """The package keeps a normalised copy of every weight, which only its own forward uses."""
    for layer in model.modules():
        if hasattr(layer, "weight_v"):
            del layer.weight


@dataclass(frozen=True)
class Layers:
    """`layers(module, x)` is `module(x)` for x as [batch, height or 1, width or time, channels]."""

    dtype: torch.dtype = torch.float32
    fused: bool = False
    recompute: bool = False
    _constants: dict[nn.Module, tuple[Tensor, Tensor]] | None = None

    def frozen(self) -> "Layers":
        """Prepares each weight once, and gives it no gradient. Good until the next update."""
        return replace(self, _constants={})

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        match module:
            case nn.Conv1d() | nn.ConvTranspose1d() | nn.Conv2d():
                weight, bias = self._parameters(module)
                return convolve(x.to(weight.dtype), weight, bias, _geometry(module))
            case Snake1d():
                return Snake.apply(x.to(self.dtype), module.alpha.view(-1), self.fused)
            case nn.LeakyReLU():
                # A GPU's convolution returns a view, for which in-place costs autograd a copy.
                return F.leaky_relu(x.to(self.dtype), module.negative_slope, not x.is_cuda)
            case nn.Tanh():
                return x.tanh()
            case dac.ResidualUnit():
                x = x.to(self.dtype)
                if self.recompute and torch.is_grad_enabled():
                    return x + checkpoint(self, module.block, x, use_reentrant=False)
                return x + self(module.block, x)
            case (
                nn.Sequential()
                | dac.Encoder()
                | dac.Decoder()
                | dac.EncoderBlock()
                | dac.DecoderBlock()
            ):
                for child in module.children():
                    x = self(child, x)
                return x
        raise TypeError(f"{type(module).__name__} has no fast form")

    def _parameters(self, layer: Convolution) -> tuple[Tensor, Tensor]:
        if self._constants is None:
            return self._prepare(layer)
        if layer not in self._constants:
            with torch.no_grad():
                weight, bias = self._prepare(layer)
            self._constants[layer] = weight, bias.detach()
        return self._constants[layer]

    def _prepare(self, layer: Convolution) -> tuple[Tensor, Tensor]:
        # Waveforms, spectra and scores would keep only 8 bits in bf16, and their layers are cheap.
        at_an_edge = min(layer.in_channels, layer.out_channels) <= 2
        dtype = torch.float32 if at_an_edge else self.dtype
        weight = normalised(layer).to(dtype)
        if _is_one_dimensional(layer):
            weight = weight.view(len(weight), 1, -1, weight.shape[-1])
        return weight, layer.get_parameter("bias").to(dtype)


def _is_one_dimensional(layer: Convolution) -> bool:
    """The period discriminators' 2-D layers are 1-D ones over each column apart."""
    return layer.kernel_size[1:] in ((), (1,))


def _geometry(layer: Convolution) -> Geometry:
    stride, padding, gap = layer.stride, [int(p) for p in layer.padding], layer.dilation
    if _is_one_dimensional(layer):
        return Geometry((1, stride[0]), (0, padding[0]), (1, gap[0]), layer.transposed)
    return Geometry((stride[0], stride[1]), (padding[0], padding[1]), (gap[0], gap[1]))

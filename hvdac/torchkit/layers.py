"""Layers that run on the fast kernels, and that mix freely with any other torch module.

They take and return tensors of the usual shapes, [batch, channels, ...]. What they return has its
channels innermost in memory, so that a chain of them transposes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.torchkit.device import autocast
from hvdac.torchkit.kernels import depthwise, pointwise
from hvdac.torchkit.kernels.convolution import convolve
from hvdac.torchkit.kernels.products import Geometry
from hvdac.torchkit.past import with_past


@dataclass(frozen=True)
class Options:
    """How the fast layers compute. None of these changes a result by more than rounding."""

    dtype: torch.dtype = torch.float32  # of activations; parameters are always fp32
    compiled: bool = False  # whether Snake and the L1 distance use their torch.compile kernels
    recompute: bool = False  # whether residual blocks use activation checkpointing
    fused: bool = False  # whether to use the GPU's Triton kernels instead
    portable: bool = False  # whether to use only torch's usual operations, in fp32


class FastLayer(nn.Module):
    """A module that follows `Options`."""

    options = Options()


def set_options(model: nn.Module, options: Options) -> None:
    """Gives the options to every fast layer of a model."""
    for layer in model.modules():
        if isinstance(layer, FastLayer):
            layer.options = options


@contextmanager
def portable(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's fast layers can be exported, and their arithmetic counted."""
    before = {layer: layer.options for layer in model.modules() if isinstance(layer, FastLayer)}
    set_options(model, Options(portable=True))
    try:
        yield
    finally:
        for layer, options in before.items():
            layer.options = options


def uses_fast_layers(model: nn.Module) -> bool:
    return any(isinstance(layer, FastLayer) for layer in model.modules())


class Snake(FastLayer):
    """The activation x + sin(alpha x)^2 / alpha, with a learned alpha for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.options.portable:
            return _snake_formula(x, *self.coefficients())
        x = x.to(self.options.dtype).movedim(1, -1)
        return pointwise.snake(x, self.alpha.view(-1), self.options.compiled).movedim(-1, 1)

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Returns the factors inside the sine and outside it, each [channels]."""
        return self.alpha.view(-1), pointwise.inverse_of(self.alpha.view(-1))


class SnakeBeta(FastLayer):
    """The activation x + sin(a x)^2 / b. `alpha` and `beta` are the logarithms of a and b."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(1, channels, 1))
        self.beta = nn.Parameter(torch.zeros(1, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.options.portable:
            return _snake_formula(x, *self.coefficients())
        x = x.to(self.options.dtype).movedim(1, -1)
        return pointwise.snake_beta(x, *self.coefficients(), self.options.compiled).movedim(-1, 1)

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Returns the factors inside the sine and outside it, each [channels]."""
        return self.alpha.view(-1).exp(), pointwise.inverse_of(self.beta.view(-1).exp())


def _snake_formula(x: Tensor, alpha: Tensor, inverse: Tensor) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    return x + inverse.view(shape) * (alpha.view(shape) * x).sin().square()


class NormedConv(FastLayer):
    """A torch convolution, `plain`, with weight normalisation.

    The parameters have the names and shapes that `torch.nn.utils.weight_norm` gives them. A
    `causal` layer has all of its padding on the left, so it sees no later input.
    """

    def __init__(
        self,
        plain: nn.Conv1d | nn.ConvTranspose1d | nn.Conv2d,
        always_fp32: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__()
        if not _has_fast_form(plain, causal):
            raise ValueError(f"{plain} has no fast form")
        self.groups, self.causal = plain.groups, causal
        self.output_padding = plain.output_padding[0]
        self.in_channels, self.out_channels = plain.in_channels, plain.out_channels
        self.kernel_size, self.stride = plain.kernel_size, plain.stride
        self.padding = tuple(int(amount) for amount in plain.padding)
        self.dilation, self.transposed = plain.dilation, plain.transposed
        # Waveforms, spectra and scores would keep only 8 bits in bf16, and their layers are cheap.
        self.always_fp32 = always_fp32 or min(self.in_channels, self.out_channels) <= 2
        weight = plain.weight.detach()
        self.bias = plain.bias
        self.weight_g = nn.Parameter(torch.norm_except_dim(weight))
        self.weight_v = nn.Parameter(weight.movedim(1, -1).contiguous().movedim(-1, 1))
        self.shared_weight: Callable[[], Tensor] | None = None  # see `weights.shared_weights`

    def extra_repr(self) -> str:
        names = "in_channels", "out_channels", "kernel_size", "stride", "dilation", "transposed"
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*names, "groups", "causal"))

    @property
    def dtype(self) -> torch.dtype:
        """The type in which this layer computes."""
        return torch.float32 if self.always_fp32 else self.options.dtype

    def normalised(self) -> Tensor:
        """Computes the weight, as [out, *kernel, in], or if it is transposed [in, *kernel, out]."""
        direction = self.weight_v.movedim(1, -1)
        rows = torch._weight_norm(direction.flatten(1).contiguous(), self.weight_g.view(-1, 1), 0)
        return rows.view(direction.shape).to(self.dtype)

    def weight(self) -> Tensor:
        return self.shared_weight() if self.shared_weight else self.normalised()

    def forward(self, x: Tensor, activation: nn.LeakyReLU | None = None) -> Tensor:
        if self.options.portable:
            y = self._convolve_portably(x)
            return activation(y) if activation else y
        if self.bias is None:  # the CPU's quickest paths all add one
            return self.convolve(x, x.new_zeros(self.out_channels, dtype=self.dtype), activation)
        return self.convolve(x, self.bias.to(self.dtype), activation)

    def convolve(
        self, x: Tensor, bias: Tensor | None, activation: nn.LeakyReLU | None = None
    ) -> Tensor:
        """Convolves x, adds any bias, and applies any activation, which saves a copy."""
        with autocast(x.device, torch.float32):
            weight, geometry = self.weight(), self._geometry()
            rows = x.to(self.dtype).movedim(1, -1)
            # The kernels are 2-D and fastest along the width, so a single line is laid that way.
            is_one_line = x.ndim == 3 or (x.shape[3] == 1 and geometry.is_vertical(weight))
            if is_one_line:
                rows, weight = (t.reshape(len(t), 1, -1, t.shape[-1]) for t in (rows, weight))
                geometry = geometry.turned()
            y = self._convolve_rows(rows, weight, bias, geometry)
            if activation:
                # On a GPU, y is a view, for which an in-place change would cost autograd a copy.
                y = F.leaky_relu(y.to(self.options.dtype), activation.negative_slope, y.is_cpu)
        if is_one_line:
            y = y.view(len(y), -1, *x.shape[3:], y.shape[-1])
        return y.movedim(-1, 1)

    def _convolve_portably(self, x: Tensor) -> Tensor:
        weight, (stride, *_), (padding, *_) = (
            self.weight().movedim(-1, 1),
            self.stride,
            self.padding,
        )
        if self.causal and self.transposed:  # each input also writes to the outputs of later ones
            steps = -(-(self.kernel_size[0] - 1) * self.dilation[0] // stride)
            y = F.conv_transpose1d(
                with_past(x, steps, 2), weight, self.bias, stride, dilation=self.dilation
            )
            return y.narrow(2, steps * stride, x.shape[2] * stride)
        if self.causal and padding:
            x = with_past(x, 2 * padding, 2)
        sizes = self.stride, (0,) if self.causal else self.padding, self.dilation
        extra = [self.output_padding] * len(self.stride)
        return torch.convolution(x, weight, self.bias, *sizes, self.transposed, extra, self.groups)

    def _convolve_rows(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        """The kernels pad both ends alike, so any other padding is done here."""
        kernel = depthwise.convolve if self.groups > 1 else convolve
        padding, unpadded = self.padding[0], geometry._replace(padding=(0, 0))
        if self.transposed and (self.causal or self.output_padding):
            y = kernel(rows, weight, bias, unpadded)
            length = y.shape[2] - 2 * padding + self.output_padding
            return y.narrow(2, 0 if self.causal else padding, length)
        if self.causal and padding:
            return kernel(F.pad(rows, (0, 0, 2 * padding, 0)), weight, bias, unpadded)
        return kernel(rows, weight, bias, geometry)

    def _geometry(self) -> Geometry:
        """A 1-D convolution is given as a vertical one."""
        stride, padding, dilation = (*self.stride, 1), (*self.padding, 0), (*self.dilation, 1)
        return Geometry(stride[:2], padding[:2], dilation[:2], self.transposed)


def _has_fast_form(plain: nn.Conv1d | nn.ConvTranspose1d | nn.Conv2d, causal: bool) -> bool:
    if plain.padding_mode != "zeros":
        return False
    if isinstance(plain, nn.Conv2d):
        return plain.groups == 1 and not causal
    if plain.transposed:
        return plain.groups == 1 and plain.output_padding[0] <= int(plain.padding[0])
    is_depthwise = plain.groups == plain.in_channels == plain.out_channels and plain.stride == (1,)
    return plain.groups == 1 or is_depthwise

"""Snake and the L1 distance, each as one fused pass forward and one backward."""

import math
from typing import Any

import torch
from torch import Tensor

from hvdac.torchkit.kernels.compiled import Kernel
from hvdac.util.console import say
from hvdac.util.errors import first_line

_TAYLOR = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # of sin(x) / x, in x^2


def _sine_and_cosine(angle: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both up to a shared sign, which cancels in Snake and in its derivative."""
    if angle.is_cuda or not torch.compiler.is_compiling():
        return angle.sin(), angle.cos()
    # Fused, Taylor's series is as exact as fp32, and several times faster than the library.
    angle = angle - math.pi * (angle * (1 / math.pi)).round()
    results = []
    for x in (angle, math.pi / 2 - angle.abs()):
        series: Any = _TAYLOR[-1]
        for coefficient in _TAYLOR[-2::-1]:
            series = coefficient + series * x.square()
        results.append(x * series)
    return results[0], results[1]


@Kernel
def _snake(x: Tensor, alpha: Tensor, inverse: Tensor) -> Tensor:
    angle = alpha * x  # fp32 [rows, channels]
    if torch.compiler.is_compiling():
        return torch.addcmul(x, _sine_and_cosine(angle)[0].square_(), inverse).to(x.dtype)
    # In place, since fresh pages cost more than this arithmetic.
    return torch.addcmul(x, angle.sin_().square_(), inverse, out=angle).to(x.dtype)


@Kernel
def _snake_backward(
    grad: Tensor, x: Tensor, alpha: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor]:
    sine, cosine = _sine_and_cosine(alpha * x)
    slope = 2 * inverse * sine * cosine
    by_alpha = grad * (x * slope - (sine * inverse).square())
    return (grad * (1 + alpha * slope)).to(x.dtype), by_alpha


@Kernel
def _snake_beta_backward(
    grad: Tensor, x: Tensor, alpha: Tensor, inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    sine, cosine = _sine_and_cosine(alpha * x)
    by_angle = grad * (2 * inverse * sine * cosine)
    return (grad + alpha * by_angle).to(x.dtype), x * by_angle, grad * sine.square()


@Kernel
def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() - b.float()).abs_().sum()


@Kernel
def _distance_backward(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return ((a.float() - b.float()).sign_() * scale).to(a.dtype)


def snake(x: Tensor, alpha: Tensor, compiled: bool) -> Tensor:
    """Returns x + sin(alpha x)^2 / alpha, for x [..., channels] and alpha [channels]."""
    result: Tensor = _Snake.apply(x, alpha, None, compiled)
    return result


def snake_beta(x: Tensor, alpha: Tensor, inverse: Tensor, compiled: bool) -> Tensor:
    """Returns x + inverse * sin(alpha x)^2, for x [..., channels] and the others [channels]."""
    result: Tensor = _Snake.apply(x, alpha, inverse, compiled)
    return result


def inverse_of(values: Tensor) -> Tensor:
    """Returns Snake's 1 / alpha, which is finite at zero."""
    return (values + 1e-9).reciprocal()


def l1_distance(a: Tensor, b: Tensor, compiled: bool) -> Tensor:
    """Returns the mean absolute difference in fp32, with a gradient for `a` alone."""
    if not a.is_contiguous():  # so the channels are probably innermost
        a, b = a.movedim(1, -1), b.movedim(1, -1)
    result: Tensor = _Distance.apply(a, b, compiled)
    return result


class _Snake(torch.autograd.Function):
    """Snake, or with an `inverse` SnakeBeta. It saves one large tensor, and autograd three."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, alpha: Tensor, inverse: Tensor | None, compiled: bool
    ) -> Tensor:
        ctx.save_for_backward(x, alpha, inverse)
        ctx.compiled = compiled
        return _snake(compiled, *_as_rows(alpha, x, inverse=inverse)).view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, alpha, inverse = ctx.saved_tensors
        kernel = _snake_backward if inverse is None else _snake_beta_backward
        by_x, *others = kernel(ctx.compiled, *_as_rows(alpha, grad, x, inverse=inverse))
        by_alpha, *by_inverse = (_by_channel(one, len(alpha)) for one in others)
        return by_x.view(x.shape), by_alpha, by_inverse[0] if by_inverse else None, None


def _by_channel(rows: Tensor, channels: int) -> Tensor:
    return rows.sum(0).view(-1, channels).sum(0)


def _as_rows(alpha: Tensor, *tensors: Tensor, inverse: Tensor | None = None) -> tuple[Tensor, ...]:
    """Joins the rows of narrow layers, to fill the CPU's vectors."""
    width = len(alpha)
    while width < 64 and tensors[0].numel() % (2 * width) == 0:
        width *= 2
    rows = (tensor.contiguous().view(-1, width) for tensor in tensors)
    repeats = width // len(alpha)
    alpha = alpha.expand(repeats, -1).flatten()
    inverse = inverse_of(alpha) if inverse is None else inverse.expand(repeats, -1).flatten()
    return *rows, alpha, inverse


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.compiled = compiled
        return _distance(compiled, a.flatten(), b.flatten()) / a.numel()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        a, b = ctx.saved_tensors
        by_a = _distance_backward(ctx.compiled, a.flatten(), b.flatten(), grad / a.numel())
        return by_a.view(a.shape), None, None


def compile_kernels(
    device: torch.device, dtype: torch.dtype, quiet: bool = False, with_beta: bool = False
) -> bool:
    """Compiles this module's kernels, SnakeBeta's only on request. Returns whether that worked."""
    random = torch.Generator().manual_seed(0)
    x, y = (torch.randn(4096, 96, generator=random).to(device, dtype) for _ in range(2))
    alpha, scale = torch.ones(96, device=device), torch.ones((), device=device)
    try:
        _snake.compile(*_as_rows(alpha, x))
        _snake_backward.compile(*_as_rows(alpha, y, x))
        if with_beta:
            _snake_beta_backward.compile(*_as_rows(alpha, y, x))
        _distance.compile(x.flatten(), y.flatten())
        _distance_backward.compile(x.flatten(), y.flatten(), scale)
    except Exception as error:  # the compiler's failures have no common type
        if not quiet:
            cause = first_line(error)
            say(
                f"torch.compile does not work here ({cause}), so training is slower. Install a "
                "C++ compiler and Python's headers, or clear torch's cache of compiled code. In "
                "training, --set compile=false silences this."
            )
        return False
    return True

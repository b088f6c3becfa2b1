"""Rewrites the operations that torch's ONNX tracer lacks: FFTs, complex numbers and a few views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass
class _Complex:
    """A complex tensor as two real ones, with the operations that the spectral codecs use."""

    real: Tensor
    imag: Tensor

    def abs(self) -> Tensor:
        return (self.real.square() + self.imag.square()).sqrt()

    def sgn(self) -> "_Complex":
        return self.__rmul__(1 / self.abs().clamp(1e-18))

    def lerp(self, end: "_Complex", weight: float) -> "_Complex":
        return _Complex(self.real.lerp(end.real, weight), self.imag.lerp(end.imag, weight))

    def __rmul__(self, factor: Tensor) -> "_Complex":
        return _Complex(factor * self.real, factor * self.imag)

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    @property
    def device(self) -> torch.device:
        return self.real.device

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets torch's functions take this class, so that `Traceable` gets to see their calls."""
        return NotImplemented


class Fourier(nn.Module):
    """FFTs as products with matrices, since onnxruntime's DFT is slow but for powers of two.

    Each matrix becomes a buffer at its first use. A graph holds a buffer once, where it would hold
    a constant again for every use.
    """

    def rfft(self, x: Tensor, n: int | None = None) -> _Complex:
        length = int(x.shape[-1])
        basis = self._basis(f"forward_{length}_{n}", lambda: _forward_basis(length, n or length))
        return _Complex(*(x @ basis).chunk(2, -1))

    def irfft(self, x: _Complex, n: int) -> Tensor:
        basis = self._basis(f"inverse_{n}", lambda: _inverse_basis(n))
        return torch.cat([x.real, x.imag], -1) @ basis

    def _basis(self, name: str, make: Callable[[], np.ndarray]) -> Tensor:
        if not hasattr(self, name):
            self.register_buffer(name, torch.from_numpy(make().astype(np.float32)))
        basis: Tensor = getattr(self, name)
        return basis


def _forward_basis(length: int, size: int) -> np.ndarray:
    basis = np.fft.rfft(np.eye(length), size)
    return np.hstack([basis.real, basis.imag])  # [length, 2 * bins]


def _inverse_basis(size: int) -> np.ndarray:
    units = np.eye(size // 2 + 1)
    return np.fft.irfft(np.vstack([units, 1j * units]), size)  # [2 * bins, size]


def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    starts = torch.arange(0, x.shape[axis] - size + 1, step)
    index: Any = *[slice(None)] * (axis % x.ndim), starts[:, None] + torch.arange(size)
    return x[index].movedim(axis % x.ndim + 1, -1)


def _unflatten(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """After the tracer's own, the other axes keep the sizes that they had in the example."""
    return x.reshape(*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :])


_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.complex: _Complex,
    Tensor.unfold: _unfold,
    Tensor.unflatten: _unflatten,
    Tensor.mT.__get__: lambda x: x.permute(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2),  # type: ignore[attr-defined]
    Tensor.T.__get__: lambda x: x.permute(*reversed(range(x.ndim))),  # type: ignore[attr-defined]
}


class Traceable(TorchFunctionMode):
    """Within the block, those operations are computed by ones that ONNX has."""

    def __init__(self, fourier: Fourier) -> None:
        super().__init__()
        self._rewrites = _REWRITES.copy()
        self._rewrites.update({torch.fft.rfft: fourier.rfft, torch.fft.irfft: fourier.irfft})

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.mul and isinstance(args[1], _Complex):
            return args[1].__rmul__(args[0])
        return self._rewrites.get(function, function)(*args, **kwargs or {})

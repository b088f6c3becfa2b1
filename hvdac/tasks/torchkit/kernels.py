"""Fuses small pointwise functions with torch.compile.

Whole models take minutes to compile, and again for every new length. These take seconds, once.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Kernel(Generic[T]):
    """A function of tensors that runs eagerly until `compile` has succeeded."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._eager = function
        self._compiled: Callable[..., T] | None = None

    def __call__(self, fused: bool, *tensors: Tensor) -> T:
        function = self._compiled if fused and self._compiled else self._eager
        # `.data` is no view and needs no gradient: either would make torch compile it again.
        return function(*(tensor.data for tensor in tensors))

    @torch.no_grad()
    def compile(self, *examples: Tensor) -> None:
        """The examples' sizes decide how the kernel is threaded, and so the order of its sums."""
        options: dict[str, Any] = {"compile_threads": 1}  # no forking once MPI has started
        compiled = torch.compile(self._eager, dynamic=True, fullgraph=True, options=options)
        compiled(*examples)
        self._compiled = compiled

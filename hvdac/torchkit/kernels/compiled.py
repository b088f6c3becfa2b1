"""Fuses small pointwise functions with torch.compile.

Whole models take minutes to compile, and again for every new length. These take seconds, once.
"""

import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from hvdac.util import host

T = TypeVar("T")


class Kernel(Generic[T]):
    """A function of tensors that runs eagerly until `compile` has succeeded."""

    def __init__(self, function: Callable[..., T]) -> None:
        self.eager = function
        self._compiled: Callable[..., T] | None = None

    def __call__(self, compiled: bool, *tensors: Tensor) -> T:
        function = self._compiled if compiled and self._compiled else self.eager
        # `.data` is no view and needs no gradient: either would make torch compile it again.
        return function(*(tensor.data for tensor in tensors))

    @torch.no_grad()
    def compile(self, *examples: Tensor) -> None:
        """Compiles and checks it. The examples' sizes fix its threading, and so its rounding."""
        options: dict[str, Any] = {
            "compile_threads": 1,  # no forking once MPI has started
            "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
        }
        # Looking for a CUDA toolkit, torch warns on a machine that has one and no GPU.
        logger = logging.getLogger("torch.utils.cpp_extension")
        host.undo_later(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if not examples[0].is_cuda:
            from torch._inductor.cpu_vec_isa import pick_vec_isa

            # Only to put it in the cache's key: code made for another width computes nonsense.
            options["cpp.simdlen"] = pick_vec_isa().bit_width()
        compiled = torch.compile(self.eager, fullgraph=True, options=options)
        # Sizes alone vary: `dynamic=True` would make every constant an argument too.
        tensors = [tensor.data for tensor in examples]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))
        found, wanted = compiled(*tensors), self.eager(*tensors)
        torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02, msg="its results are wrong")
        self._compiled = compiled

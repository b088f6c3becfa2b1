"""The settings for how a step is computed. This module does not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic.dataclasses import dataclass

from hvdac.util.errors import UserError, is_out_of_memory
from hvdac.util.settings import Count, Repeats


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How a step is computed. These settings may change whenever a run resumes.

    A value that is not allowed raises `ValueError`.
    """

    micro_batch: Count | None = None
    """The most examples that a rank holds at once. Gradients are accumulated over the rest."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 if every rank has it in hardware."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is one GPU for each rank, if there are GPUs."""
    threads: Repeats | None = None
    """CPU threads for each rank. By default, the ranks of a node share its cores."""
    compile: bool = True
    """Whether to use compiled, fused kernels."""
    recompute: bool = False
    """Whether to save memory by activation checkpointing."""
    deterministic: bool = False
    """Whether a GPU must use repeatable kernels, instead of the fastest."""
    fast_step: Literal["auto"] | bool = "auto"
    """Whether a GPU uses fused kernels and CUDA graphs. `auto` does if they pass a check."""


@contextmanager
def explaining_out_of_memory(examples: int) -> Iterator[None]:
    """Makes it a mistake, which is not retried, to hold more `examples` at once than fit."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        cure = "Try --set recompute=true, or a smaller model, or a device with more memory"
        if examples > 1:
            cure = f"Add --micro-batch {(examples + 1) // 2}, which gives the same result"
        raise UserError(
            f"The device ran out of memory, holding {examples} of the batch's examples at once. "
            f"{cure}. The run then resumes from its last checkpoint."
        ) from error

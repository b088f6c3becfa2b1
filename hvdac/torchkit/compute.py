"""The settings for how a step is computed. This module does not import torch."""

from typing import Literal

from pydantic.dataclasses import dataclass

from hvdac.util.settings import Count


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
    threads: Count | None = None
    """CPU threads for each rank. By default, the ranks of a node share its cores."""
    compile: bool = True
    """Whether to use compiled, fused kernels."""
    recompute: bool = False
    """Whether to save memory by activation checkpointing."""
    deterministic: bool = False
    """Whether cuDNN must use repeatable algorithms, instead of the fastest."""

"""What a task is built from, beside its own config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hvdac.cluster.protocol import Cluster, share
from hvdac.data.store import Store
from hvdac.util.settings import Count, Whole


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How a step is computed, which may change whenever a run resumes."""

    micro_batch: Count | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Count | None = None
    compile: bool = True
    recompute: bool = False
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True)
class Stream:
    """With the stores, fixes the examples of every step."""

    batch_size: Count
    seed: Whole = 0


@dataclass(frozen=True, kw_only=True)
class Context:
    cluster: Cluster
    train: Sequence[Store]
    valid: Store | None = None
    batch_size: int  # over all ranks
    seed: int = 0
    compute: Compute = Compute()

    def positions(self, step: int) -> range:
        """This rank's examples at a step, as positions in the run's one stream of examples."""
        own, first = share(self.cluster, self.batch_size), step * self.batch_size
        return range(first + own.start, first + own.stop)

"""What a task is built from, besides its own settings."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from hvdac.cluster.protocol import Cluster, share
from hvdac.engine.schedule import Schedule
from hvdac.store.store import Store
from hvdac.torchkit.compute import Compute
from hvdac.util.settings import Count, Whole


@dataclass(frozen=True, kw_only=True)
class Stream:
    """The settings that, with the stores, fix the examples of every step."""

    batch_size: Annotated[Count, Field(le=1 << 24)]
    seed: Whole = 0


@dataclass(frozen=True, kw_only=True)
class Context:
    """The cluster, the data and the compute settings that a task is given."""

    cluster: Cluster
    train: Sequence[Store]
    valid: Store | None = None
    batch_size: int
    """The examples in one update, over all ranks."""
    seed: int = 0
    compute: Compute = Compute()
    first_position: int = 0
    """Shifts `positions`, so that a branch with another batch size repeats and skips nothing."""
    schedule: Schedule | None = None

    def positions(self, step: int) -> range:
        """Returns this rank's examples at a step, as positions in the run's stream of examples."""
        own, first = (
            share(self.cluster, self.batch_size),
            self.first_position + step * self.batch_size,
        )
        return range(first + own.start, first + own.stop)

    def run_length(self, steps_per_epoch: int) -> int:
        """Returns the run's length in steps. With no schedule, it has no end."""
        return self.schedule.length(steps_per_epoch) if self.schedule else sys.maxsize

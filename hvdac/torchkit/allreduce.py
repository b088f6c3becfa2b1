"""The allreduces of one step."""

from collections.abc import Callable

import torch
from torch import Tensor

from hvdac.cluster.protocol import Cluster
from hvdac.torchkit.device import Stopwatch


class Allreduces:
    """Starts in-place sums over the ranks, and later waits for all of them together."""

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self.cluster, self._device = cluster, device
        self._pending: list[Callable[[], None]] = []
        self._stopwatch = Stopwatch(device)
        cluster.allreduce("probe", torch.ones(1, device=device))()  # a fault in NCCL shows at once

    def start(self, name: str, tensor: Tensor) -> None:
        """Starts summing a contiguous tensor. It must be left alone until `wait` returns."""
        self._pending.append(self.cluster.allreduce(name, tensor))

    def wait(self) -> None:
        """Waits for every sum that has been started."""
        with self._stopwatch.running():
            while self._pending:
                self._pending.pop(0)()

    def time_waited(self) -> Stopwatch:
        """Returns the time spent in `wait` since this was last called."""
        waited, self._stopwatch = self._stopwatch, Stopwatch(self._device)
        return waited

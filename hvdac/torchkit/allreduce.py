"""The allreduces of one step, which a capture keeps between its graphs."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hvdac.cluster.protocol import Cluster
from hvdac.torchkit.device import Stopwatch

Action = Callable[[], None]

BUCKET = 4 << 20  # the least number of gradients in one allreduce
# By their bandwidths, a bucket takes about 0.1 ms over NVLink, and 1 ms or more over PCIe.
_WORTH_OVERLAPPING = 0.0004  # seconds
_TIMINGS = 8
_START_SECONDS = 120
_START_FAILED = (
    "The first allreduce has not finished in {seconds} s, so the ranks cannot reach each other. On "
    "GPUs, set NCCL_SOCKET_IFNAME to the network that joins the nodes, as in eth0, and set "
    "NCCL_DEBUG=INFO to see what NCCL is trying."
)


def check_allreduce(cluster: Cluster, device: torch.device) -> None:
    """Makes a first allreduce, which starts NCCL. It ends the job if that hangs."""
    ones = torch.ones(1, device=device)
    cluster.allgather(None)  # so that the time limit counts no rank's start-up
    with cluster.watch(_START_SECONDS, _START_FAILED.format(seconds=_START_SECONDS)):
        cluster.allreduce("probe", ones)()
        if not ones.is_meta and ones.item() != cluster.size:
            raise RuntimeError(f"An allreduce of ones on {cluster.size} ranks gave {ones.item()}.")


class Allreduces:
    """Starts in-place sums over the ranks, and later waits for all of them together."""

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self.cluster, self._device = cluster, device
        self._pending: list[Action] = []
        self._stopwatch = Stopwatch(device)
        self._is_local = False
        self._cut: Callable[[list[Action]], None] | None = None
        self._deferred: list[Action] = []
        self.overlaps = True  # whether a capture is cut at each sum within the backward pass
        check_allreduce(cluster, device)

    def choose_overlap(self) -> None:
        """Times a bucket's allreduce on all ranks. A quick one is not worth more graphs."""
        if self.cluster.size > 1 and self._device.type != "meta":
            # The smallest sum shows the latency, which the buckets of a step share.
            seconds = self._fastest_sum(BUCKET) - self._fastest_sum(1)
            self.overlaps = max(self.cluster.allgather(seconds)) > _WORTH_OVERLAPPING

    def _fastest_sum(self, size: int) -> float:
        values, times = torch.zeros(size, device=self._device), []
        for _ in range(_TIMINGS):
            began = time.perf_counter()
            self.cluster.allreduce(f"timed/{size}", values)()
            values[0].item()  # waits for a GPU
            times.append(time.perf_counter() - began)
        return min(times)

    def start(self, name: str, tensor: Tensor, during_backward: bool = False) -> None:
        """Starts summing a contiguous tensor. It must be left alone until `wait` returns."""
        if self._cut is None:
            self._start(name, tensor)
            return
        self._deferred.append(functools.partial(self._start, name, tensor))
        if during_backward and self.overlaps:
            self._flush()

    def wait(self) -> None:
        """Waits for every sum that has been started."""
        if self._cut is None:
            self._wait()
            return
        self._deferred.append(self._wait)
        self._flush()

    def time_waited(self) -> Stopwatch:
        """Returns the time spent in `wait` since this was last called."""
        waited, self._stopwatch = self._stopwatch, Stopwatch(self._device)
        return waited

    @contextmanager
    def local(self) -> Iterator[None]:
        """Leaves the sums out within the block, so that a rank may fail without hanging others."""
        self._is_local = True
        try:
            yield
        finally:
            self._is_local = False

    @contextmanager
    def captured(self, cut: Callable[[list[Action]], None]) -> Iterator[None]:
        """Within the block, hands its calls to `cut`, which puts them between two graphs."""
        self._cut, self._deferred = cut, []
        try:
            yield
        finally:
            self._cut = None

    def _flush(self) -> None:
        actions, self._deferred = self._deferred, []
        if self._cut and self.cluster.size > 1:  # the sum over one rank changes nothing
            self._cut(actions)

    def _start(self, name: str, tensor: Tensor) -> None:
        if not self._is_local:
            self._pending.append(self.cluster.allreduce(name, tensor))

    def _wait(self) -> None:
        with self._stopwatch.running():
            while self._pending:
                self._pending.pop(0)()

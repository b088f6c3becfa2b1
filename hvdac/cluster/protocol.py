"""What the ranks of a job can do together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Cluster(Protocol):
    """The ranks of a job, as `joined` yields them. Every rank makes the same calls in order.

    `rank` and `size` count over the whole job; `local_rank` and `local_size` over this node.
    """

    rank: int
    size: int
    local_rank: int
    local_size: int

    def allreduce(self, name: str, array: Any) -> Callable[[], None]:
        """Starts summing an array in place, over all ranks.

        It takes NumPy's, torch's, and any other that DLPack can share for writing.
        Returns a function that waits for the sum, which has the same bits on every rank.
        """

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value, which may be of any size."""

    def allgather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks. The values should be small."""

    def watch(self, seconds: float, message: str | None = None) -> AbstractContextManager[None]:
        """Ends the job if the block takes this rank over `seconds`, and shows any `message`."""


class OneProcess:
    """The cluster of a command that no launcher started."""

    rank, size, local_rank, local_size = 0, 1, 0, 1

    def allreduce(self, name: str, array: Any) -> Callable[[], None]:
        return lambda: None

    def broadcast(self, value: T) -> T:
        return value

    def allgather(self, value: T) -> list[T]:
        return [value]

    def watch(self, seconds: float, message: str | None = None) -> AbstractContextManager[None]:
        return nullcontext()


def share(cluster: Cluster, count: int) -> range:
    """Returns this rank's part of `range(count)`, which may be empty. Sizes differ by 0 or 1."""
    return range(count * cluster.rank // cluster.size, count * (cluster.rank + 1) // cluster.size)


def on_rank_zero(cluster: Cluster, work: Callable[[], T]) -> T:
    """Has rank 0 alone do the work, and gives every rank the result."""
    return cluster.broadcast(work() if cluster.rank == 0 else None)  # type: ignore[return-value]


def on_each_node(cluster: Cluster, work: Callable[[], T]) -> list[T]:
    """Has one rank on each node do the work, and gives every rank all their results."""
    results = cluster.allgather([work()] if cluster.local_rank == 0 else [])
    return [result for own in results for result in own]

"""Prepares batches ahead, in a thread: forking after MPI has started is unsafe."""

import itertools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_AHEAD = 3


def prefetched(make: Callable[[int], T], start: int) -> Generator[T, None, None]:
    """Yields make(start), make(start + 1) and so on, each made a few steps ahead."""
    pool = ThreadPoolExecutor(1, "prefetch")
    try:
        ahead = deque(pool.submit(make, step) for step in range(start, start + _AHEAD))
        for step in itertools.count(start + _AHEAD):
            ahead.append(pool.submit(make, step))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

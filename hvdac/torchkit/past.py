"""What causal layers remember from one chunk of a recording to the next.

A layer asks for its own past here, and gets zeros unless it runs within `Past.carried`. So the same
code serves training, streams and exported graphs, and no model lists its state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# What the last chunk left that is not yet taken, and what the present one leaves.
_chunk: ContextVar[tuple[Iterator[Tensor], list[Tensor]] | None] = ContextVar("chunk", default=None)


class Past:
    """The state of one recording: a tensor for each call of `remember`, in their order."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)

    @contextmanager
    def carried(self) -> Iterator[None]:
        """Runs the block on the recording's next chunk."""
        left: list[Tensor] = []
        token = _chunk.set((iter(self.tensors), left))
        try:
            yield
        finally:
            _chunk.reset(token)
        self.tensors = left

    def continuing(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns the function as one that takes each call's input as the next chunk."""

        def call(chunk: Tensor) -> Tensor:
            with self.carried():
                return function(chunk)

        return call


def recall(like: Tensor, *shape: int) -> Tensor:
    """Returns what the next call of `remember` was given in the last chunk, or at first zeros."""
    chunk = _chunk.get()
    found = next(chunk[0], None) if chunk else None
    return like.new_zeros(like.shape[0], *shape) if found is None else found


def remember(value: Tensor) -> None:
    if chunk := _chunk.get():
        chunk[1].append(value)


def with_past(x: Tensor, steps: int, axis: int = 1) -> Tensor:
    """Returns x [batch, ...] with the `steps` that came before it along its `axis` of time."""
    shape = [*x.shape[1:axis], steps, *x.shape[axis + 1 :]]
    seen = torch.cat([recall(x, *shape), x], axis)
    remember(seen.narrow(axis, x.shape[axis], steps))
    return seen

"""Undoes changes to process-wide settings when a public function returns.

Training sets torch's threads and random state, among others. A notebook that calls `hvdac.train`
should get its own values back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_undoing: ContextVar[ExitStack | None] = ContextVar("undoing", default=None)


@contextmanager
def restored() -> Iterator[None]:
    """When the block is left, runs the functions that were given to `undo_later` within it."""
    with ExitStack() as stack:
        stack.callback(_undoing.reset, _undoing.set(stack))
        yield


def undo_later(undo: Callable[..., object], *arguments: object) -> None:
    """Has the enclosing `restored` block call `undo(*arguments)`. Outside one, changes stay."""
    if stack := _undoing.get():
        stack.callback(undo, *arguments)

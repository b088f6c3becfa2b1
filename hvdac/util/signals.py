"""Turns USR1, TERM and Ctrl-C into a request to stop, which the training loop polls."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = signal.SIGUSR1, signal.SIGTERM, signal.SIGINT
_received: list[int] = []


def catch() -> None:
    """Installs the handlers. Call it before slow imports, since a signal may come at once."""
    for number in _SIGNALS:
        signal.signal(number, _note)


@contextmanager
def caught() -> Iterator[None]:
    """Installs the handlers within the block, unless `catch` has already done so."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    if _note in before.values() or threading.current_thread() is not threading.main_thread():
        yield
        return
    catch()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


def received() -> str | None:
    """Returns the name of the first signal that has come, if one has."""
    return signal.Signals(_received[0]).name if _received else None


def _note(number: int, _: object) -> None:
    _received.append(number)
    if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
        signal.signal(number, signal.SIG_DFL)

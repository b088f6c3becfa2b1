"""Turns USR1, TERM and Ctrl-C into a request to stop, which the training loop polls."""

import signal

_received: list[int] = []


def catch() -> None:
    """Call it before importing anything slow: a scheduler may signal in the first second."""
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _note)


def received() -> str | None:
    return signal.Signals(_received[0]).name if _received else None


def _note(number: int, _: object) -> None:
    _received.append(number)
    if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
        signal.signal(number, signal.SIG_DFL)

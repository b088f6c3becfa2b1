"""Ends a job whose rank has failed, died or frozen, with one message that names the rank.

Each rank's thread sends a heartbeat to the next rank, and listens for the one before. These do not
depend on the main thread, so slow work is never taken for a dead rank. Time is counted in this
thread's ticks, so neither is a job that was suspended whole.
"""

import ctypes
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from hvdac.util.credentials import masked
from hvdac.util.errors import CRASHED

_TICK = 0.25
_BEAT, _FAILURE, _ABORTING = 1, 2, 3  # message tags
_GRACE = 1.0  # seconds that rank 0 waits to hear whether the others failed alike


class Watchdog:
    """One rank's thread of heartbeats, on a communicator of its own."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._hosts = comm.allgather(socket.gethostname())
        self._silence = comm.bcast(float(os.environ.get("HVDAC_SILENCE_SECONDS", 120)))
        self._allowed: float | None = None
        self._message: str | None = None  # what to say when the allowed time has run out
        self._spent = 0.0
        self._is_waiting = False
        self._failures: list[tuple[int, str, int]] = []  # rank, message, exit status
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()

    def allow(self, seconds: float | None, message: str | None = None) -> None:
        """Sets the time that the present step may take, or lifts the limit."""
        self._spent, self._message, self._allowed = 0.0, message, seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks, so that the rank that holds them up is the one named."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fail(self, message: str, status: int, rank: int | None = None) -> NoReturn:
        """Has rank 0 report the failure and end the job; does both itself if rank 0 does not."""
        failure = self._comm.rank if rank is None else rank, message, status
        self._allowed = None
        _skip_destructors_at_exit(status)
        if self._comm.rank == 0:
            self._failures.append(failure)
            if threading.current_thread() is not self._thread:
                self._thread.join()
        elif rank != 0:  # unless it is rank 0 that has failed
            sent = self._comm.isend(failure, 0, _FAILURE)
            for _ in range(int(10 / _TICK)):
                sent.test()
                time.sleep(_TICK)
        self._abort([failure])

    def _run(self) -> None:
        comm = self._comm
        before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        silent, grace = 0.0, _GRACE
        beat = comm.isend(None, after, _BEAT)
        while not self._stopped.wait(_TICK):
            if beat.test()[0]:
                beat = comm.isend(None, after, _BEAT)
            silent += _TICK
            while comm.iprobe(before, _BEAT):
                comm.recv(source=before, tag=_BEAT)
                silent = 0
            if comm.iprobe(tag=_ABORTING):
                _skip_destructors_at_exit(comm.recv(tag=_ABORTING))
            while comm.iprobe(tag=_FAILURE):
                self._failures.append(comm.recv(tag=_FAILURE))
            if self._failures:
                grace -= _TICK
                if grace < 0 or len(self._failures) >= comm.size:
                    self._abort(self._failures)
            elif silent > self._silence:
                self.fail(
                    f"It has been silent for {silent:.0f} s: dead or frozen.", CRASHED, before
                )
            else:
                self._check_step()

    def _check_step(self) -> None:
        self._spent += _TICK
        allowed = self._allowed
        if allowed is not None and self._message and self._spent > allowed:
            self.fail(self._message, CRASHED)
        if allowed is not None and self._spent > allowed * (2 if self._is_waiting else 1):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            where = "".join(traceback.format_stack(frame, 6)).rstrip()
            self.fail(f"It has been frozen in one step for {allowed:.0f} s, at:\n{where}", CRASHED)

    def _abort(self, failures: list[tuple[int, str, int]]) -> NoReturn:
        rank, message, status = failures[0]  # later ones are often its consequences
        is_shared = sum(other == message for _, other, _ in failures) == self._comm.size
        where = "" if is_shared else f" on rank {rank} ({self._hosts[rank]})"
        # Not through `sys.stderr`, which the main thread may have redirected.
        os.write(2, f"Error{where}: {masked(message)}\n".encode(errors="backslashreplace"))
        # srun reports an aborted job as killed, whatever the status.
        if path := os.environ.get("HVDAC_STATUS_FILE"):
            with suppress(OSError), open(path, "w") as file:
                file.write(str(status))
        others = (other for other in range(self._comm.size) if other != self._comm.rank)
        notices = [self._comm.isend(status, other, _ABORTING) for other in others]
        for _ in range(2):  # for the others to hear, and the launcher to forward the message
            for notice in notices:
                notice.test()
            time.sleep(_TICK)
        _skip_destructors_at_exit(status)
        self._comm.Abort(status)
        os._exit(status)


def _skip_destructors_at_exit(status: int) -> None:
    """Makes C's `exit` end the process at once, since the last handler to be added runs first.

    MPICH's abort calls `exit` on every rank. Horovod's destructors would then crash, which changes
    the job's status, or wait for the failed rank.
    """
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)

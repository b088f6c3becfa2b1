"""Runs jobs in worker processes on this machine.

Each worker is a new interpreter. Forking is unsafe in a host that has threads, such as a notebook,
and multiprocessing's other start methods would run the host's main script again.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from hvdac.util.errors import UserError

_PROGRAM = "from hvdac.workflows.workers import serve; serve()"


def in_workers(
    work: Callable[[Any], None], jobs: Sequence[Any], workers: int
) -> Generator[None, None, None]:
    """Calls `work` on each job, starting them in order, and yields whenever one has finished.

    A job's exception is raised here. The workers end when the generator ends or is closed.
    """
    waiting = list(reversed(jobs))
    with ExitStack() as stack:
        idle = [_start_worker(stack) for _ in range(min(workers, len(jobs)))]
        busy: list[Any] = []
        while waiting or busy:
            try:
                while waiting and idle:
                    busy.append(idle.pop())
                    busy[-1].send((work, waiting.pop()))
                finished: Any = wait(busy)[0]
                error = finished.recv()
            except (EOFError, ConnectionError) as cause:
                raise UserError(
                    "A worker was killed, perhaps for lack of memory. Run the command again, with "
                    "fewer --workers if it recurs: it carries on from the finished shards."
                ) from cause
            if error:
                raise error
            busy.remove(finished)
            idle.append(finished)
            yield


def _start_worker(stack: ExitStack) -> Connection:
    ours, theirs = Pipe()
    stack.enter_context(ours)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",  # its idle threads would spin on the other workers' cores
    }
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,  # so that Ctrl-C reaches the parent alone, which ends the workers
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return ours


def serve() -> None:
    """A worker's main function. It answers each job with None or with the job's exception."""
    parent = Connection(int(sys.argv[1]))
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(parent.recv_bytes())
        finally:
            os._exit(1)  # the parent has died, so its lock no longer protects the store

    threading.Thread(target=listen, daemon=True).start()
    while True:
        work, job = pickle.loads(requests.get())
        try:
            work(job)
        except Exception as error:
            if not isinstance(error, UserError):
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            parent.send(error)
        else:
            parent.send(None)

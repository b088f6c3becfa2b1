"""Tells whether a launcher started this process, and joins its job."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hvdac.cluster.mpi import MpiCluster
from hvdac.cluster.protocol import Cluster, OneProcess
from hvdac.util.errors import CRASHED, UserError, explaining_paths

# The variables for size and rank of Open MPI, MPICH and Intel MPI, horovodrun, torchrun and srun.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("HOROVOD_SIZE", "HOROVOD_RANK"),
    ("WORLD_SIZE", "RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_current: MpiCluster | None = None  # the cluster of the outermost `joined` block


def launched() -> tuple[int, int] | None:
    """Returns the size and rank that a launcher has given this process, or None without one."""
    for names in _VARIABLES:
        if all(os.environ.get(name, "").isdigit() for name in names):
            size, rank = (int(os.environ[name]) for name in names)
            # A shell in a container has the others too, with a size of 1.
            # srun sets PMI's too, and so does MPICH's mpirun, which adds one of its own.
            is_sruns = "SLURM_PROCID" in names or "PMI_RANK" in names
            is_shell = is_sruns and "MPI_LOCALNRANKS" not in os.environ and _is_in_sruns_shell()
            if names == _VARIABLES[0] or (size > 1 and not is_shell):
                return size, rank
    return None


def _is_in_sruns_shell() -> bool:
    """Tells a command that is typed into `srun --pty bash` from a task that srun has started."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID", "")
    try:
        return task != str(os.getpid()) and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts")
    except OSError:
        return True


def let_rank_zero_speak() -> None:
    """Delays every rank but 0, so that an error from before MPI's start is printed only once."""
    if (found := launched()) and found[1]:
        time.sleep(10)  # rank 0 exits meanwhile, and Open MPI then ends this rank


@contextmanager
def joined(*, horovod: bool = True) -> Iterator[Cluster]:
    """Yields this process's `Cluster`: the launcher's job, or one process if there is no launcher.

    Under a launcher, an exception that leaves the block on any rank ends the whole job, with one
    message. Blocks may be nested, and then share one cluster. With `horovod=False` only MPI is
    needed, and the cluster has no `allreduce`.
    """
    global _current
    found = launched()
    if found is None:
        yield OneProcess()
        return
    if _current:
        if horovod:
            _current.start_horovod()
        yield _current
        return

    cluster = _current = MpiCluster(found[0])
    try:
        with explaining_paths():
            if horovod:
                cluster.start_horovod()
            yield cluster
        cluster.close()
    except UserError as error:
        cluster.fail(str(error), error.status)
    except SystemExit as request:
        if request.code in (0, None):
            cluster.close()
            raise
        if isinstance(request.code, int):
            cluster.fail(f"The program exited with status {request.code}.", request.code)
        cluster.fail(str(request.code), CRASHED)
    except BaseException:
        cluster.fail(traceback.format_exc().rstrip(), CRASHED)
    finally:
        _current = None

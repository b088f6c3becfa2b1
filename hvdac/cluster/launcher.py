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
            # A shell from `srun --pty` or in a container has the others too, with a size of 1.
            if size > 1 or names == _VARIABLES[0]:
                return size, rank
    return None


def let_rank_zero_speak() -> None:
    """Delays every rank but 0, so that an error from before MPI's start is printed only once."""
    if (found := launched()) and found[1]:
        time.sleep(10)  # rank 0 exits meanwhile, and the launcher then ends this rank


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

"""Tells whether a launcher started this process, and joins its job."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hvdac.cluster.protocol import Cluster, OneProcess
from hvdac.errors import CRASHED, UserError

# (size, rank): Open MPI, MPICH and Intel MPI, horovodrun, torchrun, srun
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("HOROVOD_SIZE", "HOROVOD_RANK"),
    ("WORLD_SIZE", "RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launched() -> tuple[int, int] | None:
    """The size and rank that a launcher has given this process, if one has."""
    for names in _VARIABLES:
        if all(os.environ.get(name, "").isdigit() for name in names):
            size, rank = (int(os.environ[name]) for name in names)
            # A shell from `srun --pty` or in a container has the others too, with a size of 1.
            if size > 1 or names == _VARIABLES[0]:
                return size, rank
    return None


def let_rank_zero_speak() -> None:
    """Before MPI has started, all ranks fail alike, and rank 0's exit ends the others."""
    if (found := launched()) and found[1]:
        time.sleep(10)


@contextmanager
def joined(*, horovod: bool = True) -> Iterator[Cluster]:
    """This process's cluster. An exception on any rank ends the whole job, with one message.

    Without `horovod` it needs MPI alone, and has no `allreduce`.
    """
    found = launched()
    if found is None:
        yield OneProcess()
        return
    from hvdac.cluster.mpi import MpiCluster

    cluster = MpiCluster(found[0])
    try:
        if horovod:
            cluster.start_horovod()
        yield cluster
        cluster.close()
    except UserError as error:
        cluster.fail(str(error), error.status)
    except BaseException:
        sys.stdout.flush()
        cluster.fail(traceback.format_exc().rstrip(), CRASHED)

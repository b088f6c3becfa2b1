"""The cluster of a job under MPI: Horovod does the allreduces, and mpi4py everything else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from hvdac.cluster.watchdog import Watchdog
from hvdac.util.errors import UserError, first_line

T = TypeVar("T")

_DLPACK_CPU = 1


class MpiCluster:
    """A `Cluster` of MPI ranks, with a watchdog that ends the job if one of them fails."""

    def __init__(self, expected_size: int) -> None:
        # A waiting rank would otherwise spin on a core that a working one needs.
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        os.environ.setdefault("OMPI_MCA_orte_execute_quiet", "1")  # we say why we abort
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError, OSError) as error:
            cause = first_line(error)
            raise UserError(
                f"A launcher started this command, but MPI does not load ({cause}). "
                "Run `hvdac doctor`."
            ) from error
        world = MPI.COMM_WORLD
        if world.size != expected_size:
            raise UserError(
                f"A launcher started {expected_size} processes, but MPI has not joined them, and "
                "each would act as rank 0. Start the job with horovodrun, `srun --mpi=pmix`, or "
                "the mpirun of the MPI that `hvdac doctor` names."
            )
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            raise UserError("This MPI lacks MPI_THREAD_MULTIPLE. Load one that is built with it.")
        node = world.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = world.rank, world.size
        self.local_rank, self.local_size = node.rank, node.size
        self._world = world
        self._large = pkl5.Intracomm(world)  # has no limit of 2 GiB, and does not copy arrays
        self._watchdog = Watchdog(world.Dup())
        self._horovod: Any = None
        self.allreduce_seconds = 0.0  # for which this rank has waited

    def start_horovod(self) -> None:
        if self._horovod:
            return
        # Which tensors Horovod fuses depends on timing, and changes the order of the sums.
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        try:
            import horovod.torch as hvd

            # Horovod polls the other ranks once in a cycle of so many ms. A GPU would idle while it
            # waits for the next poll, whereas on CPUs the polling takes time from the step.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "1" if hvd.nccl_built() else "5")
            if not hvd.is_initialized():  # it cannot start twice, so it runs until the process ends
                hvd.init()
        except (ImportError, AttributeError, OSError) as error:
            raise UserError(
                f"A launcher started this command, but Horovod does not work here ({error}). "
                "Run `hvdac install-horovod`."
            ) from error
        self._horovod = hvd

    def allreduce(self, name: str, array: Any) -> Callable[[], None]:
        import torch

        hvd = self._horovod
        tensor = _in_place(name, array)
        if tensor.is_cuda and not hvd.nccl_built():
            raise UserError("This Horovod has no GPU support. Run `hvdac install-horovod --nccl`.")
        # Horovod takes neither bf16 nor gaps in memory. Such a sum is copied back.
        summed = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous()
        handle = hvd.allreduce_async_(summed, name=name, op=hvd.Sum)

        def wait() -> None:
            began = time.perf_counter()
            with self._watchdog.waiting():
                hvd.synchronize(handle)
            self.allreduce_seconds += time.perf_counter() - began
            if summed is not tensor:
                tensor.copy_(summed)

        return wait

    def broadcast(self, value: T) -> T:
        with self._watchdog.waiting():
            received: T = self._large.bcast(value)
        return received

    def allgather(self, value: T) -> list[T]:
        with self._watchdog.waiting():
            return self._world.allgather(value)

    @contextmanager
    def watch(self, seconds: float, message: str | None = None) -> Iterator[None]:
        self._watchdog.allow(seconds, message)
        try:
            yield
        finally:
            self._watchdog.allow(None)

    def close(self) -> None:
        self._world.barrier()
        self._watchdog.stop()

    def fail(self, message: str, status: int) -> NoReturn:
        sys.stdout.flush()
        self._watchdog.fail(message, status)


def _in_place(name: str, array: Any) -> Any:
    """Returns a torch tensor that shares the array's memory, which must be open to writing."""
    import numpy as np
    import torch

    if isinstance(array, torch.Tensor):
        return array.detach()
    try:
        if isinstance(array, np.ndarray):
            view = array
        elif array.__dlpack_device__()[0] == _DLPACK_CPU:
            view = np.from_dlpack(array, copy=False)  # unlike torch, it knows what is read-only
        else:
            return torch.from_dlpack(array)
        if not view.flags.writeable:
            raise ValueError("it is read-only")
        if view.dtype.name == "bfloat16":
            return torch.from_numpy(view.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(view)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The allreduce {name!r} cannot sum this {type(array).__name__} in place ({error}). "
            "Give it a copy from np.array(...), and use that copy afterwards."
        ) from error

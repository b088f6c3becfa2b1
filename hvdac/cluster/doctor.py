"""Examines an installation. Each part is tried in a process of its own, where it may crash."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hvdac.cluster.build import APT_LINE, TOOLS, mpi_version
from hvdac.cluster.gpus import has_gpu
from hvdac.cluster.supervisor import mpirun_flags

_TORCH = """import torch
print(torch.__version__, "with", torch.cuda.device_count(), "GPUs")"""
_GPUS = """from hvdac.cluster.gpus import gpu_problem
print(gpu_problem() or "usable")"""
_DAC = "import dac; print(dac.__version__)"
_MPI4PY = """import mpi4py.MPI
print(mpi4py.__version__, "on", mpi4py.MPI.Get_library_version().split(",")[0].splitlines()[0])"""
_HOROVOD = """import horovod, horovod.torch as hvd
assert hvd.mpi_built(), "it was built without MPI"
print(horovod.__version__, "with MPI and NCCL" if hvd.nccl_built() else "with MPI, for CPUs")"""
_ALLREDUCE = """import torch
from hvdac.cluster.launcher import joined
with joined(horovod=True) as cluster:
    if "{device}" == "cuda":
        torch.cuda.set_device(cluster.local_rank)
    ones = torch.ones(1, device="{device}")
    cluster.allreduce("doctor", ones)()
    assert ones[0] == cluster.size, "the ranks did not meet"
    if cluster.rank == 0:
        print(cluster.size, "ranks summed an array on {device}")"""


class Finding(NamedTuple):
    """The result of one check. It has a `cure` only if something is wrong."""

    part: str
    found: str
    cure: str | None


def examine() -> Iterator[Finding]:
    """Checks each part of the installation in turn."""
    gpu, mpi = has_gpu(), mpi_version()
    torch = _try("torch", _TORCH, "pip install --force-reinstall torch torchaudio")
    if gpu and torch.found.endswith("with 0 GPUs"):
        torch = torch._replace(cure="Install a CUDA build of torch that this driver supports.")
    yield torch
    count = int(found[1]) if (found := re.search(r"with (\d+) GPUs", torch.found)) else 0
    if count:
        usable = _try("GPUs", _GPUS, "Check the driver with `nvidia-smi`.", length=None)
        if usable.found != "usable" and not usable.cure:
            usable, count = Finding("GPUs", "torch cannot use them", usable.found), 0
        yield usable
    yield _try(
        "dac",
        _DAC,
        "Install the torchaudio of exactly your torch's version and index, such as 2.11.0.",
    )
    needed = f"Load your site's modules, or run: {APT_LINE}"
    missing = ", ".join(tool for tool in TOOLS if not shutil.which(tool))
    if missing:
        yield Finding("tools", f"no {missing}", needed)
    else:
        yield Finding("tools", ", ".join(TOOLS), None)
    if not mpi and not shutil.which("srun"):
        yield Finding("MPI", "no mpirun: hvdac runs in one process only", needed)
        return
    yield Finding("MPI", mpi or "no mpirun, so test it with `srun -n 2 hvdac doctor --train`", None)
    mpi4py = _try("mpi4py", _MPI4PY, "pip install --force-reinstall --no-binary mpi4py mpi4py")
    yield mpi4py
    horovod = _try("Horovod", _HOROVOD, "hvdac install-horovod")
    if gpu and horovod.found.endswith("for CPUs"):
        horovod = horovod._replace(cure="hvdac install-horovod --nccl")
    yield horovod
    if mpi and not (mpi4py.cure or horovod.cure):
        cure = "Make mpirun, mpi4py and Horovod use one MPI; then run: hvdac install-horovod"
        mpirun = ["mpirun", *mpirun_flags(), "-np"]
        yield _try("allreduce", _ALLREDUCE.format(device="cpu"), cure, [*mpirun, "2"])
        if count:
            cure = "Run this again with NCCL_DEBUG=INFO, and name a network in NCCL_SOCKET_IFNAME."
            yield _try(
                "NCCL", _ALLREDUCE.format(device="cuda"), cure, [*mpirun, str(min(count, 2))]
            )


def _try(
    part: str, code: str, cure: str, launcher: Sequence[str] = (), length: int | None = 200
) -> Finding:
    command = ["timeout", "120", *launcher, sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    output = done.stderr if done.returncode else done.stdout
    lines = [line for line in output.splitlines() if line.strip("- ")]
    errors = [line for line in lines if "Error" in line]
    found = (errors or lines or [f"it ended with status {done.returncode}"])[-1]
    return Finding(part, found.strip()[:length], cure if done.returncode else None)

"""Chooses a rank's device, precision and threads, and times waits without stalling a GPU."""

import ctypes
import functools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from hvdac.cluster.gpus import gpu_problem
from hvdac.cluster.protocol import Cluster
from hvdac.torchkit.compute import Compute
from hvdac.util import host
from hvdac.util.console import say
from hvdac.util.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_ON_CPUS = "use CPUs: --set device=cpu in training, and --device cpu elsewhere"


def choose_device(cluster: Cluster, kind: str) -> torch.device:
    """Returns this rank's device, for a `kind` of auto, cpu or cuda."""
    if kind not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device is {kind!r}. Give auto, cpu or cuda.")
    problems = cluster.allgather(None if kind == "cpu" else gpu_problem())
    for rank, problem in enumerate(problems):
        if problem:
            raise UserError(f"On rank {rank}: {problem} Or {_ON_CPUS}.")
    have_gpus = cluster.allgather(kind != "cpu" and torch.cuda.is_available())
    if kind != "cuda" and not any(have_gpus):
        return torch.device("cpu")
    if not all(have_gpus):
        raise UserError(
            f"Rank {have_gpus.index(False)} sees no GPU. Run `hvdac doctor` on its node, or "
            f"{_ON_CPUS}."
        )
    # A scheduler may show each rank only its own GPU.
    device = torch.device("cuda", cluster.local_rank % torch.cuda.device_count())
    taken = cluster.allgather(str(torch.cuda.get_device_properties(device).uuid))
    if len(set(taken)) < cluster.size:
        raise UserError(
            f"{cluster.size} ranks share {len(set(taken))} GPUs. Start one rank for each GPU, or "
            f"{_ON_CPUS}."
        )
    return device


def choose_threads(cluster: Cluster, compute: Compute) -> int:
    """Returns the number of CPU threads for this rank."""
    share, asked = _thread_share(cluster), os.environ.get("OMP_NUM_THREADS", "")
    return compute.threads or (int(asked) if asked.isdigit() else share)


def set_up_device(cluster: Cluster, compute: Compute, fixed_shapes: bool = True) -> torch.device:
    """Chooses this rank's device, and sets the process up for it until the workflow ends.

    With `fixed_shapes`, cuDNN benchmarks its algorithms for each shape that it meets.
    """
    host.undo_later(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(choose_threads(cluster, compute))
    host.undo_later(torch.set_rng_state, torch.get_rng_state())
    device = choose_device(cluster, compute.device)
    if device.type == "cpu":
        _keep_freed_memory()
        return device
    host.undo_later(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    if cluster.size == 1:  # a rank that went back to GPU 0 would take memory there
        host.undo_later(torch.cuda.set_device, torch.cuda.current_device())
    torch.cuda.set_device(device)
    # A replay does not count as a use of the plans in it, so validation's would push them out.
    os.environ.setdefault("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", "0")  # which means no limit
    torch.backends.cuda.cufft_plan_cache[device.index].max_size = 1 << 30
    flags = {"deterministic": compute.deterministic}
    flags["benchmark"] = fixed_shapes and not compute.deterministic
    for name, value in flags.items():
        host.undo_later(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        setattr(torch.backends.cudnn, name, value)
    return device


@contextmanager
def cudnn_flag(name: str, value: bool) -> Iterator[None]:
    """Sets one of `torch.backends.cudnn`'s flags within the block."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Turns torch's autocast on for bf16, and off for fp32."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    enabled = dtype != torch.float32
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def seed_torch(random: np.random.Generator, device: torch.device) -> None:
    """Seeds torch's global random numbers, on the CPU and on `device`."""
    seed = int(random.integers(2**63))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns the array in host memory from which it can be copied to `device` asynchronously."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    with torch.cuda.device(device):  # a new thread starts on GPU 0
        return torch.from_numpy(array).pin_memory()


def processor(device: torch.device) -> str:
    """Names the kind of GPU or CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"


def choose_dtype(
    cluster: Cluster, compute: Compute, device: torch.device, models: nn.Module
) -> torch.dtype:
    """`auto` is bf16 only if every rank has it in hardware, since emulation is slow."""
    on_gpu = device.type == "cuda"
    here = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else cpu_has_bf16()
    here |= device.type == "meta"  # which stands in for a GPU
    at_risk = device.type == "cpu" and here and not all(map(_is_safe_in_bf16, models.modules()))
    if at_risk and compute.precision == "bf16" and cluster.local_rank == 0:
        say(
            "Warning: on this CPU, torch computes some strided convolutions wrongly in bf16, and "
            "the model has layers that hvdac cannot guard. Use --precision fp32."
        )
    everywhere = all(cluster.allgather(here and not at_risk))
    use_bf16 = compute.precision == "bf16" or (compute.precision == "auto" and everywhere)
    return torch.bfloat16 if use_bf16 else torch.float32


def _is_safe_in_bf16(layer: nn.Module) -> bool:
    """Tells whether a module is known to avoid the fault that `kernels.convolution` describes.

    A class from elsewhere may call a strided convolution as a function, where nothing can see it.
    """
    if isinstance(layer, nn.modules.conv._ConvNd) and max(layer.stride) > 1:
        return False
    return type(layer).__module__.startswith(("hvdac.", "torch.nn."))


def cpu_has_bf16() -> bool:
    """Tells whether this CPU computes in bf16 in hardware."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu_facts())


def mkl_is_slow() -> bool:
    """torch multiplies matrices with MKL, which oneDNN outruns on AMD's CPUs with AVX-512."""
    return {"AuthenticAMD", "avx512f"} <= _cpu_facts()


@functools.cache
def _cpu_facts() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def _thread_share(cluster: Cluster) -> int:
    """Divides the physical cores that this rank may use among the ranks that may use them."""
    node, cpus = socket.gethostname(), os.sched_getaffinity(0)
    everyone = cluster.allgather((node, cpus))
    sharing = sum(other == node and bool(theirs & cpus) for other, theirs in everyone)
    logical = psutil.cpu_count() or 1
    cores = len(cpus) * (psutil.cpu_count(logical=False) or logical) // logical // sharing
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period // cluster.local_size)
    return max(cores, 1)


def _keep_freed_memory() -> None:
    """Stops glibc from handing large tensors back to the kernel, which would zero them anew."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # The earlier values cannot be read, so these are glibc's defaults.
        host.undo_later(libc.malloc_trim, 0)
        host.undo_later(libc.mallopt, _M_MMAP_MAX, 65536)
        host.undo_later(libc.mallopt, _M_TRIM_THRESHOLD, 128 * 1024)


class Stopwatch:
    """Adds up spans of a device's time. Only `float()` waits for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._events.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began

    def __float__(self) -> float:
        if self._events:
            self._events[-1][1].synchronize()
        return self._seconds + float(sum(a.elapsed_time(b) for a, b in self._events)) / 1000

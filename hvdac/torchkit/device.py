"""Chooses a rank's device, precision and threads, and times waits without stalling a GPU."""

import ctypes
import functools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from hvdac.cluster.protocol import Cluster
from hvdac.tasks.context import Compute
from hvdac.util.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_ON_CPUS = "use CPUs: --set device=cpu in training, and --device cpu elsewhere"


def choose_device(cluster: Cluster, compute: Compute, tuned: bool = True) -> torch.device:
    """Also sets the process up for it. cuDNN is `tuned` anew for every shape that it meets."""
    threads = _thread_share(cluster)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(compute.threads or (int(asked) if asked.isdigit() else threads))
    have_gpus = cluster.allgather(compute.device != "cpu" and torch.cuda.is_available())
    if compute.device != "cuda" and not any(have_gpus):
        _keep_freed_memory()
        return torch.device("cpu")
    if not all(have_gpus):
        raise UserError(
            f"Rank {have_gpus.index(False)} sees no GPU. Run `hvdac doctor` on its node, or "
            f"{_ON_CPUS}."
        )
    # A scheduler may show each rank its own GPU alone.
    device = torch.device("cuda", cluster.local_rank % torch.cuda.device_count())
    taken = cluster.allgather(str(torch.cuda.get_device_properties(device).uuid))
    if len(set(taken)) < cluster.size:
        raise UserError(
            f"{cluster.size} ranks share {len(set(taken))} GPUs. Start one rank a GPU, or "
            f"{_ON_CPUS}."
        )
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = tuned and not compute.deterministic
    torch.backends.cudnn.deterministic = compute.deterministic
    # Convolutions use TF32, as in the stock recipe. The quantizer and spectra, being matrix
    # products, stay in full fp32.
    torch.backends.cudnn.allow_tf32 = True
    return device


def pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """On the host, from where it is copied to `device` without a wait."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    with torch.cuda.device(device):  # a new thread starts on GPU 0
        return torch.from_numpy(array).pin_memory()


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"


def choose_dtype(cluster: Cluster, compute: Compute, device: torch.device) -> torch.dtype:
    """`auto` is bf16 if every rank has it in hardware: emulated, it is slower than fp32."""
    on_gpu = device.type == "cuda"
    here = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else cpu_has_bf16()
    everywhere = all(cluster.allgather(here))
    use_bf16 = compute.precision == "bf16" or (compute.precision == "auto" and everywhere)
    return torch.bfloat16 if use_bf16 else torch.float32


def cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu_facts())


def mkl_is_slow() -> bool:
    """torch multiplies matrices with MKL, which oneDNN outruns on AMD's CPUs with AVX-512."""
    return {"AuthenticAMD", "avx512f"} <= _cpu_facts()


@functools.cache
def _cpu_facts() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def _thread_share(cluster: Cluster) -> int:
    """The physical cores that this rank may use, split with the ranks that may use them too."""
    host, cpus = socket.gethostname(), os.sched_getaffinity(0)
    sharing = sum(h == host and bool(c & cpus) for h, c in cluster.allgather((host, cpus)))
    logical = psutil.cpu_count() or 1
    cores = len(cpus) * (psutil.cpu_count(logical=False) or logical) // logical // sharing
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period // cluster.local_size)
    return max(cores, 1)


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, which must then zero it page by page."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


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

"""Times the real trainer beside the stock classes, on the same ranks and the same batches."""

import json
import multiprocessing
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from hvdac.cluster.protocol import on_rank_zero
from hvdac.config.loading import Config, load_config
from hvdac.engine.metrics import peak_gib
from hvdac.engine.run import METRICS
from hvdac.engine.schedule import Schedule
from hvdac.engine.trainer import Trainer
from hvdac.runs.plan import check_batch, make_context
from hvdac.tasks.codec.batches import Batches
from hvdac.tasks.codec.config import Codebooks, CodecConfig, Phases
from hvdac.tasks.codec.task import CodecTask
from hvdac.tasks.context import Context
from hvdac.torchkit.compute import explaining_out_of_memory
from hvdac.torchkit.device import choose_device, choose_threads, processor
from hvdac.util.console import say
from hvdac.util.errors import UserError, is_out_of_memory
from hvdac.workflows.benchmarking.inputs import with_inputs
from hvdac.workflows.benchmarking.reference import owner_of
from hvdac.workflows.benchmarking.stock import StockStep
from hvdac.workflows.common import workflow

GPU_BATCH = 9  # examples for each rank: the paper's batch of 72 on 8 GPUs
_CPU_BATCH = 4
_WARM_UP = 3  # steps that pay for TorchScript's profiling, cuDNN's tuning and fresh memory


def benchmark(
    name: str,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    store: Path | None,
    init: str | None,
    timed: int,
    baselines: Sequence[str],
) -> dict[str, Any]:
    """Returns the time and peak memory of `timed` steps, for hvdac and for each baseline."""
    with workflow(horovod=True) as cluster, tempfile.TemporaryDirectory() as scratch:
        config = load_config(name, overrides, **settings)
        check_comparable(config, bool(baselines))
        # Not yet set up: a CUDA context here would take memory from the baselines' processes.
        device = choose_device(cluster, config.compute.device)
        batch_size = (GPU_BATCH if device.type == "cuda" else _CPU_BATCH) * cluster.size
        config = load_config(name, [f"batch_size={batch_size}", *overrides], **settings)
        folder = Path(scratch)
        with with_inputs(config, store, init, folder, cluster) as (config, start, opened):
            check_batch(config, cluster.size)
            context = make_context(cluster, config, [opened], None)
            stock = {kind: time_stock(config, context, device, timed, kind) for kind in baselines}
            with explaining_out_of_memory(config.compute.micro_batch or len(context.positions(0))):
                own = timed_settings(config.settings, bool(baselines))
                task = config.planner.build(config.task_class, own, context, start)
                ours = _time_hvdac(task, device, timed, folder / "run")
        threads = torch.get_num_threads()
    for figures in stock.values():
        if figures["fits"]:
            figures["speedup"] = figures["step_seconds"] / ours["step_seconds"]
            figures["memory_ratio"] = ours["peak_gib"] / figures["peak_gib"]
    return {
        "device": processor(device),
        "ranks": cluster.size,
        "threads": threads,
        "batch_size": context.batch_size,
        "hvdac": ours,
        "baselines": stock,
    }


def check_comparable(config: Config, with_stock: bool) -> None:
    """Refuses a config whose step cannot be taken by each side."""
    if not issubclass(config.task_class, CodecTask):
        raise UserError(f"The task {config.task} trains no codec. Give a codec's config.")
    settings, paper = config.settings, CodecConfig()
    has_owner = settings.model["type"] == "dac" or owner_of(settings.codec_part().config)
    has_other_parts = (
        not has_owner
        or settings.discriminator.keys() != paper.discriminator.keys()
        or settings.loss_parts() != paper.loss_parts()
        or settings.from_codes.track
    )
    if with_stock and has_other_parts:
        raise UserError(
            "No other package can take this config's step, which has a codec, discriminator or "
            "loss of another kind. Add --baseline none to time hvdac alone."
        )


def timed_settings(settings: CodecConfig, with_stock: bool) -> CodecConfig:
    """Returns the config's last phase, without the options that the stock classes lack."""
    phases = Phases(0 if with_stock or settings.is_adversarial() else None, discriminator=0)
    try:
        return replace(settings, phases=phases, codebooks=Codebooks(), average=None, freeze=())
    except ValueError as error:
        raise UserError("The baseline takes an adversarial step. Give a discriminator.") from error


def _time_hvdac(task: CodecTask, device: torch.device, timed: int, run: Path) -> dict[str, Any]:
    context = task.context
    schedule = Schedule(steps=_WARM_UP + timed, log_every=1, keep=1, save_minutes=1e6)
    Trainer(task, run, schedule, cluster=context.cluster).run()
    text = on_rank_zero(context.cluster, lambda: (run / METRICS).read_text())
    lines = [json.loads(line) for line in text.splitlines()[-timed:]]
    figures = {
        f"{part}_seconds": statistics.median(line[f"time/{part}"] for line in lines)
        for part in ("step", "data", "compute", "communication")
    }
    precision = "fp32" if task.options.dtype == torch.float32 else "bf16"
    return figures | {
        "peak_gib": _peak(device),
        "precision": precision,
        "fast_step": task.runner.is_fast,
    }


def time_stock(
    config: Config, context: Context, device: torch.device, timed: int, kind: str
) -> dict[str, Any]:
    """Times a baseline in a process of its own, so that neither side inherits the other's heap."""
    cluster = context.cluster
    if cluster.rank == 0:
        say(f"Timing the baseline: {kind}...")
    with torch.device("meta"):
        source = Batches(config.settings, config.settings.codec_part().build(), context)
    host_batches = (source.read(step, torch.device("cpu")) for step in range(_WARM_UP + timed))
    batches = [source.finish(batch)["audio"].numpy() for batch in host_batches]
    hosts = cluster.allgather(socket.gethostname())
    host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
    rendezvous = None
    if cluster.size > 1 and cluster.rank == 0:
        rendezvous = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    place = (
        host,
        cluster.broadcast(rendezvous.port if rendezvous else 0),
        cluster.rank,
        cluster.size,
    )
    spawn = multiprocessing.get_context("spawn")
    # The stock classes warn as they are imported, and at every step.
    with ProcessPoolExecutor(1, spawn, warnings.simplefilter, ("ignore",)) as child:
        threads = choose_threads(cluster, config.compute)
        job = child.submit(_run_stock, config.settings, batches, device, threads, kind, place)
        error = job.exception()
    # A process that the kernel has killed was most likely out of memory too.
    is_too_large = error and (is_out_of_memory(error) or isinstance(error, BrokenProcessPool))
    if any(cluster.allgather(is_too_large)):
        return {"fits": False}
    seconds, peak = job.result()
    mean_seconds = statistics.mean(cluster.allgather(seconds))
    return {"fits": True, "step_seconds": mean_seconds, "peak_gib": peak}


def _run_stock(
    settings: CodecConfig,
    batches: Sequence[np.ndarray],
    device: torch.device,
    threads: int,
    kind: str,
    place: tuple[str, int, int, int],
) -> tuple[float, float]:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    update = StockStep(settings, device, bf16=kind == "autocast")
    models = [update.generator, update.gan.discriminator]
    host, port, rank, size = place
    if size > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        rendezvous = torch.distributed.TCPStore(host, port)
        torch.distributed.init_process_group(backend, store=rendezvous, rank=rank, world_size=size)
        models = [DistributedDataParallel(model) for model in models]
    if kind == "compile":
        models = [torch.compile(model) for model in models]
    update.generator, update.gan.discriminator = models
    times: list[float] = []
    for batch in batches:
        if len(times) == _WARM_UP and device.type == "cuda":
            torch.cuda.empty_cache()  # cuDNN's tuning is over
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        float(update(torch.from_numpy(batch).to(device))["loss"])  # reading it waits for a GPU
        times.append(time.perf_counter() - began)
    if size > 1:
        torch.distributed.destroy_process_group()
    return statistics.median(times[_WARM_UP:]), _peak(device)


def _peak(device: torch.device) -> float:
    """Returns the peak in GiB. A GPU's is of reserved memory, which counts the graphs' pool."""
    return torch.cuda.max_memory_reserved() / 2**30 if device.type == "cuda" else peak_gib()

"""`hvdac doctor --train`: real training steps on this machine's device, checked in four ways."""

import faulthandler
import platform
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from hvdac import __version__
from hvdac.cluster import gpus
from hvdac.cluster.doctor import Finding
from hvdac.cluster.protocol import Cluster, OneProcess, on_rank_zero
from hvdac.config.loading import load_config
from hvdac.engine import checkpoints
from hvdac.engine.metrics import gather
from hvdac.engine.schedule import Schedule
from hvdac.engine.trainer import Trainer
from hvdac.runs.plan import make_context
from hvdac.store.store import Store
from hvdac.tasks.codec.task import CodecTask
from hvdac.torchkit.allreduce import check_allreduce
from hvdac.torchkit.compute import Compute
from hvdac.torchkit.device import processor, set_up_device
from hvdac.torchkit.settings import default_settings
from hvdac.torchkit.step.runner import StepRunner
from hvdac.util.errors import UserError, summary
from hvdac.workflows.benchmarking.inputs import noise_store
from hvdac.workflows.benchmarking.timing import GPU_BATCH
from hvdac.workflows.common import workflow

# `tiny` with both kinds of discriminator from its first step, on short excerpts of whole frames.
_SMALL = [
    "model={encoder_rates: [2, 4, 4], decoder_rates: [4, 4, 2]}",
    "discriminator={periods: [3], fft_sizes: [256]}",
    "data.seconds=0.128",
    "phases.reconstruction=0",
    "optimizer={learning_rate: 1.0e-4, warmup: 0}",
]
_PLAIN = ["fast_step=false", "compile=false"]
_STEPS = 3
_SECONDS = 1200  # that one check may take, with its compiling and tuning
_REPORT = "Please report this, with all of this output."


def examine_training() -> Iterator[Finding]:
    """Yields the same findings on every rank."""
    with workflow(horovod=True) as cluster, tempfile.TemporaryDirectory() as scratch:
        try:
            device = set_up_device(cluster, Compute())
        except UserError as error:
            yield Finding("device", "it cannot be used", str(error))
            return
        yield from _describe(cluster, device)
        trial = _Trial(cluster, device, Path(scratch))
        checks: dict[str, Callable[[], tuple[str, bool]]] = {
            "stock step": trial.against_stock,
            "resume": trial.save_and_resume,
            "fast step": trial.fast_step,
        }
        if cluster.size > 1:  # alone, `hvdac doctor` starts ranks of its own for this
            checks = {"allreduce": trial.allreduce} | checks
        for name, check in checks.items():
            with _quiet_and_limited():
                results = cluster.allgather(_attempt(check, cluster))
            failures = [
                f"rank {i}: {text}" for i, (text, passed) in enumerate(results) if not passed
            ]
            yield (
                Finding(name, failures[0], _REPORT)
                if failures
                else Finding(name, results[0][0], None)
            )


@contextmanager
def _quiet_and_limited() -> Iterator[None]:
    """Hides the runs' own logs. A block that hangs ends the process, with each thread's stack."""
    faulthandler.dump_traceback_later(_SECONDS, exit=True, file=2)
    try:
        with redirect_stderr(StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _attempt(check: Callable[[], tuple[str, bool]], cluster: Cluster) -> tuple[str, bool]:
    try:
        return check()
    except Exception as error:
        if cluster.size > 1:  # the other ranks may be waiting for this one, so the job must end
            raise
        return summary(error), False


def _describe(cluster: Cluster, device: torch.device) -> Iterator[Finding]:
    versions = f"{__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    own = processor(device)
    if device.type == "cuda":
        capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
        own += f", compute capability {capability}, driver {gpus.driver_version()}"
        versions += f", cuDNN {torch.backends.cudnn.version()}"
    yield Finding("hvdac", versions, None)
    ranks = cluster.allgather((socket.gethostname(), own))
    nodes, kinds = (dict.fromkeys(column) for column in zip(*ranks, strict=True))
    yield Finding("device", f"{'; '.join(kinds)} (ranks: {len(ranks)}, nodes: {len(nodes)})", None)


@dataclass
class _Trial:
    """Each check returns what it found, and whether that is right."""

    cluster: Cluster
    device: torch.device
    folder: Path

    def task(
        self, preset: str, overrides: list[str], cluster: Cluster, examples: int = 2, **values: Any
    ) -> CodecTask:
        config = load_config(preset, overrides, batch_size=examples * cluster.size, **values)
        rate = config.settings.model["sample_rate"]
        store = Store(noise_store(Path(tempfile.mkdtemp(dir=self.folder)), rate))
        return CodecTask(config.settings, make_context(cluster, config, [store], None))

    def allreduce(self) -> tuple[str, bool]:
        check_allreduce(self.cluster, self.device)
        values = torch.full([16 << 20], self.cluster.rank + 1.0, device=self.device)
        began = time.perf_counter()
        self.cluster.allreduce("doctor", values)()
        is_right = bool((values == sum(range(1, self.cluster.size + 1))).all())
        milliseconds = 1000 * (time.perf_counter() - began)
        return f"64 MiB on {self.device.type} took {milliseconds:.0f} ms", is_right

    def against_stock(self) -> tuple[str, bool]:
        """Compares one plain fp32 step of this rank alone with the `dac` package's."""
        from hvdac.workflows.benchmarking.stock import StockStep

        alone = OneProcess()
        alone.local_rank = self.cluster.local_rank  # which chooses the GPU
        task = self.task("tiny", _SMALL + _PLAIN, alone, precision="fp32", quantizer_dropout=0)
        stock, batch = StockStep(task.config, self.device), task.batch(0)
        pairs = [(task.generator, stock.generator), (task.discriminator, stock.gan.discriminator)]
        for ours, theirs in pairs:
            theirs.load_state_dict(ours.state_dict())
        with default_settings(tf32=False):
            found = gather(alone, task.train_batch(0, batch))[0]
            wanted = stock(task.finished_audio(batch).to(self.device))
        losses = max(abs(found[k] / float(v) - 1) for k, v in wanted.items())
        # The package's last pass adds to the discriminator's gradients, so moments are compared.
        state, errors = task.tensors(), []
        for (name, optimizer), (_, model) in zip(stock.optimizers.items(), pairs, strict=True):
            moments = [
                (state[f"{name}_adamw/mean/{key}"], optimizer.state[parameter]["exp_avg"])
                for key, parameter in model.named_parameters()
            ]
            own, right = (torch.cat([x.flatten() for x in xs]) for xs in zip(*moments, strict=True))
            errors.append(float((own - right).norm() / right.norm()))
        text = f"losses within {losses:.0e} of the dac package's, gradients {max(errors):.0e}"
        return text, losses < 5e-3 and all(error < 5e-2 for error in errors)

    def save_and_resume(self) -> tuple[str, bool]:
        def train(out: str, steps: int) -> CodecTask:
            task = self.task("tiny", _SMALL + _PLAIN, self.cluster)
            Trainer(task, self.folder / out, Schedule(steps=steps), cluster=self.cluster).run()
            return task

        stopped, resumed = train("run", 2), train("run", 2)
        is_restored = checkpoints.digest(resumed.state()) == checkpoints.digest(stopped.state())
        error = abs(self._loss(resumed, 2) / self._loss(stopped, 2) - 1)
        saved = on_rank_zero(self.cluster, lambda: checkpoints.peek(self.folder / "run"))
        text = f"the restored state {'equals' if is_restored else 'differs from'} the saved one"
        noise = 0.03 if self.device.type == "cuda" else 0  # a GPU's sums vary from run to run
        is_right = is_restored and error <= noise and bool(saved and saved.step == 2)
        return f"{text}, and the next loss is within {error:.0e}", is_right

    def fast_step(self) -> tuple[str, bool]:
        """Trains as `hvdac train` would, so that the fast step meets its check, and times it."""
        on_gpu, cluster = self.device.type == "cuda", self.cluster
        if on_gpu:
            name, task = "dac-44khz", self.task("dac-44khz", [], cluster, GPU_BATCH)
        else:  # a CPU checks a recording of the step, which cannot hold compiled kernels
            name, task = "a small DAC", self.task("tiny", _SMALL + _PLAIN, cluster)
            arguments = task, task.allreduces, self.device
            task.runner = StepRunner(*arguments, "auto", graphs=True, fused=False)
        seconds = []
        for step in range(2 + _STEPS):
            batch, began = task.batch(step), time.perf_counter()
            gather(cluster, task.train_batch(step, batch))  # reading waits for the device
            seconds.append(time.perf_counter() - began)
        if task.runner.problem:
            return task.runner.problem, False
        if len(set(cluster.allgather(checkpoints.digest(task.state())))) > 1:
            return "the ranks' weights differ after it", False
        return (
            f"it passed its check, and {name} takes {statistics.median(seconds[2:]):.3f} s for "
            f"each step, with {len(batch['audio'])} examples on each rank"
        ), True

    def _loss(self, task: CodecTask, step: int) -> float:
        return gather(self.cluster, task.train_batch(step, task.batch(step)))[0]["loss"]

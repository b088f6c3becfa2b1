"""Counts the launches, host dispatches, bytes and FLOP of a GPU's step, with no GPU."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import Config, load_config
from hvdac.store.store import Store
from hvdac.tasks.codec.task import CodecTask
from hvdac.tasks.context import Context
from hvdac.tasks.planner import Start
from hvdac.torchkit.kernels.compiled import Kernel
from hvdac.torchkit.step.replay import Replay
from hvdac.util.errors import UserError
from hvdac.workflows.benchmarking.counting import WorkCounter
from hvdac.workflows.benchmarking.inputs import with_inputs
from hvdac.workflows.benchmarking.stock import StockStep
from hvdac.workflows.benchmarking.timing import GPU_BATCH, check_comparable, timed_settings
from hvdac.workflows.common import workflow

_META = torch.device("meta")


class OneOfTwoNodes(OneProcess):
    """A rank on a slow link, whose host has the most work: each of its buckets cuts a graph."""

    size = 2


class Uncaptured:
    """Shows where a capture would be cut, and keeps nothing."""

    def running(self) -> Any:
        return WorkCounter()  # for the kernels that the meta device lacks

    def begin(self) -> None:
        pass

    def end(self) -> Callable[[], None]:
        return lambda: None


def count(
    name: str,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    store: Path | None,
    init: str | None,
    with_stock: bool,
) -> dict[str, Any]:
    """Returns the counts of one rank's step: stock in fp32, and hvdac's plain and fast steps."""
    with workflow(), tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        config = load_config(name, [f"batch_size={GPU_BATCH}", *overrides], **settings)
        check_comparable(config, with_stock)
        with with_inputs(config, store, init, Path(scratch), OneProcess()) as (
            config,
            start,
            opened,
        ):
            if config.settings.from_codes.track and ":" in config.settings.model["type"]:
                raise UserError(
                    "The step of this decoder reads from the device, so it is neither replayed nor "
                    "counted. Leave --count out, to time it."
                )
            task = task_on_meta(config, opened, start, with_stock)
            batch = task.batch(0)
        steps = {"stock": _count_stock(config, batch["audio"])} if with_stock else {}
        steps |= _count_hvdac(task, batch)
    precision = "fp32" if task.options.dtype == torch.float32 else "bf16"
    return {"batch_size": config.stream.batch_size, "precision": precision, "steps": steps}


def task_on_meta(
    config: Config, store: Store, start: Start | None = None, with_stock: bool = True
) -> CodecTask:
    """Builds the config's task on the meta device, where it takes the paths of a GPU."""
    context = Context(
        cluster=OneOfTwoNodes(),
        train=[store],
        batch_size=2 * config.stream.batch_size,
        compute=dataclasses.replace(config.compute, fast_step=False),
    )
    return CodecTask(timed_settings(config.settings, with_stock), context, start, _META)


def _count_hvdac(task: CodecTask, batch: dict[str, Tensor]) -> dict[str, dict[str, int]]:
    def one_step() -> dict[str, int]:
        counter = WorkCounter()

        def call(kernel: Kernel[Any], compiled: bool, *tensors: Tensor) -> Any:
            if compiled:
                return counter.as_one_launch("compiled", kernel.eager, *tensors)
            return kernel.eager(*tensors)

        with mock.patch.object(Kernel, "__call__", call), counter:
            task.train_batch(1, batch)
        return counter.totals()

    one_step()  # fills the caches of windows and filters
    plain = one_step()
    task.use_fused_kernels(task.context.compute.compile)
    one_step()  # makes the tables of weights
    fast = one_step()
    # Once it is captured, the host starts each graph and allreduce, and does the rest as before.
    [(phase, eager)] = task.runner.prepared.items()
    replay = Replay(eager, task.allreduces, Uncaptured())
    calls = len(replay.actions)
    replay.actions, task.runner.prepared[phase] = [], replay
    return {
        "plain": plain,
        "fast": fast | {"host_dispatches": calls + one_step()["host_dispatches"]},
    }


def _count_stock(config: Config, audio: Tensor) -> dict[str, int]:
    # torch would use `foreach` kernels for the optimizers and the clipping on a GPU.
    on_meta_too = mock.patch(
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices", return_value=["meta"]
    )
    with warnings.catch_warnings(), on_meta_too:
        warnings.simplefilter("ignore")
        step, counter = StockStep(config.settings, _META), WorkCounter()
        for optimizer in step.optimizers.values():
            optimizer.param_groups[0]["foreach"] = True
        with WorkCounter():  # the first step also makes the optimizers' state
            step(audio.to(_META))
        with counter:
            step(audio.to(_META))
    return counter.totals()

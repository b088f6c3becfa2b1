"""Runs a task's step in its fastest form that is shown to be right on this machine.

The *plain* step launches each kernel from Python. The *fast* step uses the fused kernels, and is
replayed as CUDA graphs. It is checked before the first update of each phase.
"""

import functools
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

import torch

from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.step.check import Check, Mismatch, Run, StaticStep, Tensors
from hvdac.torchkit.step.replay import CaptureError, CudaCapture, RecordedCapture, Replay, on_stream
from hvdac.util.console import say
from hvdac.util.errors import UserError, summary


class StepRunner:
    """Copies each batch into fixed buffers, and runs the plain or the fast step on them."""

    def __init__(
        self,
        step: StaticStep,
        allreduces: Allreduces,
        device: torch.device,
        fast_step: Literal["auto"] | bool,
        *,
        graphs: bool,
        fused: bool,
    ) -> None:
        """The fast step uses `graphs`, `fused` kernels, or both. "auto" means after a check."""
        self._step, self._allreduces, self._device = step, allreduces, device
        self._checks, self.graphs, self.fused = fast_step == "auto", graphs, fused
        self.is_fast = bool(fast_step) and (graphs or fused)
        self.problem: str | None = None  # why the fast step was given up
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._inputs: Tensors = {}
        self.prepared: dict[Hashable, Run] = {}  # the step, by its phase
        if self.is_fast and graphs:
            allreduces.choose_overlap()

    def __call__(
        self, number: int, batch: Tensors, phase: Hashable, alternate: Hashable = None
    ) -> Tensors:
        """Takes step `number`. The tensors that it returns may be overwritten by the next one.

        If the step takes turns between `phase` and an `alternate`, both stay prepared.
        """
        if not self._inputs:
            self._inputs = {k: v.to(self._device, copy=True) for k, v in batch.items()}
        is_new_phase = phase not in self.prepared
        if is_new_phase:
            if alternate not in self.prepared:
                # Together, since a graph that goes frees the cuBLAS workspace that the others use.
                self.prepared.clear()
            self.prepared[phase] = self._prepare(phase, number)
        for name, buffer in self._inputs.items():
            buffer.copy_(batch[name], non_blocking=True)
        self._step.set_step(number)
        outputs = self.prepared[phase]()
        if is_new_phase and not isinstance(self.prepared[phase], Replay):
            self._forget_tuning_memory()
        return outputs

    def _prepare(self, phase: Hashable, number: int) -> Run:
        """Returns the fast step if it is right on every rank, and otherwise the plain one."""
        plain = functools.partial(self._step.run, self._inputs, phase)
        if not self.is_fast:
            return plain
        check, problem = Check(self._step, self._inputs, phase, number), None
        try:
            with self._allreduces.local():
                fast = self._fast(plain, check, number)
        except Exception as error:  # Triton, CUDA and the user's modules share no type of error
            if not self._checks or isinstance(error, CaptureError | UserError):
                raise
            failure = f"the fast step failed ({summary(error)})"
            problem = str(error) if isinstance(error, Mismatch) else failure
        check.restore()
        problems = self._allreduces.cluster.allgather(problem)
        if not any(problems):
            return fast
        rank = next(rank for rank, one in enumerate(problems) if one)
        self.is_fast, self.problem = False, f"On rank {rank}, {problems[rank]}"
        self.prepared.clear()
        self._step.use_fused_kernels(False)
        say(
            f"WARNING: rank {self._allreduces.cluster.rank} is using the plain step, which is "
            f"slower. {self.problem}. Please report this, with the output of `hvdac doctor "
            "--train`. --set fast_step=false skips the check."
        )
        return plain

    def _fast(self, eager: Run, check: Check, number: int) -> Run:
        """Warms the fast step up, captures it and checks it. It may leave the state changed."""
        with self._as_in_a_capture():
            if self._checks:
                check.wiring(self.fused)
            self._step.use_fused_kernels(self.fused)
            self._step.set_step(number)
            eager()  # compiles and tunes the kernels
            if self.graphs and self._stream:
                _without_reading(eager)
            check.restore()
            if self._checks and self.fused:
                check.kernels()
            if self._checks and self.graphs:
                check.before_capture()
        self._forget_tuning_memory()
        if not self.graphs:
            return eager
        capture = CudaCapture(self._stream) if self._stream else RecordedCapture()
        replay = Replay(eager, self._allreduces, capture)
        if self._checks:
            check.restore()
            check.replay(replay)
        return replay

    @contextmanager
    def _as_in_a_capture(self) -> Iterator[None]:
        """Runs the block on the capture's stream and thread.

        cuBLAS and cuDNN keep workspaces and tuning results for each thread and stream. An autograd
        node also keeps the stream that it was made on, and some outlive their step, as with
        `torch.nn.utils.weight_norm`. So every step before a capture must be within this.
        """
        stream = on_stream(self._stream) if self._stream else nullcontext()
        with stream, torch.autograd.set_multithreading_enabled(False):
            yield

    def _forget_tuning_memory(self) -> None:
        """Resets the peak memory, since cuDNN tries algorithms that fill the GPU."""
        if self._stream:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)


def _without_reading(run: Run) -> None:
    """Fails if the step reads from the GPU. Failing within a capture could leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)

"""Runs a task's step in its fastest form that is shown to be right on this machine.

The *plain* step launches each kernel from Python. The *fast* step uses the fused kernels, and is
replayed as CUDA graphs. Before the first update of each phase, the two are compared.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.replay import Capture, CudaCapture, RecordedCapture, Replay, on_stream
from hvdac.util.console import say

Tensors = dict[str, Tensor]

# The fast step may differ from the plain one by this share, plus so many times what the plain one
# differs from itself when its input changes by one rounding error.
_TOLERANCE, _TIMES_ROUNDING = 0.02, 4
_ROUNDING = 2**-9  # of bf16; TF32's is a little smaller


class StaticStep(Protocol):
    """A step that reads only its inputs and its own tensors, and never reads from the device."""

    def run(self, inputs: Tensors, phase: Any) -> Tensors:
        """Takes one step of the form that `phase` selects, and returns scalars to log."""

    def reseed(self) -> None:
        """Sets torch's random numbers to those of this step."""

    def use_fused_kernels(self, fused: bool) -> None: ...

    def tensors(self) -> Tensors:
        """Returns all that a step changes."""

    def gradients(self, phase: Any) -> Tensors:
        """Returns the last step's gradients on the host, with one tensor for each kind."""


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
        self._phase: Hashable = None
        self.run: Callable[[], Tensors] | None = None

    def __call__(self, batch: Tensors, phase: Hashable) -> Tensors:
        """Takes one step. The tensors that it returns may be overwritten by the next one."""
        if not self._inputs:
            self._inputs = {k: torch.empty_like(v, device=self._device) for k, v in batch.items()}
        for name, buffer in self._inputs.items():
            buffer.copy_(batch[name], non_blocking=True)
        is_new_phase = self.run is None or phase != self._phase
        if is_new_phase:
            self._begin(phase)
        assert self.run
        self._step.reseed()
        outputs = self.run()
        if is_new_phase and not isinstance(self.run, Replay):
            self._forget_tuning_memory()
        return outputs

    def make_capture(self) -> Capture:
        return CudaCapture(self._stream) if self._stream else RecordedCapture()

    def _begin(self, phase: Hashable) -> None:
        self._phase = phase
        # This also frees the graphs of the phase before.
        self.run = plain = functools.partial(self._step.run, self._inputs, phase)
        if not self.is_fast:
            return
        with self._allreduces.local():
            fast, problem = self._try_fast(plain)
        problems = self._allreduces.cluster.allgather(problem)
        if not any(problems):
            self.run = fast
            return
        rank = next(rank for rank, one in enumerate(problems) if one)
        self.is_fast, self.problem = False, f"On rank {rank}, {problems[rank]}"
        self._step.use_fused_kernels(False)
        say(
            f"WARNING: rank {self._allreduces.cluster.rank} is using the plain step, which is "
            f"slower. {self.problem}. Please report this, with the output of `hvdac doctor "
            "--train`. --set fast_step=false skips the check."
        )

    def _try_fast(self, eager: Callable[[], Tensors]) -> tuple[Callable[[], Tensors], str | None]:
        """Prepares the fast step, and returns it with anything that is wrong with it."""
        saved = {
            name: one.detach().to("cpu", copy=True) for name, one in self._step.tensors().items()
        }

        def restore() -> None:
            for name, tensor in self._step.tensors().items():
                tensor.detach().copy_(saved[name])

        def trial(run: Callable[[], Tensors]) -> Tensors:
            self._step.reseed()
            found = {k: v.to("cpu", copy=True) for k, v in run().items() if k.startswith("loss")}
            found |= self._step.gradients(self._phase)
            restore()
            return found

        if self._checks:
            self._step.use_fused_kernels(False)
            plain, rounded = trial(eager), trial(functools.partial(self._with_rounding, eager))
        try:
            self._step.use_fused_kernels(self.fused)
            with self._as_in_a_capture():
                trial(eager)  # compiles and tunes the kernels
                if self.graphs and self._stream:
                    trial(functools.partial(_without_reading, eager))
            self._forget_tuning_memory()
            fast = Replay(eager, self._allreduces, self.make_capture()) if self.graphs else eager
            restore()
            return fast, _difference(trial(fast), plain, rounded) if self._checks else None
        except Exception as error:  # Triton, CUDA and the user's modules share no type of error
            if not self._checks:
                raise
            restore()
            cause = str(error).strip().partition("\n")[0][:300]
            return eager, f"the fast step failed ({type(error).__name__}: {cause})"

    def _with_rounding(self, run: Callable[[], Tensors]) -> Tensors:
        exact = {name: one.clone() for name, one in self._inputs.items() if one.is_floating_point()}
        for name in exact:
            self._inputs[name].mul_(1 + _ROUNDING)
        outputs = run()
        for name, values in exact.items():
            self._inputs[name].copy_(values)
        return outputs

    @contextmanager
    def _as_in_a_capture(self) -> Iterator[None]:
        """cuBLAS and cuDNN keep workspaces and tuning results for each thread and stream."""
        stream = on_stream(self._stream) if self._stream else nullcontext()
        with stream, torch.autograd.set_multithreading_enabled(False):
            yield

    def _forget_tuning_memory(self) -> None:
        """cuDNN tries algorithms that fill the GPU, which would hide the step's own peak."""
        if self._stream:
            torch.cuda.reset_peak_memory_stats(self._device)


def _without_reading(run: Callable[[], Tensors]) -> Tensors:
    """Fails if the step reads from the GPU. Failing within a capture could leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run()
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _difference(fast: Tensors, plain: Tensors, rounded: Tensors) -> str | None:
    """Names the first loss or kind of gradient in which the fast step is too far from the plain."""
    for name, wanted in plain.items():
        size = wanted.norm()
        error, rounding = ((other[name] - wanted).norm() for other in (fast, rounded))
        # A batch whose plain step is not finite is skipped anyway, and shows nothing.
        if size.isfinite() and not error <= _TOLERANCE * size + _TIMES_ROUNDING * rounding:
            return f"the fast step's {name} differs from the plain step's by {error / size:.1%}"
    return None

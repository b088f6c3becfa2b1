"""Runs a task's step in its fastest form that is shown to be right on this machine.

The *plain* step launches each kernel from Python. The *fast* step uses the fused kernels, and is
replayed as CUDA graphs. Before the first update of each phase, the two are compared.
"""

import functools
import itertools
import statistics
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.replay import Capture, CudaCapture, RecordedCapture, Replay, on_stream
from hvdac.util.console import say
from hvdac.util.errors import first_line

Tensors = dict[str, Tensor]
Run = Callable[[], Tensors]

# The fast step may differ from the plain one by this share, plus so many times what the plain one
# differs from itself when each sample of its input changes by one rounding error.
_TOLERANCE, _TIMES_ROUNDING = 0.02, 4
_MOST = 0.5  # the share that is never allowed to be exceeded, however noisy the plain step is
_ROUNDING = 2**-9  # of bf16; TF32's is a little smaller
# Rounding may flip a quantizer's code, which moves the gradients far more than it otherwise does.
# So the steps are compared on several variants of the batch, of which the first is the batch.
_VARIANTS = 3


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
        self._is_undecided = False  # whether the check is waiting for a batch that is finite
        self.run: Run | None = None
        self._waiting: dict[Hashable, Run] = {}  # the form that takes turns with the present one

    def __call__(self, batch: Tensors, phase: Hashable, alternate: Hashable = None) -> Tensors:
        """Takes one step. The tensors that it returns may be overwritten by the next one.

        If the step takes turns between `phase` and an `alternate`, both stay prepared.
        """
        if not self._inputs:
            self._inputs = {k: torch.empty_like(v, device=self._device) for k, v in batch.items()}
        for name, buffer in self._inputs.items():
            buffer.copy_(batch[name], non_blocking=True)
        is_new_phase = False
        if self.run is None or phase != self._phase or self._is_undecided:
            prepared, self._waiting = self._waiting.get(phase), {}
            if self.run and self._phase == alternate and not self._is_undecided:
                self._waiting = {alternate: self.run}
            self._phase, self.run, is_new_phase = phase, prepared, prepared is None
            self._is_undecided = False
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
        self.run = plain = functools.partial(self._step.run, self._inputs, phase)
        if not self.is_fast:
            return
        with self._allreduces.local():
            fast, problem = self._try_fast(plain)
        problems, lacking = zip(
            *self._allreduces.cluster.allgather((problem, fast is None)), strict=True
        )
        self._is_undecided = any(lacking) and not any(problems)
        if self._is_undecided:
            self._step.use_fused_kernels(False)
            return
        if not any(problems):
            self.run = fast
            return
        rank = next(rank for rank, one in enumerate(problems) if one)
        self.is_fast, self.problem, self._waiting = False, f"On rank {rank}, {problems[rank]}", {}
        self._step.use_fused_kernels(False)
        say(
            f"WARNING: rank {self._allreduces.cluster.rank} is using the plain step, which is "
            f"slower. {self.problem}. Please report this, with the output of `hvdac doctor "
            "--train`. --set fast_step=false skips the check."
        )

    def _try_fast(self, eager: Run) -> tuple[Run | None, str | None]:
        """Prepares the fast step, and returns it with anything that is wrong with it.

        There is no step if the plain one is not finite, since such a batch shows nothing.
        """
        saved = {
            name: one.detach().to("cpu", copy=True) for name, one in self._step.tensors().items()
        }

        def restore() -> None:
            for name, tensor in self._step.tensors().items():
                tensor.detach().copy_(saved[name])

        def trial(run: Run, variant: int = 0) -> Tensors:
            self._step.reseed()
            with self._varied(variant):
                scalars = run()
            # The norms are from before clipping, which would hide a gradient of the wrong scale.
            compared = (name for name in scalars if name.startswith(("loss", "gradient_norm")))
            found = {name: scalars[name].to("cpu", copy=True) for name in compared}
            found = self._step.gradients(self._phase) | found
            restore()
            return found

        if self._checks:
            self._step.use_fused_kernels(False)
            with self._as_in_a_capture():
                plain = [trial(eager, variant) for variant in range(_VARIANTS)]
            if not all(one.isfinite().all() for found in plain for one in found.values()):
                return None, None
        try:
            self._step.use_fused_kernels(self.fused)
            with self._as_in_a_capture():
                trial(eager)  # compiles and tunes the kernels
                if self.graphs and self._stream:
                    trial(functools.partial(_without_reading, eager))
            self._forget_tuning_memory()
            fast = Replay(eager, self._allreduces, self.make_capture()) if self.graphs else eager
            restore()
            trials = (trial(fast, variant) for variant in range(_VARIANTS))
            return fast, _difference(trials, plain) if self._checks else None
        except Exception as error:  # Triton, CUDA and the user's modules share no type of error
            if not self._checks:
                raise
            restore()
            return eager, f"the fast step failed ({summary(error)})"

    @contextmanager
    def _varied(self, variant: int) -> Iterator[None]:
        """Moves each input value up or down by a rounding error. A gain would be normalised."""
        varied = [one for one in self._inputs.values() if variant and one.is_floating_point()]
        exact, random = [one.clone() for one in varied], torch.Generator().manual_seed(variant)
        for one in varied:
            signs = 2 * torch.randint(2, one.shape, generator=random) - 1
            one.mul_((1 + _ROUNDING * signs).to(one.device))
        try:
            yield
        finally:
            for one, values in zip(varied, exact, strict=True):
                one.copy_(values)

    @contextmanager
    def _as_in_a_capture(self) -> Iterator[None]:
        """cuBLAS and cuDNN keep workspaces and tuning results for each thread and stream.

        An autograd node also keeps the stream that it was made on, and some outlive their step, as
        with `torch.nn.utils.weight_norm`. So every step before a capture must be within this.
        """
        stream = on_stream(self._stream) if self._stream else nullcontext()
        with stream, torch.autograd.set_multithreading_enabled(False):
            yield

    def _forget_tuning_memory(self) -> None:
        """cuDNN tries algorithms that fill the GPU, which would hide the step's own peak."""
        if self._stream:
            torch.cuda.reset_peak_memory_stats(self._device)


def _without_reading(run: Run) -> Tensors:
    """Fails if the step reads from the GPU. Failing within a capture could leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run()
        finally:
            torch.cuda.set_sync_debug_mode(before)


def summary(error: Exception) -> str:
    """Returns an error's type, with the first line of any message."""
    message = first_line(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _difference(fast: Iterable[Tensors], plain: Sequence[Tensors]) -> str | None:
    """Names the first result in which the two steps are too far apart on every variant."""
    noise = {
        name: statistics.median(
            float((a[name] - b[name]).norm()) for a, b in itertools.combinations(plain, 2)
        )
        for name in plain[0]
    }
    suspects = dict.fromkeys(noise, 0.0)
    for found, wanted in zip(fast, plain, strict=True):
        for name in list(suspects):
            size, error = wanted[name].norm(), (found[name] - wanted[name]).norm()
            suspects[name] = float(error / size)
            if error <= min(_TOLERANCE * size + _TIMES_ROUNDING * noise[name], _MOST * size):
                del suspects[name]
        if not suspects:
            return None
    name, share = next(iter(suspects.items()))
    return f"the fast step's {name} differs from the plain step's by {share:.1%}"

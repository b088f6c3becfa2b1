"""Checks the fast step before it trains, by three questions that rounding cannot blur.

1. Is each kernel right? Within a real step, a fused one is compared with its formula, and a
   convolution in bf16 with one in fp32.
2. Is the fused step wired rightly? It is compared with the plain step in fp32, and by the sizes of
   its gradients in the run's own types.
3. Is the replay the step? It is compared with the same step run eagerly, on other batches.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hvdac.torchkit.device import cudnn_flag
from hvdac.torchkit.kernels import formulas
from hvdac.torchkit.layers import Options
from hvdac.torchkit.settings import default_settings
from hvdac.util.errors import UserError

Tensors = dict[str, Tensor]
Run = Callable[[], Tensors]

_TOLERANCE = 0.03  # of each loss, each parameter's gradient, and the size of each change
# A GPU's sums vary in their last bits, which AdamW's first steps and Muon magnify a hundredfold.
_LOOSE_TOLERANCE = 0.5
_CONVOLUTION_TOLERANCE = 0.1  # wide, since a miss ends the run
_TRIALS = 6  # the most batches for one comparison
_EXAMPLES = 3  # in a batch that runs in fp32
_FOLD = 4093  # a prime: the length to which a result is folded


class StaticStep(Protocol):
    """A step that reads only its inputs and its own tensors, and never reads from the device."""

    steps: int  # in the whole run
    options: Options

    def batch(self, step: int) -> Tensors: ...

    def set_step(self, step: int) -> None:
        """Sets the learning rates and the random numbers to those of a step."""

    def run(self, inputs: Tensors, phase: Any) -> Tensors:
        """Takes one step of the form that `phase` selects, and returns scalars to log."""

    def hold_discriminator(self) -> None:
        """Sets the discriminator's learning rate to zero, until the next `set_step`."""

    def use_fused_kernels(self, fused: bool) -> None: ...

    def sparing(self, in_fp32: bool = True) -> AbstractContextManager[None]:
        """Computes in micro-batches within the block, so that the plain step fits in memory."""

    def tensors(self) -> Tensors:
        """Returns all that a step changes."""

    def gradients(self, phase: Any) -> Tensors:
        """Returns the last step's gradient for each parameter."""


class Mismatch(Exception):
    """The fast step has failed a check."""


class Check:
    """Takes trial steps from the present state, and restores it after each one.

    `inputs` are the step's fixed buffers, which are left holding another batch.
    """

    def __init__(self, step: StaticStep, inputs: Tensors, phase: Any, number: int) -> None:
        self._step, self._inputs, self._phase, self._number = step, inputs, phase, number
        self._saved = {name: x.detach().to("cpu", copy=True) for name, x in step.tensors().items()}
        self._noise: set[str] = set()  # parameters whose gradient is only rounding error

    def restore(self) -> None:
        for name, tensor in self._step.tensors().items():
            tensor.detach().copy_(self._saved[name])

    def eager(self) -> Tensors:
        return self._step.run(self._inputs, self._phase)

    def wiring(self, fused: bool) -> None:
        """Compares the `fused` step with the plain one. It also finds gradients that are noise.

        Those are zero in exact arithmetic, as is that of a bias before a batch norm.
        """

        def trial(number: int, fused: bool, gain: float = 1) -> Tensors:
            self._step.use_fused_kernels(fused)
            self._load(self._number + number, self._number)
            small = {name: values[:_EXAMPLES] for name, values in self._inputs.items()}
            small["audio"].mul_(gain)
            return self._results(lambda: self._step.run(small, self._phase), with_changes=False)

        with (
            self._step.sparing(),
            default_settings(tf32=False),
            torch.autograd.set_multithreading_enabled(False),  # which the line above turns on
            cudnn_flag("benchmark", False),
        ):
            plain, nudged = trial(0, False), trial(0, False, 1 - 2**-22)
            self._noise = {
                name.removeprefix("gradient for ")
                for name, values in plain.items()
                if name.startswith("gradient for ") and _distance(nudged[name], values) > 0.5
            }
            if fused:
                pairs = ((trial(i, True), trial(i, False) if i else plain) for i in range(_TRIALS))
                self._compare(pairs, "the fused step's {} differs from the plain step's")
        if fused and self._step.options.dtype != torch.float32:
            # Where types mix, the step takes other paths. Rounding then blurs all but a size.
            with self._step.sparing(in_fp32=False), cudnn_flag("benchmark", False):
                pairs = ((_sizes(trial(i, True)), _sizes(trial(i, False))) for i in range(_TRIALS))
                self._compare(pairs, "in bf16, the fused step's {} differs", _LOOSE_TOLERANCE)

    def kernels(self) -> None:
        """Compares each kind and shape of launch in one step with its formula."""
        self._load(self._number, self._number)
        with torch.compiler.set_stance("force_eager"), _AgainstFormulas():  # or compiling fails
            self.eager()
        self.restore()

    def before_capture(self) -> None:
        """Takes the eager steps that `replay` compares with, since they need the graphs' memory."""
        last = self._step.steps - 1
        numbers = self._number + 1, last if last > self._number + 1 else 0
        self._wanted = {
            number: [self._later_trial(self.eager, number, i) for i in range(_TRIALS)]
            for number in numbers
        }
        self._load(self._number, self._number)

    def replay(self, replay: Run) -> None:
        """Compares the replay with the eager step, at the next step and at a distant one."""
        for number, trials in self._wanted.items():
            pairs = ((self._later_trial(replay, number, i), one) for i, one in enumerate(trials))
            self._compare(pairs, "the replay's {} differs from the eager step's")

    def _later_trial(self, run: Run, number: int, trial: int) -> Tensors:
        self._load(self._number + 1 + trial, number)
        # The last bits of its update would flip roundings all through the generator's gradient.
        if trial % 2 == 0:
            self._step.hold_discriminator()
        return self._results(run, with_changes=True)

    def _load(self, batch: int, step: int) -> None:
        for name, values in self._step.batch(batch).items():
            self._inputs[name].copy_(values)
        self._step.set_step(step)

    def _results(self, run: Run, with_changes: bool) -> Tensors:
        """Takes a step and undoes it. Returns its losses, gradients and any changes, folded."""
        # The norms are from before clipping, which would hide a gradient of the wrong scale.
        scalars = {name: x for name, x in run().items() if name.startswith(("loss", "gradient"))}
        gradients = self._step.gradients(self._phase)
        found = {f"gradient for {name}": x for name, x in gradients.items()} | scalars
        found = {name: _folded(values) for name, values in found.items()}
        for name, tensor in self._step.tensors().items():
            before = self._saved[name].to(tensor.device)
            if with_changes:
                found[f"change to {name}"] = _folded(tensor.detach().float() - before.float())
            tensor.detach().copy_(before)
        flat = torch.cat(list(found.values())).cpu()
        return dict(zip(found, flat.split([len(x) for x in found.values()]), strict=True))

    def _compare(
        self, pairs: Iterable[tuple[Tensors, Tensors]], message: str, tolerance: float = _TOLERANCE
    ) -> None:
        """Raises if some result is wrong on a batch, and right on none.

        Rounding may flip a code or a sign on one batch, but a fault shows on all. A result that is
        zero on both sides, as that of an unused codebook is, proves nothing.
        """
        proven: set[str] = set()
        suspects: dict[str, float] = {}
        for found, wanted in pairs:
            if not all(values.isfinite().all() for values in wanted.values()):
                continue
            names = [name for name in wanted if name not in proven and not self._is_noise(name)]
            for name in names:
                if not (error := _error(name, found[name], wanted[name])) <= tolerance:
                    suspects[name] = error
                elif wanted[name].any():
                    proven.add(name)
            if proven.issuperset(names):
                return
        for name, error in suspects.items():
            if name not in proven:
                raise Mismatch(f"{message.format(name)} by {error:.0%}")
        if not proven:
            raise Mismatch("the step is not finite, so it cannot be checked")

    def _is_noise(self, name: str) -> bool:
        """Tells whether a result is the gradient, value or moment of a parameter in `_noise`."""
        places = (parameter.partition("/") for parameter in self._noise)
        return any(model in name and name.endswith(f"/{key}") for model, _, key in places)


class _AgainstFormulas(TorchDispatchMode):
    """Checks the first launch of each kernel with each set of shapes and types."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operator.overloadpacket.__name__
        is_library = (
            name in ("convolution", "convolution_backward") and args[0].dtype == torch.bfloat16
        )
        if not (is_library or operator.namespace == "hvdac"):
            return operator(*args, **(kwargs or {}))
        form = f"{name}{pytree.tree_map_only(Tensor, lambda x: (x.shape, x.dtype), args)}"
        if form in self._seen:
            return operator(*args)
        self._seen.add(form)
        if is_library:
            return _checked_in_fp32(operator, args)
        written = [one.alias_info and one.alias_info.is_write for one in operator._schema.arguments]
        for output in pytree.tree_leaves(list(itertools.compress(args, written))):
            if output is not None:
                output.zero_()
        operator(*args)
        for output, values, terms in getattr(formulas, name)(*args):
            found, wanted = output.float(), values.to(output.dtype).float()
            error, size = _norm(found - wanted), _norm(wanted)
            allowed = max(torch.finfo(output.dtype).eps, 1e-3) * size + 1e-5 * float(terms)
            if not error <= allowed and math.isfinite(size):
                share = _distance(found, wanted)
                raise Mismatch(f"the kernel {name} differs from its formula by {share:.1%}")
        return None


def _checked_in_fp32(operator: Any, args: Any) -> Any:
    """Runs a convolution. If that is wrong, the plain step is too, so the run must end."""
    result = operator(*args)
    with cudnn_flag("benchmark", False):
        exact = operator(*pytree.tree_map_only(Tensor, Tensor.float, args))
    for found, wanted in zip(*map(pytree.tree_leaves, (result, exact)), strict=True):
        error = 0 if found is None else _distance(found.float(), wanted)
        if not error <= _CONVOLUTION_TOLERANCE and wanted.isfinite().all():
            raise UserError(
                f"On this device, a convolution in bf16 is {error:.0%} off its result in fp32. Use "
                "--precision fp32, and please report this, with the output of `hvdac doctor`."
            )
    return result


def _folded(values: Tensor) -> Tensor:
    """Adds a tensor up into a short vector, to which each of its values contributes."""
    flat = values.detach().flatten().float()
    if len(flat) <= _FOLD:
        return flat.clone()
    return F.pad(flat, (0, -len(flat) % _FOLD)).view(-1, _FOLD).sum(0)


def _error(name: str, found: Tensor, wanted: Tensor) -> float:
    """Returns a result's relative error. For a change in about the right direction, its size's."""
    error = _distance(found, wanted)
    if name.startswith("change") and error <= _LOOSE_TOLERANCE:
        return _distance(found.double().norm(), wanted.double().norm())
    return error


def _sizes(results: Tensors) -> Tensors:
    return {name: values.double().norm() for name, values in results.items()}


def _distance(found: Tensor, wanted: Tensor) -> float:
    """Returns the norm of the difference, as a share of the larger tensor's norm."""
    error = _norm(found - wanted)
    return error and error / max(_norm(found), _norm(wanted))


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))

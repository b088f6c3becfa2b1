"""AdamW over flat buffers, with an allreduce of the gradients that overlaps the backward pass."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hvdac.engine.task import State
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.device import processor
from hvdac.util.errors import UserError
from hvdac.util.settings import Decay, Positive, Share, Weight, Whole

_BUCKET = 4 << 20  # the least number of values in one allreduce
_ALIGNMENT = 64  # values; kernels want aligned weights
_ROW = 4096  # values in one partial sum of the gradient's norm


@dataclass(frozen=True)
class AdamW:
    """AdamW's settings, with a linear warm-up and an exponential decay of the learning rate."""

    learning_rate: Positive = 1e-4
    decay: Share = 0.999996  # multiplies the learning rate at every step
    betas: tuple[Decay, Decay] = (0.8, 0.99)
    weight_decay: Weight = 0.01
    warmup: Whole = 0  # steps

    def rate(self, step: int) -> float:
        """Returns the learning rate after `step` earlier updates."""
        return self.learning_rate * self.decay**step * min((step + 1) / (self.warmup + 1), 1)


class Optimizer:
    """Updates the trainable parameters identically on every rank, and can keep an EMA of them.

    Each parameter and its gradient become views of flat buffers, with their names, shapes and
    values unchanged. So nothing is copied for the allreduce, and the update is one kernel.

    One update is `set_step`, `zero_grad`, any backward passes, `reduce_during_backward`, a last
    backward pass, and `step`.
    """

    def __init__(
        self,
        name: str,
        named_parameters: Iterable[tuple[str, nn.Parameter]],
        settings: AdamW,
        max_norm: float,
        allreduces: Allreduces,
        ema_decay: float | None = None,
    ) -> None:
        self._name, self._settings, self._max_norm = name, settings, max_norm
        self._allreduces, self._ema_decay = allreduces, ema_decay
        # Tied weights are one parameter with several names. It goes by the first of them.
        first_names: dict[nn.Parameter, str] = {}
        self._names = {
            key: first_names.setdefault(parameter, key)
            for key, parameter in named_parameters
            if parameter.requires_grad
        }
        self._parameters = {key: parameter for parameter, key in first_names.items()}
        parameters = list(self._parameters.values())
        sizes = (_round_up(parameter.numel(), _ALIGNMENT) for parameter in parameters)
        self._offsets = [0, *itertools.accumulate(sizes)]
        length, device = _round_up(self._offsets[-1], _ROW), parameters[0].device
        self._weights, self._gradients, self._mean, self._square = (
            torch.zeros(length, device=device) for _ in range(4)
        )
        # Everything that changes from step to step is a tensor, so that a step can be replayed.
        self._updates, self._learning_rate, self._ema_weight = (
            torch.zeros((), device=device) for _ in range(3)
        )
        self._mixed_hardware = len(set(allreduces.cluster.allgather(processor(device)))) > 1

        weights, gradients = self._views(self._weights), self._views(self._gradients)
        for key, parameter in self._parameters.items():
            parameter.data = weights[key].copy_(parameter.data)
            parameter.grad = gradients[key]
        self._state = {"mean": self._views(self._mean), "square": self._views(self._square)}
        if ema_decay:
            self._ema = self._weights.clone()
            self._state["average"] = self._views(self._ema)

        # A bucket is a fixed run of parameters, so its sum is the same whenever it is sent.
        self._buckets: list[range] = []
        first = 0
        for i, parameter in enumerate(parameters):
            if allreduces.cluster.size > 1:
                arrived = functools.partial(self._on_gradient, len(self._buckets), i)
                parameter.register_post_accumulate_grad_hook(arrived)
            if self._offsets[i + 1] - self._offsets[first] >= _BUCKET or i + 1 == len(parameters):
                self._buckets.append(range(first, i + 1))
                first = i + 1
        self._missing: list[set[int]] = []  # the gradients that each bucket still waits for
        self._sent: set[int] = set()

    def set_step(self, step: int) -> None:
        """Sets the learning rate and the EMA decay for the update after `step` earlier ones."""
        self._learning_rate.fill_(self._settings.rate(step))
        if self._ema_decay:
            # The decay warms up, so that the EMA soon forgets the starting weights.
            self._ema_weight.fill_(max(1 - self._ema_decay, 9 / (step + 10)))

    def zero_grad(self) -> None:
        self._gradients.zero_()
        self._missing, self._sent = [], set()  # in case the last update failed midway

    def reduce_during_backward(self) -> None:
        """Promises that each parameter gets at most one more gradient before `step`."""
        self._missing = [set(bucket) for bucket in self._buckets]

    def step(self, allowed: Tensor | bool = True) -> Tensor:
        """Allreduces, clips and applies the gradients, and returns their norm.

        The update is skipped if the norm is not finite, or if it is not `allowed`.
        """
        for number in range(len(self._buckets)):
            if number not in self._sent:
                self._send(number)
        self._allreduces.wait()
        self._missing, self._sent = [], set()
        norm = self._gradient_norm()
        applied = norm.isfinite() & allowed
        adamw(
            [self._weights],
            [self._gradients],
            [self._mean],
            [self._square],
            [],
            [self._updates],
            fused=True,
            grad_scale=((norm + 1e-6) / self._max_norm).clamp(min=1),  # the kernel divides by it
            found_inf=(~applied).float(),  # so the skip is decided on the device
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=self._learning_rate,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        if self._ema_decay:
            # Not `lerp_`, whose last bit depends on the processor and the threads.
            self._ema += (self._weights - self._ema).mul_(applied * self._ema_weight)
        return norm

    def restart_ema(self) -> None:
        """Sets the EMA to the present weights."""
        if self._ema_decay:
            self._ema.copy_(self._weights)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Gives the model the EMA as its weights within the block, if an EMA is kept."""
        if not self._ema_decay:
            yield
            return
        self._gradients.copy_(self._weights)  # that buffer is free between updates
        self._weights.copy_(self._ema)
        try:
            yield
        finally:
            self._weights.copy_(self._gradients)

    def replace(self, parameter: Tensor, where: Tensor, values: Tensor) -> None:
        """Gives part of a parameter, and of its EMA, new values with no momentum."""
        key = next(key for key, own in self._parameters.items() if own is parameter)
        parameter.data.copy_(values.where(where, parameter.data))
        self._state["mean"][key].masked_fill_(where, 0)
        if self._ema_decay:
            ema = self._state["average"][key]
            ema.copy_(values.where(where, ema))

    def tensors(self) -> dict[str, Tensor]:
        """Returns the optimizer's state by parameter, so a checkpoint knows no buffer layout."""
        found = {"updates": self._updates}
        for kind, views in self._state.items():
            found |= {f"{kind}/{name}": views[key] for name, key in self._names.items()}
        return found

    def gradients(self) -> dict[str, Tensor]:
        """Returns the gradients on the host, joined by the last part of their parameters' names."""
        by_kind = defaultdict(list)
        for key, gradient in self._views(self._gradients.cpu()).items():
            by_kind[key.rpartition(".")[2]].append(gradient.flatten())
        return {kind: torch.cat(gradients) for kind, gradients in by_kind.items()}

    def _gradient_norm(self) -> Tensor:
        # By rows, so that ranks with different numbers of threads get the same bits.
        norm = self._gradients.view(-1, _ROW).norm(dim=1).double().norm().float()
        if self._mixed_hardware:  # other processors add in other orders, so all take rank 0's
            if self._allreduces.cluster.rank > 0:
                norm.zero_()
            self._allreduces.start(f"{self._name}.norm", norm.view(1))
            self._allreduces.wait()
        return norm

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns each parameter's part of a flat buffer, in the parameter's own memory layout."""
        views = {}
        for (key, parameter), start in zip(self._parameters.items(), self._offsets, strict=False):
            strides = torch.empty_like(parameter, device="meta").stride()
            views[key] = flat.as_strided(parameter.shape, strides, start)
        return views

    def _on_gradient(self, bucket: int, parameter: int, _: Tensor) -> None:
        if self._missing:
            if bucket in self._sent:
                raise UserError(
                    f"A parameter of the {self._name} is used in two backward passes of one "
                    "update. Give each discriminator, and each of its scales, its own parameters."
                )
            self._missing[bucket].discard(parameter)
            if not self._missing[bucket]:
                self._send(bucket, during_backward=True)

    def _send(self, number: int, during_backward: bool = False) -> None:
        bucket = self._buckets[number]
        values = self._gradients[self._offsets[bucket.start] : self._offsets[bucket.stop]]
        self._allreduces.start(f"{self._name}.{number}", values, during_backward)
        self._sent.add(number)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def to_state(tensors: dict[str, Tensor]) -> State:
    """Returns tensors as the NumPy arrays that a checkpoint holds."""
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def from_state(tensors: dict[str, Tensor], state: State) -> None:
    """Copies a checkpoint's arrays into the tensors of the same names."""
    for name, tensor in tensors.items():
        if name not in state or state[name].shape != tensor.shape:
            raise UserError(
                f"The checkpoint has no {name} of the shape {list(tensor.shape)}. If a class has "
                "changed since the run began, restore it, or start a new run with --partial-init."
            )
        tensor.detach().copy_(torch.from_numpy(np.asarray(state[name])))

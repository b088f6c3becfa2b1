"""AdamW over flat buffers, with gradients summed across ranks while backward still runs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hvdac.cluster.protocol import Cluster
from hvdac.engine.task import State
from hvdac.torchkit.device import Stopwatch, processor
from hvdac.util.settings import Decay, Positive, Share, Weight, Whole

_BUCKET = 4 << 20  # values in one allreduce, at least
_ALIGN = 64  # values; kernels want aligned weights
_ROW = 4096  # values in one partial sum of the gradient's norm


@dataclass(frozen=True)
class AdamW:
    learning_rate: Positive = 1e-4
    decay: Share = 0.999996  # the rate's factor a step
    betas: tuple[Decay, Decay] = (0.8, 0.99)
    weight_decay: Weight = 0.01
    warmup: Whole = 0  # steps over which the rate rises from nothing

    def rate(self, step: int) -> float:
        return self.learning_rate * self.decay**step * min((step + 1) / (self.warmup + 1), 1)


class Optimizer:
    """Takes over a model's trainable parameters, whose names, shapes and values stay the same.

    Each parameter and its gradient become views of a flat buffer, with input channels innermost,
    as the convolutions want them. So nothing is copied to be reduced, and the update is one kernel.

    An update is: `zero_grad`, any backward passes, `reduce_during_backward`, a last pass, `step`.
    """

    def __init__(
        self,
        name: str,
        model: nn.Module,
        settings: AdamW,
        max_norm: float,
        cluster: Cluster,
        average: float | None = None,
    ) -> None:
        """With `average`, an update's factor on it, a moving average of the weights is kept."""
        self._name, self._settings, self._max_norm = name, settings, max_norm
        self._cluster, self._memory = cluster, average
        self._parameters = {k: p for k, p in model.named_parameters() if p.requires_grad}
        parameters = list(self._parameters.values())
        sizes = (-(-p.numel() // _ALIGN) * _ALIGN for p in parameters)
        self._offsets = [0, *itertools.accumulate(sizes)]
        length, device = -(-self._offsets[-1] // _ROW) * _ROW, parameters[0].device
        self._weights, self._gradients, self._mean, self._square = (
            torch.zeros(length, device=device) for _ in range(4)
        )
        self._mixed_hardware = len(set(cluster.allgather(processor(device)))) > 1
        self._updates = torch.zeros((), device=device)
        weights, gradients = self._views(self._weights), self._views(self._gradients)
        for key, parameter in self._parameters.items():
            parameter.data = weights[key].copy_(parameter.data)
            parameter.grad = gradients[key]
        self._state = {"mean": self._views(self._mean), "square": self._views(self._square)}
        if average:
            self._average = self._weights.clone()
            self._state["average"] = self._views(self._average)
        cluster.allreduce("probe", torch.ones(1, device=device))()  # a fault in NCCL shows at once

        # A bucket is a fixed run of parameters, so its sum is the same whenever it is sent.
        self._buckets: list[range] = []
        first = 0
        for i, parameter in enumerate(parameters):
            if cluster.size > 1:
                hook = functools.partial(self._on_gradient, len(self._buckets))
                parameter.register_post_accumulate_grad_hook(hook)
            if self._offsets[i + 1] - self._offsets[first] >= _BUCKET or i + 1 == len(parameters):
                self._buckets.append(range(first, i + 1))
                first = i + 1
        self._missing: list[int] = []  # gradients that each bucket still waits for
        self._sent: dict[int, Callable[[], None]] = {}

    def zero_grad(self) -> None:
        self._gradients.zero_()

    def reduce_during_backward(self) -> None:
        """Promises that each parameter gets at most one more gradient before `step`."""
        self._missing = [len(bucket) for bucket in self._buckets]

    def step(self, step: int, waiting: Stopwatch, allowed: Tensor | bool = True) -> Tensor:
        """Sums, clips and applies the gradients, unless their norm, returned, is not finite."""
        for number in range(len(self._buckets)):
            if number not in self._sent:
                self._send(number)
        with waiting.running():
            for wait in self._sent.values():
                wait()
        self._missing, self._sent = [], {}
        # By rows, so that ranks with different numbers of threads get the same bits.
        norm = self._gradients.view(-1, _ROW).norm(dim=1).double().norm().float()
        if self._mixed_hardware:  # other processors add in other orders: all take rank 0's
            norm = (norm if self._cluster.rank == 0 else torch.zeros_like(norm)).reshape(1)
            self._cluster.allreduce(f"{self._name}.norm", norm)()
            norm = norm.squeeze()
        settings, applied = self._settings, norm.isfinite() & allowed
        adamw(
            [self._weights],
            [self._gradients],
            [self._mean],
            [self._square],
            [],
            [self._updates],
            fused=True,
            grad_scale=((norm + 1e-6) / self._max_norm).clamp(min=1),  # the kernel divides by it
            found_inf=(~applied).float(),  # decided on the device
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=settings.rate(step),
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        if self._memory:
            # Short at first, so that it forgets the starting weights.
            pull = applied * max(1 - self._memory, 9 / (step + 10))
            # Not `lerp_`, whose last bit depends on the processor and the threads.
            self._average += (self._weights - self._average).mul_(pull)
        return norm

    def restart_average(self) -> None:
        if self._memory:
            self._average.copy_(self._weights)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model has the average as its weights meanwhile, if one is kept."""
        if not self._memory:
            yield
            return
        self._gradients.copy_(self._weights)  # free between updates
        self._weights.copy_(self._average)
        try:
            yield
        finally:
            self._weights.copy_(self._gradients)

    def replace(self, key: str, where: Tensor, values: Tensor) -> None:
        """Gives part of a parameter, and of its average, new values with no momentum."""
        parameter = self._parameters[key].data
        parameter.copy_(values.where(where, parameter))
        self._state["mean"][key].masked_fill_(where, 0)
        if self._memory:
            average = self._state["average"][key]
            average.copy_(values.where(where, average))

    def tensors(self) -> dict[str, Tensor]:
        """The optimizer's own state, by parameter, so that a checkpoint knows no buffer layout."""
        found = {"updates": self._updates}
        for kind, views in self._state.items():
            found |= {f"{kind}/{key}": view for key, view in views.items()}
        return found

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        views = {}
        for (key, parameter), start in zip(self._parameters.items(), self._offsets, strict=False):
            values = flat[start : start + parameter.numel()]
            if parameter.ndim > 2:  # [out, in, *kernel], stored as [out, *kernel, in]
                views[key] = values.view(parameter.movedim(1, -1).shape).movedim(-1, 1)
            else:
                views[key] = values.view(parameter.shape)
        return views

    def _on_gradient(self, bucket: int, _: Tensor) -> None:
        if self._missing:
            self._missing[bucket] -= 1
            assert self._missing[bucket] >= 0, "a gradient arrived after its bucket was sent"
            if not self._missing[bucket]:
                self._send(bucket)

    def _send(self, number: int) -> None:
        bucket = self._buckets[number]
        values = self._gradients[self._offsets[bucket.start] : self._offsets[bucket.stop]]
        self._sent[number] = self._cluster.allreduce(f"{self._name}.{number}", values)


def to_state(tensors: dict[str, Tensor]) -> State:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def from_state(tensors: dict[str, Tensor], state: State) -> None:
    for name, tensor in tensors.items():
        tensor.detach().copy_(torch.from_numpy(np.asarray(state[name])))

"""AdamW and Muon over flat buffers, with an allreduce that overlaps the backward pass."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hvdac.engine.task import State
from hvdac.torchkit import muon
from hvdac.torchkit.allreduce import BUCKET, Allreduces
from hvdac.torchkit.arrays import to_numpy, to_torch
from hvdac.torchkit.device import processor
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.errors import UserError

_ALIGNMENT = 64  # values; kernels want aligned weights
_ROW = 4096  # values in one partial sum of the gradient's norm


class Optimizer:
    """Updates the trainable parameters identically on every rank, and can keep an EMA of them.

    Each parameter and its gradient become views of flat buffers, with their names, shapes and
    values unchanged. So nothing is copied for the allreduce, and AdamW's update is one kernel.
    Muon's matrices lie at the start of the buffers, and AdamW's parameters after them.

    One update is `set_step`, `zero_grad`, any backward passes, `reduce_during_backward`, a last
    backward pass, and `step`.
    """

    def __init__(
        self,
        name: str,
        named_parameters: Iterable[tuple[str, nn.Parameter]],
        settings: OptimizerConfig,
        max_norm: float,
        allreduces: Allreduces,
        ema_decay: float | None = None,
        *,
        matrices: Collection[Tensor] = (),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """If the settings ask for Muon, it takes the `matrices` and orthogonalises in `dtype`."""
        self._name, self._settings, self._max_norm = name, settings, max_norm
        self._allreduces, self._ema_decay, self._dtype = allreduces, ema_decay, dtype
        # Tied weights are one parameter with several names. It goes by the first of them.
        first_names: dict[nn.Parameter, str] = {}
        self._names = {
            key: first_names.setdefault(parameter, key)
            for key, parameter in named_parameters
            if parameter.requires_grad
        }
        for_muon = set(matrices) & first_names.keys() if settings.type == "muon" else set()
        parameters = sorted(first_names, key=lambda parameter: parameter not in for_muon)
        self._parameters = {first_names[parameter]: parameter for parameter in parameters}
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
        self._muon_end = self._offsets[len(for_muon)]
        self._frozen: set[int] = set()  # places in `_parameters`

        weights, gradients = self._views(self._weights), self._views(self._gradients)
        for key, parameter in self._parameters.items():
            parameter.data = weights[key].copy_(parameter.data)
            parameter.grad = gradients[key]
        # Muon keeps no second moment, and builds its update in that part of the buffer.
        squares = list(self._views(self._square).items())
        self._matrices = [muon.as_matrix(view) for _, view in squares[: len(for_muon)]]
        self._state = {"mean": self._views(self._mean), "square": dict(squares[len(for_muon) :])}
        if ema_decay:
            self._ema = self._weights.clone()
            self._state["average"] = self._views(self._ema)

        # The last bits of a matrix product depend on the processor and its threads. So unless all
        # ranks have the same GPU, one rank orthogonalises each matrix for all of them.
        ranks = allreduces.cluster.size
        self._shares_muon = ranks > 1 and (device.type == "cpu" or self._mixed_hardware)
        self._owners = muon.assign_ranks(self._matrices, ranks)

        # A bucket is a fixed run of parameters, so its sum is the same whenever it is sent.
        self._buckets: list[range] = []
        first = 0
        for i, parameter in enumerate(parameters):
            if allreduces.cluster.size > 1:
                arrived = functools.partial(self._on_gradient, len(self._buckets), i)
                parameter.register_post_accumulate_grad_hook(arrived)
            if self._offsets[i + 1] - self._offsets[first] >= BUCKET or i + 1 == len(parameters):
                self._buckets.append(range(first, i + 1))
                first = i + 1
        self._missing: list[set[int]] = []  # the gradients that each bucket still waits for
        self._sent: set[int] = set()

    def set_step(self, step: int, steps: int) -> None:
        """Sets the learning rate and the EMA decay for the update after `step` of all `steps`."""
        self._learning_rate.fill_(self._settings.rate(step, steps))
        if self._ema_decay:
            # The decay warms up, so that the EMA soon forgets the starting weights.
            self._ema_weight.fill_(max(1 - self._ema_decay, 9 / (step + 10)))

    def hold(self) -> None:
        """Sets the learning rate to zero, until the next `set_step`."""
        self._learning_rate.zero_()

    def zero_grad(self) -> None:
        self._gradients.zero_()
        self._missing, self._sent = [], set()  # in case the last update failed midway

    def reduce_during_backward(self) -> None:
        """Promises that each parameter gets at most one more gradient before `step`."""
        self._missing = [set(bucket) - self._frozen for bucket in self._buckets]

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
        applied = (norm < math.inf) & allowed  # `isfinite` takes four launches
        clipping = ((norm + 1e-6) / self._max_norm).clamp(min=1)  # divides the gradients
        frozen = [(part, part.clone()) for part in self._frozen_weights()]
        if self._muon_end:
            self._muon(clipping, applied)
        self._adamw(clipping, applied)
        for part, values in frozen:  # which weight decay has moved
            part.copy_(values)
        if self._ema_decay:
            # Not `lerp_`, whose last bit depends on the processor and the threads.
            self._ema += (self._weights - self._ema).mul_(applied * self._ema_weight)
        return norm

    def freeze(self, parameters: Iterable[Tensor]) -> None:
        """Stops updating these parameters. They take the values of any EMA, which is exported."""
        wanted = set(parameters)
        for place, (key, parameter) in enumerate(self._parameters.items()):
            if parameter in wanted:
                self._frozen.add(place)
                parameter.requires_grad_(False)
                for kind in ("mean", "square"):  # which would decay into slow denormals
                    if key in self._state[kind]:
                        self._state[kind][key].zero_()
                if self._ema_decay:
                    parameter.data.copy_(self._state["average"][key])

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
            found |= {
                f"{kind}/{name}": views[key] for name, key in self._names.items() if key in views
            }
        return found

    def gradients(self) -> dict[str, Tensor]:
        """Returns the last update's gradient for each parameter that it trained."""
        views = enumerate(self._views(self._gradients).items())
        return {key: gradient for place, (key, gradient) in views if place not in self._frozen}

    def _adamw(self, clipping: Tensor, applied: Tensor) -> None:
        buffers = self._weights, self._gradients, self._mean, self._square
        weights, gradients, mean, square = ([one[self._muon_end :]] for one in buffers)
        adamw(
            weights,
            gradients,
            mean,
            square,
            [],
            [self._updates],
            fused=True,
            grad_scale=clipping,
            found_inf=(~applied).float(),  # so the skip is decided on the device
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=self._learning_rate,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, clipping: Tensor, applied: Tensor) -> None:
        """Each elementwise operation rounds once, so its result is the same on any processor."""
        buffers = self._weights, self._gradients, self._mean, self._square
        weights, gradients, momentum, update = (one[: self._muon_end] for one in buffers)
        beta, rank = self._settings.momentum, self._allreduces.cluster.rank
        torch.mul(gradients, (1 - beta) / clipping, out=update).masked_fill_(~applied, 0)
        momentum.mul_(torch.where(applied, beta, 1.0)).add_(update)
        update.add_(beta * momentum)  # Nesterov's look-ahead
        own = []
        for place, (matrix, owner) in enumerate(zip(self._matrices, self._owners, strict=True)):
            if self._shares_muon and owner != rank:
                matrix.zero_()
            elif place not in self._frozen:
                own.append(matrix)
        muon.orthogonalise(own, self._dtype)
        if self._shares_muon:
            self._allreduces.start(f"{self._name}.muon", update)
            self._allreduces.wait()
        update.add_(self._settings.weight_decay * weights)
        weights.sub_(update.mul_(applied * self._learning_rate))

    def _frozen_weights(self) -> Iterator[Tensor]:
        """Yields each unbroken run of frozen parameters, as one part of the flat buffer."""
        places = range(len(self._parameters))
        for is_frozen, group in itertools.groupby(places, self._frozen.__contains__):
            run = list(group)
            if is_frozen:
                yield self._weights[self._offsets[run[0]] : self._offsets[run[-1] + 1]]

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
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}


def from_state(tensors: dict[str, Tensor], state: State) -> None:
    """Copies a checkpoint's arrays into the tensors of the same names."""
    for name, tensor in tensors.items():
        if name not in state or state[name].shape != tensor.shape:
            raise UserError(
                f"The checkpoint has no {name} of the shape {list(tensor.shape)}. If a class has "
                "changed since the run began, restore it, or start a new run with --partial-init."
            )
        tensor.detach().copy_(to_torch(state[name]))

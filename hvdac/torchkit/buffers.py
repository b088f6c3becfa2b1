"""Keeps modules' buffers, such as batch norm's running statistics, equal on all ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hvdac.torchkit.allreduce import Allreduces


class SharedBuffers:
    """After each step, every rank takes rank 0's persistent buffers, as it would under DDP.

    A step calls `remember`, then `start_allreduce`, and after the wait `finish`.
    """

    def __init__(self, models: Sequence[nn.Module], allreduces: Allreduces) -> None:
        self._allreduces = allreduces
        # By module and name, since a module may replace a buffer instead of changing it.
        self._places = [
            (model, name)
            for model in models
            for name in sorted(dict(model.named_buffers()).keys() & model.state_dict().keys())
        ]

    def remember(self) -> None:
        if self._places:
            self._before = self._flattened()

    def start_allreduce(self) -> None:
        if self._places:
            self._after = self._flattened()
            if self._allreduces.cluster.rank > 0:
                self._after.zero_()
            self._allreduces.start("buffers", self._after)

    def finish(self, all_finite: Tensor) -> None:
        """A skipped update leaves the buffers as they were before it."""
        if self._places:
            self._assign(self._after.where(all_finite, self._before))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes what the block does to the buffers."""
        before = self._flattened() if self._places else None
        yield
        if before is not None:
            self._assign(before)

    def _assign(self, flat: Tensor) -> None:
        buffers = [model.get_buffer(name) for model, name in self._places]
        for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.data.copy_(values.view(buffer.shape))

    @torch.no_grad()
    def _flattened(self) -> Tensor:
        """float64 holds every fp32 value, and any count of steps, exactly."""
        buffers = (model.get_buffer(name) for model, name in self._places)
        return torch.cat([buffer.flatten().double() for buffer in buffers])

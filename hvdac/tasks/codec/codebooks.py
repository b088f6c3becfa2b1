"""Counts the codes that training uses, and revives dead codes."""

import math

import numpy as np
import torch
from torch import Tensor

from hvdac.cluster.protocol import share
from hvdac.codec.usage import count_codes, strides_of, usage_metrics
from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.sampling.mix import rng_for
from hvdac.tasks.context import Context
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.device import pinned
from hvdac.torchkit.optimizer import Optimizer
from hvdac.util.console import say
from hvdac.util.errors import UserError

_COUNT_DECAY = 0.99  # multiplies the counts of recent codes at every step
_RECENT_STEPS = 100  # a code counts as used if it was chosen about this recently


class CodebookTracker:
    """Counts the codes of the global batch, and moves each dead code to one of its frames.

    A step calls `begin`, `observe` for each micro-batch from the last to the first, then
    `start_allreduce`, and after the wait `finish`. For a VAE, these do nothing.
    """

    def __init__(
        self,
        codec: Codec,
        revive_after: int | None,
        frames: int,
        codebooks: int,
        context: Context,
        optimizer: Optimizer,
        allreduces: Allreduces,
    ) -> None:
        """`frames` and `codebooks` are the most that one example has."""
        self._codec, self._context = codec, context
        self._optimizer, self._allreduces = optimizer, allreduces
        if revive_after and not codec.codebooks():
            raise UserError(
                f"{type(codec).__name__} has no learned codebooks whose codes could be revived. "
                "Set codebooks.revive_after to null."
            )
        is_frozen = not any(codebook.requires_grad for codebook in codec.codebooks())
        self.revive_after = None if is_frozen else revive_after
        device = next(codec.parameters()).device
        sizes, strides = codec.codebook_sizes[:codebooks], strides_of(codec)[:codebooks]
        shape = len(sizes), max(sizes, default=0)
        self.recent_counts = torch.zeros(shape, device=device)
        self.idle_steps = torch.zeros(shape, device=device)
        self._sizes, self._strides = (torch.tensor(x, device=device) for x in (sizes, strides))
        self._order = torch.zeros(
            len(sizes), context.batch_size * frames, dtype=torch.long, device=device
        )
        self._observed: list[tuple[Tensor, Tensor | None]] = []
        heard = frames * context.batch_size / max(strides, default=1)
        enough = math.ceil(4 * shape[1] / heard)
        if context.cluster.rank == 0 and self.revive_after and self.revive_after < enough:
            say(
                "Warning: with so few frames in a step, codes in use will be taken for dead. Raise "
                f"codebooks.revive_after to {enough} or more, or set it to null."
            )

    def set_step(self, step: int) -> None:
        """Draws the order in which this step's frames are handed to dead codes."""
        if self.revive_after:
            order = rng_for(self._context.seed, "revival", step).permutation(self._order.shape[1])
            # A codebook with a stride repeats its queries, so it takes the distinct ones first.
            strides = strides_of(self._codec)
            own = np.stack([order[np.argsort(order % one > 0, kind="stable")] for one in strides])
            self._order.copy_(pinned(own, self._order.device), non_blocking=True)

    def begin(self) -> None:
        self._observed = []  # in case the last step failed midway

    def observe(self, output: CodecOutput) -> None:
        if self.revive_after and output.queries is None:
            raise UserError(
                f"{type(self._codec).__name__}.forward returned no `queries`, which code revival "
                "needs. Return them, or set codebooks.revive_after to null."
            )
        self._observed.insert(0, (output.codes, output.queries))

    @torch.no_grad()
    def start_allreduce(self, may_revive: bool) -> None:
        codes, queries = zip(*self._observed, strict=True)
        self._observed = []
        if not self._codec.codebook_sizes:
            return
        self._counts = count_codes(torch.cat(codes), self.recent_counts.shape[1])
        self._allreduces.start("codes", self._counts)
        if self.revive_after and may_revive:
            # Each rank fills its own rows, so that the sum gathers the whole batch.
            own, rows = (
                torch.cat(queries).float(),
                share(self._context.cluster, self._context.batch_size),
            )
            self._queries = own.new_zeros(self._context.batch_size, *own.shape[1:])
            self._queries[rows.start : rows.start + len(own)] = own
            self._allreduces.start("queries", self._queries)

    @torch.no_grad()
    def finish(self, all_finite: Tensor, may_revive: bool) -> None:
        """A skipped update changes nothing."""
        if not self._codec.codebook_sizes:
            return
        recent, idle = self.recent_counts, self.idle_steps
        recent.copy_((_COUNT_DECAY * recent + self._counts).where(all_finite, recent))
        idle.copy_(((idle + 1) * (self._counts == 0)).where(all_finite, idle))
        if not (self.revive_after and may_revive):
            return
        queries = self._queries.flatten(0, 1).transpose(0, 1)  # [codebooks, frames, dim]
        dead = (idle >= self.revive_after) & all_finite
        revived, values = replacements(dead, queries, self._order)
        idle.masked_fill_(revived, 0)
        for number, codebook in enumerate(self._codec.codebooks()):
            if codebook.requires_grad:
                own = number, slice(len(codebook))
                self._optimizer.replace(codebook, revived[own][:, None], values[own])

    def usage(self) -> dict[str, Tensor]:
        least = _COUNT_DECAY**_RECENT_STEPS
        return usage_metrics(self.recent_counts, self._sizes, self._strides, least)


def replacements(dead: Tensor, queries: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs dead codes [codebooks, size] with queries [codebooks, frames, dim], each used once.

    `order` [codebooks, frames] is the order in which the frames are handed out.
    Returns which codes got a query, and the new values [codebooks, size, dim].
    """
    turn = dead.cumsum(1) - 1
    frame = order.gather(1, turn.clamp(0, order.shape[1] - 1))
    values = queries.gather(1, frame[:, :, None].expand(-1, -1, queries.shape[2]))
    return dead & (turn < order.shape[1]), values

"""One adversarial step: an update of the discriminators, and then one of the generator.

Every loss is summed over this rank's examples and divided by the global batch size. So the
gradients of ranks and of micro-batches add up to the gradient of the whole batch's mean.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdac.models import checks
from hvdac.models.interfaces import Batch, Codec, CodecOutput, Discriminator, Loss
from hvdac.tasks.codec.codebooks import CodebookTracker
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.buffers import SharedBuffers
from hvdac.torchkit.device import autocast
from hvdac.torchkit.feature_matching import feature_matching
from hvdac.torchkit.layers import Options
from hvdac.torchkit.optimizer import Optimizer
from hvdac.torchkit.weights import constant_weights, shared_weights

Log = dict[str, list[Tensor]]  # scalars by name, which are summed at the end of the step


class Phase(NamedTuple):
    """Which of the two models a step updates, and whether the generator's output is judged."""

    generator: bool
    discriminator: bool
    adversarial: bool


@dataclass
class AdversarialStep:
    """The generator is the codec, with any parameters that the losses have."""

    codec: Codec
    discriminators: Sequence[Discriminator]
    losses: Mapping[str, Loss]
    loss_weights: Mapping[str, float]
    optimizers: Mapping[str, Optimizer]  # the generator's, and any discriminator's
    codebooks: CodebookTracker
    buffers: SharedBuffers
    allreduces: Allreduces
    options: Options
    batch_size: int  # over all ranks
    checks_codes: bool  # whether the first pass makes sure that the codes lie in their codebooks

    def __call__(self, micro_batches: Sequence[Batch], phase: Phase) -> dict[str, Tensor]:
        """Takes one step, and returns the scalars to log. It never reads from the device."""
        log: Log = defaultdict(list)
        self.codebooks.begin()
        self.buffers.remember()
        last_output = None
        if phase.discriminator:
            last_output = self._update_discriminator(micro_batches, phase, log)
        with torch.set_grad_enabled(phase.generator):
            all_finite = self._update_generator(micro_batches, last_output, phase, log)
        self.codebooks.finish(all_finite, may_revive=phase.generator)
        self.buffers.finish(all_finite)
        scalars = {name: _sum(values) for name, values in log.items()}
        weighted = [
            weight * scalars[f"loss/{name}"]
            for name, weight in self.loss_weights.items()
            if f"loss/{name}" in scalars
        ]
        return {"loss": _sum(weighted), **scalars, "skipped": ~all_finite, **self.codebooks.usage()}

    def _update_discriminator(
        self, micro_batches: Sequence[Batch], phase: Phase, log: Log
    ) -> CodecOutput:
        """Returns the codec's output for the last micro-batch, whose graph is kept for reuse."""
        optimizer = self.optimizers["discriminator"]
        optimizer.zero_grad()
        for batch in micro_batches:
            is_last = batch is micro_batches[-1]
            with torch.set_grad_enabled(is_last and phase.generator):
                output = self._reconstruct(batch)
            if is_last:
                optimizer.reduce_during_backward()
            real_and_fake = torch.cat([batch.audio, output.audio.detach()])
            targets = torch.arange(1, -1, -1, device=batch.audio.device)[:, None]  # 1 real, 0 fake
            for discriminator in self.discriminators:
                audio = discriminator.preprocess(real_and_fake)
                for scale in discriminator.scales():  # one at a time, to save memory
                    scores = self._judge(scale, audio)[0].reshape(2, -1)
                    loss, gradient = _least_squares(scores - targets, 2 * self._share(batch))
                    scores.backward(gradient)
                    log["loss/discriminator"].append(loss)
        log["gradient_norm/discriminator"].append(optimizer.step())
        return output

    def _update_generator(
        self, micro_batches: Sequence[Batch], output: CodecOutput | None, phase: Phase, log: Log
    ) -> Tensor:
        """Only measures the losses, outside its phase. Returns whether all gradients are finite."""
        optimizer = self.optimizers["generator"]
        if phase.generator:
            optimizer.zero_grad()
        for batch in reversed(micro_batches):
            if output is None or batch is not micro_batches[-1]:
                output = self._reconstruct(batch)
            loss = self._reconstruction_loss(output, batch, log)
            # It has no gradient if only the adversarial losses reach the parts that learn.
            roots, gradients = ([loss], [torch.ones_like(loss)]) if loss.requires_grad else ([], [])
            for discriminator in self.discriminators if phase.adversarial else ():
                fake = discriminator.preprocess(output.audio)
                roots.append(fake)
                gradients.append(self._adversarial_gradient(discriminator, fake, batch, log))
            if phase.generator:
                if batch is micro_batches[0]:
                    optimizer.reduce_during_backward()
                torch.autograd.backward(roots, gradients)  # one pass through the codec
            self.codebooks.observe(output)

        # These sums travel with the gradients, so that the ranks wait only once.
        self.codebooks.start_allreduce(may_revive=phase.generator)
        self.buffers.start_allreduce()
        if phase.discriminator:
            all_finite = log["gradient_norm/discriminator"][0] < math.inf
        else:
            all_finite = torch.ones((), dtype=torch.bool, device=loss.device)
        if not phase.generator:
            self.allreduces.wait()
            return all_finite
        norm = optimizer.step(allowed=all_finite)
        log["gradient_norm/generator"].append(norm)
        return all_finite & (norm < math.inf)

    def _reconstruct(self, batch: Batch) -> CodecOutput:
        """Runs the codec on whole frames, and returns fp32 audio of the batch's own length."""
        # A pass with no gradient is either repeated later, or made while the codec is not trained.
        buffers = nullcontext() if torch.is_grad_enabled() else self.buffers.unchanged()
        precision, length = autocast(batch.audio.device, self.options.dtype), batch.audio.shape[2]
        if batch.window and batch.lengths is not None:
            with precision, shared_weights(self.codec), buffers:
                output = self.codec.forward_from_codes(batch, batch.window)
            # No code stands for the zeros past a short recording's end.
            within = torch.arange(length, device=batch.audio.device) < batch.lengths[:, None, None]
            return dataclasses.replace(output, audio=output.audio[:, :, :length].float() * within)
        given = batch.audio if batch.downsampled is None else batch.downsampled
        missing = self.codec.padded_length(given.shape[2]) - given.shape[2]
        padded = nn.functional.pad(given, (0, missing)) if missing else given
        with precision, shared_weights(self.codec), buffers:
            output = self.codec(padded, batch.draws)
        checks.check_output(self.codec, padded, output)
        if self.checks_codes:
            self.checks_codes = False
            checks.check_range(self.codec, "forward", output.codes)
        return dataclasses.replace(output, audio=output.audio[:, :, :length].float())

    def _reconstruction_loss(self, output: CodecOutput, batch: Batch, log: Log) -> Tensor:
        """Returns the weighted sum of every loss that needs no discriminator."""
        per_example = {}
        for name, module in self.losses.items():  # one with a weight of 0 is only logged
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.loss_weights[name] > 0):
                per_example[name] = module(output, batch)
        all_trainable = torch.is_grad_enabled() and all(
            parameter.requires_grad for parameter in self.codec.parameters()
        )
        weighted = []
        for name, values in (per_example | output.losses).items():
            trains = all_trainable and name in self.losses and self.loss_weights[name] > 0
            checks.check_loss(name, values, len(batch.audio), needs_gradient=trains)
            loss = values.float().sum() / self.batch_size
            log[f"loss/{name}"].append(loss.detach())
            weighted.append(self.loss_weights[name] * loss)
        return _sum(weighted)

    def _adversarial_gradient(
        self, discriminator: Discriminator, fake: Tensor, batch: Batch, log: Log
    ) -> Tensor:
        """Returns the gradient of the adversarial and feature-matching losses for `fake`."""
        real = discriminator.preprocess(batch.audio)
        fake = fake.detach().requires_grad_(fake.requires_grad)
        share, weights, distances = self._share(batch), self.loss_weights, []
        for scale in discriminator.scales():
            with constant_weights(scale):
                scores, features = self._judge(scale, fake)
                loss, gradient = _least_squares(scores - 1, share, weights["adversarial"])
                log["loss/adversarial"].append(loss)
                roots = [(scores, gradient)]
                if features:
                    weight, real_features = share * weights["features"], self._judge(scale, real)[1]
                    distance, more = feature_matching(features, real_features, weight, self.options)
                    distances.append(distance)
                    roots += more
                    del features, real_features, more  # so that backward can free them as it goes
                if fake.requires_grad:
                    torch.autograd.backward([root for root, _ in roots], [g for _, g in roots])
                del roots
        log["loss/features"].append(share * _sum(distances or [fake.new_zeros(())]))
        return torch.zeros_like(fake) if fake.grad is None else fake.grad

    def _judge(self, scale: nn.Module, audio: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        with autocast(audio.device, self.options.dtype), shared_weights(scale):
            judgement = scale(audio)
        checks.check_judgement(scale, judgement, len(audio))
        scores, features = judgement
        return scores.float(), features

    def _share(self, batch: Batch) -> float:
        """Returns the part of the global batch that these examples are."""
        return len(batch.audio) / self.batch_size


def _least_squares(errors: Tensor, share: float, weight: float = 1) -> tuple[Tensor, Tensor]:
    """Returns `share` of the mean squared error, and `weight` times its gradient."""
    errors, scale = errors.detach(), share / errors.numel()
    flat = errors.flatten()
    loss = torch.addmv(flat[:1], flat[None], flat, beta=0, alpha=scale)[0]  # in one launch
    return loss, (2 * scale * weight) * errors


def _sum(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(scalars)).sum() if len(scalars) > 1 else scalars[0]

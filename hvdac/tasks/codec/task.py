"""Adversarial training of the codec, by the paper's recipe."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from dac import DAC
from dac.model import Discriminator
from torch import Tensor

from hvdac.data.sampler import Clips, Excerpts, keyed
from hvdac.engine.task import Mean, Metrics, State
from hvdac.tasks.codec import codebooks
from hvdac.tasks.codec.config import SHORTEST, CodecConfig, Origin
from hvdac.tasks.codec.generator import Quantized, reconstruct
from hvdac.tasks.codec.losses import discriminator_backward, generator_backward
from hvdac.tasks.codec.validation import validate
from hvdac.tasks.context import Context
from hvdac.torchkit.device import Stopwatch, choose_device, choose_dtype, pinned
from hvdac.torchkit.kernels.layers import Layers, drop_cached_weights
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.optimizer import Optimizer, from_state, to_state
from hvdac.util.console import say
from hvdac.util.settings import plain

_MEMORY = 0.99  # a step's factor on the counts of recent codes


class Batch(NamedTuple):
    audio: Tensor  # [examples, samples]
    kept: Tensor  # [examples]: the codebooks that quantizer dropout leaves


class CodecTask:
    Config = CodecConfig
    score = "mel_distance"

    def __init__(self, config: CodecConfig, context: Context, origin: Origin | None = None) -> None:
        """With an `origin`, the caller then gives rank 0 its weights, by `start_from`."""
        self.config, self.context, self._origin = config, context, origin
        cluster, compute = context.cluster, context.compute
        for store in (*context.train, context.valid):
            if store:
                config.model.check(store)
        self._excerpts = Excerpts(context.train, config.data, context.seed)
        self._clips = Clips(context.valid, config.data, SHORTEST) if context.valid else None
        per_step = self._excerpts.length * context.batch_size
        self.steps_per_epoch = math.ceil(self._excerpts.mix.total_samples() / per_step)

        frames, size = per_step / math.prod(config.model.encoder_rates), config.model.codebook_size
        if cluster.rank == 0 and 0 < config.revival() < (enough := math.ceil(4 * size / frames)):
            say(
                "Warning: with so few frames a step, codes in use will be taken for dead. Raise "
                f"codebooks.revive_after to {enough} or more, or set it to null."
            )

        self.device = device = choose_device(cluster, compute)
        dtype = choose_dtype(cluster, compute, device)
        fused = compute.compile and compile_kernels(device, dtype, quiet=cluster.local_rank > 0)
        self.layers = Layers(dtype, fused, compute.recompute)
        torch.manual_seed(int(keyed(context.seed, "weights").integers(2**63)))
        self.generator = DAC(**plain(config.model))
        rate = config.model.sample_rate
        self.discriminator = Discriminator(sample_rate=rate, **plain(config.discriminator))
        for model in (self.generator, self.discriminator):
            drop_cached_weights(model.to(device))
        for part in config.freeze:
            getattr(self.generator, part).requires_grad_(False)

        self._first_steps = config.first_steps(origin)
        self.learns_from = self._first_steps["generator"]
        self._optimizers = {
            name: Optimizer(name, getattr(self, name), config.optimizer, max_norm, cluster, average)
            for name, max_norm, average in (
                ("generator", config.clip.generator, config.average),
                ("discriminator", config.clip.discriminator, None),
            )
        }
        shape = config.model.n_codebooks, config.model.codebook_size
        self._recent_codes, self._idle_codes = (torch.zeros(shape, device=device) for _ in range(2))

    def __str__(self) -> str:
        size = sum(parameter.numel() for parameter in self.generator.parameters()) / 1e6
        precision = "fp32" if self.layers.dtype == torch.float32 else "bf16"
        mix = ", ".join(f"{name} {weight:g}" for name, weight in self._excerpts.mix.weights.items())
        late = (
            f" The {name} starts to learn after {step:,} steps."
            for name, step in self._first_steps.items()
            if step
        )
        return (
            f"A codec of {size:.1f}M parameters, in {precision} on {self.device.type} (threads a "
            f"rank: {torch.get_num_threads()}). Groups and weights: {mix}.{''.join(late)}"
        )

    def start_from(self, generator: dict[str, Tensor], critics: dict[str, Tensor] | None) -> None:
        self.generator.load_state_dict(generator)
        self._optimizers["generator"].restart_average()
        if critics:
            self.discriminator.load_state_dict(critics)

    def batch(self, step: int) -> Batch:
        positions = self.context.positions(step)
        audio = np.stack([self._excerpts[position] for position in positions])
        kept = np.array([self._codebooks_kept(position) for position in positions])
        return Batch(pinned(audio, self.device), pinned(kept, self.device))

    def _codebooks_kept(self, position: int) -> int:
        random = keyed(self.context.seed, "dropout", position)
        most = self.config.model.n_codebooks
        dropped = random.random() < self.config.quantizer_dropout
        return int(random.integers(1, most + 1)) if dropped else most

    def describe(self, step: int) -> list[str]:
        size = self.context.batch_size
        return [str(self._excerpts.draw(step * size + i)) for i in range(size)]

    def train_batch(self, step: int, batch: Batch) -> Metrics:
        """Updates the discriminator, and then the generator against the updated one."""
        size = self.context.compute.micro_batch or len(batch.audio)
        audio, kept = (tensor.to(self.device, non_blocking=True).split(size) for tensor in batch)
        generate = functools.partial(reconstruct, self.layers, self.generator)
        age = {name: step - first for name, first in self._first_steps.items()}  # learns from 0 on
        critics = self.discriminator if age["discriminator"] >= 0 else None
        losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        waiting, last = Stopwatch(self.device), len(audio) - 1
        sound = torch.ones((), dtype=torch.bool, device=self.device)
        norms = {}

        if critics:
            optimizer = self._optimizers["discriminator"]
            optimizer.zero_grad()
            for i, real in enumerate(audio):
                # Only the last micro-batch keeps its graph; the others are generated again below.
                with torch.set_grad_enabled(i == last and age["generator"] >= 0):
                    fake, quantized = generate(real, kept[i])
                if i == last:
                    optimizer.reduce_during_backward()
                share = len(real) / self.context.batch_size
                judged = discriminator_backward(self.layers, critics, real, fake, share)
                losses["discriminator"] += judged
            norms["discriminator"] = optimizer.step(age["discriminator"], waiting)
            sound &= norms["discriminator"].isfinite()

        optimizer, seen = self._optimizers["generator"], []
        optimizer.zero_grad()
        with torch.set_grad_enabled(age["generator"] >= 0):
            for i, real in reversed(list(enumerate(audio))):
                if i != last or not critics:
                    fake, quantized = generate(real, kept[i])
                if i == 0 and age["generator"] >= 0:
                    optimizer.reduce_during_backward()
                share = len(real) / self.context.batch_size
                parts = self.layers, critics, real, fake, quantized, share, self.config
                for name, value in generator_backward(*parts).items():
                    losses[name] += value
                seen.append(quantized)
        if age["generator"] >= 0:
            norms["generator"] = optimizer.step(age["generator"], waiting, sound)
            sound &= norms["generator"].isfinite()

        self._track_codes(step, seen[::-1], sound, waiting)
        for_engine = {"skipped": Mean(~sound), "time/communication": Mean(waiting)}
        return self._metrics(age["generator"], len(batch.audio), losses, norms) | for_engine

    @torch.no_grad()
    def _track_codes(
        self, step: int, seen: Sequence[Quantized], sound: Tensor, waiting: Stopwatch
    ) -> None:
        """Counts the global batch's codes, and moves the dead ones to where its frames are."""
        cluster, model, patience = self.context.cluster, self.config.model, self.config.revival()
        counts = codebooks.count_codes(torch.cat([q.codes for q in seen]), model.codebook_size)
        sums = [cluster.allreduce("codes", counts)]
        if reviving := patience and step >= self.learns_from:
            own, size = torch.cat([q.queries for q in seen]), self.context.batch_size
            queries = own.new_zeros(size, *own.shape[1:])  # summing with zeros gathers them
            queries[self.context.positions(0).start :][: len(own)] = own
            sums.append(cluster.allreduce("queries", queries))
        with waiting.running():
            for wait in sums:
                wait()
        recent, idle = self._recent_codes, self._idle_codes
        recent.copy_((_MEMORY * recent + counts).where(sound, recent))
        idle.copy_(((idle + 1) * (counts == 0)).where(sound, idle))
        if reviving:
            queries = queries.flatten(0, 1).transpose(0, 1)  # [codebooks, frames, dim]
            order = keyed(self.context.seed, "revival", step).permutation(queries.shape[1])
            shuffle = pinned(order, self.device).to(self.device, non_blocking=True)
            revived, values = codebooks.replacements((idle >= patience) & sound, queries, shuffle)
            idle.masked_fill_(revived, 0)
            for number in range(model.n_codebooks):
                key = f"quantizer.quantizers.{number}.codebook.weight"
                self._optimizers["generator"].replace(key, revived[number, :, None], values[number])

    def _metrics(
        self, age: int, count: int, losses: dict[str, Tensor], norms: dict[str, Tensor]
    ) -> dict[str, Mean]:
        share, weights = count / self.context.batch_size, asdict(self.config.loss)
        total = sum(weights[name] * loss for name, loss in losses.items() if name in weights)
        seconds = count * self._excerpts.length / self.config.model.sample_rate
        metrics = {
            "loss": Mean(total, share),
            **{f"loss/{name}": Mean(loss, share) for name, loss in losses.items()},
            **{f"gradient_norm/{name}": Mean(norm) for name, norm in norms.items()},
            "learning_rate": Mean(self.config.optimizer.rate(age) if age >= 0 else 0),
            "audio_seconds": Mean(seconds, share),
            **codebooks.usage_metrics(self._recent_codes, least=_MEMORY**100),
        }
        if self.device.type == "cuda":
            metrics["memory/gpu_gib"] = Mean(torch.cuda.max_memory_allocated() / 2**30)
        return metrics

    def evaluate(self) -> Metrics:
        if self._clips is None:
            return {}
        with self._optimizers["generator"].averaged():
            return validate(self.layers, self.generator, self._clips, self.context.cluster)

    def state(self) -> State:
        facts = {
            "model": plain(self.config.model),
            "discriminator": plain(self.config.discriminator),
            "origin": self._origin and plain(self._origin),
        }
        return to_state(self._tensors()) | facts

    def restore(self, state: State) -> None:
        from_state(self._tensors(), state)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"recent_codes": self._recent_codes, "idle_codes": self._idle_codes}
        for name, optimizer in self._optimizers.items():
            tensors |= getattr(self, name).state_dict(prefix=f"{name}/")
            tensors |= {f"{name}_adamw/{key}": value for key, value in optimizer.tensors().items()}
        return tensors

"""Adversarial training of the codec, by the paper's recipe."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from dac import DAC
from dac.model import Discriminator
from torch import Tensor

from hvdac.data.prefetch import prefetched
from hvdac.data.sampler import Clips, Excerpts, keyed
from hvdac.engine.task import Audio, Mean, Metrics, State
from hvdac.settings import plain
from hvdac.tasks.codec.codebooks import count_codes, usage_metrics
from hvdac.tasks.codec.config import SHORTEST, CodecConfig
from hvdac.tasks.codec.discriminator import judge
from hvdac.tasks.codec.generator import Quantized, reconstruct
from hvdac.tasks.codec.layers import Layers, drop_cached_weights
from hvdac.tasks.codec.pointwise import Distance, compile_kernels
from hvdac.tasks.codec.spectra import mel_distance
from hvdac.tasks.context import Context
from hvdac.tasks.torchkit.device import Stopwatch, choose_device, choose_dtype, keep_freed_memory
from hvdac.tasks.torchkit.optimizer import Optimizer, from_state, to_state

_PREVIEWS = 3  # validation clips to listen to
_MEMORY = 0.99  # a step's factor on the counts of recent codes


class Batch(NamedTuple):
    audio: Tensor  # [examples, samples]
    kept: Tensor  # [examples]: the codebooks that quantizer dropout leaves


class CodecTask:
    Config = CodecConfig
    score = "mel_distance"

    def __init__(self, config: CodecConfig, context: Context) -> None:
        self.config, self.context = config, context
        cluster, compute = context.cluster, context.compute
        self._rate = config.model.sample_rate
        for store in (*context.train, context.valid):
            if store:
                config.check(store)
        self._excerpts = Excerpts(context.train, config.data, context.seed)
        self._clips = Clips(context.valid, config.data, SHORTEST) if context.valid else None
        per_step = self._excerpts.length * context.batch_size
        self.steps_per_epoch = math.ceil(self._excerpts.mix.total_samples() / per_step)

        self.device = device = choose_device(cluster, compute)
        if device.type == "cpu":
            keep_freed_memory()
        dtype = choose_dtype(cluster, compute, device)
        fused = compute.compile and compile_kernels(device, dtype, quiet=cluster.local_rank > 0)
        self.layers = Layers(dtype, fused, compute.recompute)
        torch.manual_seed(int(keyed(context.seed, "weights").integers(2**63)))
        self.generator = DAC(**plain(config.model))
        self.discriminator = Discriminator(sample_rate=self._rate, **plain(config.discriminator))
        for model in (self.generator, self.discriminator):
            drop_cached_weights(model.to(device))
        self._optimizers = {
            name: Optimizer(name, getattr(self, name), config.optimizer, max_norm, cluster)
            for name, max_norm in asdict(config.clip).items()
        }
        shape = config.model.n_codebooks, config.model.codebook_size
        self._recent_codes = torch.zeros(shape, device=device)

    def __str__(self) -> str:
        size = sum(parameter.numel() for parameter in self.generator.parameters()) / 1e6
        precision = "fp32" if self.layers.dtype == torch.float32 else "bf16"
        mix = ", ".join(f"{name} {weight:g}" for name, weight in self._excerpts.mix.weights.items())
        return (
            f"A codec of {size:.1f}M parameters, in {precision} on {self.device.type} (threads a "
            f"rank: {torch.get_num_threads()}). Groups and weights: {mix}."
        )

    def batches(self, start: int) -> Iterator[Batch]:
        return prefetched(self.batch, start)

    def batch(self, step: int) -> Batch:
        positions = self.context.positions(step)
        audio = torch.from_numpy(np.stack([self._excerpts[position] for position in positions]))
        kept = torch.tensor([self._codebooks_kept(position) for position in positions])
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # a new thread starts on GPU 0
                return Batch(audio.pin_memory(), kept.pin_memory())
        return Batch(audio, kept)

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
        count = len(batch.audio)
        size = self.context.compute.micro_batch or count
        audio, kept = (tensor.to(self.device, non_blocking=True).split(size) for tensor in batch)
        generate = functools.partial(reconstruct, self.layers, self.generator)
        # Each loss is a sum over examples, divided by the global batch: so ranks' gradients add.
        losses: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        counts, waiting, norms = torch.zeros_like(self._recent_codes), Stopwatch(self.device), {}
        last = len(audio) - 1

        optimizer = self._optimizers["discriminator"]
        optimizer.zero_grad()
        for i, real in enumerate(audio):
            # Only the last micro-batch keeps its graph; the others are generated again below.
            with torch.set_grad_enabled(i == last):
                fake, quantized = generate(real, kept[i])
            counts += count_codes(quantized.codes, counts.shape[1])
            if i == last:
                optimizer.reduce_during_backward()
            losses["discriminator"] += self._discriminator_backward(real, fake.detach())
        counted = self.context.cluster.allreduce("codes", counts)
        norms["discriminator"] = optimizer.step(step, waiting)

        optimizer = self._optimizers["generator"]
        optimizer.zero_grad()
        for i, real in reversed(list(enumerate(audio))):
            if i != last:
                fake, quantized = generate(real, kept[i])
            if i == 0:
                optimizer.reduce_during_backward()
            for name, value in self._generator_backward(real, fake, quantized).items():
                losses[name] += value
        norms["generator"] = optimizer.step(step, waiting, norms["discriminator"].isfinite())

        counted()
        sound = torch.stack(list(norms.values())).isfinite().all()
        self._recent_codes.copy_(
            (_MEMORY * self._recent_codes + counts).where(sound, self._recent_codes)
        )
        for_engine = {"skipped": Mean(~sound), "time/communication": Mean(waiting)}
        return self._metrics(step, count, losses, norms) | for_engine

    def _discriminator_backward(self, real: Tensor, fake: Tensor) -> Tensor:
        """The discriminators share nothing, so each runs and frees its activations in turn."""
        share = len(real) / self.context.batch_size
        both = self.discriminator.preprocess(torch.cat([real, fake]))
        total = real.new_zeros(())
        for critic in self.discriminator.discriminators:
            on_real, on_fake = judge(self.layers, critic, both)[0].chunk(2)
            loss = share * ((1 - on_real).square().mean() + on_fake.square().mean())
            loss.backward()
            total += loss.detach()
        return total

    def _generator_backward(
        self, real: Tensor, fake: Tensor, quantized: Quantized
    ) -> dict[str, Tensor]:
        share, weights = len(real) / self.context.batch_size, self.config.loss
        target, judged = (self.discriminator.preprocess(audio) for audio in (real, fake))
        # Each discriminator's gradient gathers here, and then goes through the generator once.
        seen = judged.detach().requires_grad_()
        losses = {name: real.new_zeros(()) for name in ("adversarial", "features")}
        for critic in self.discriminator.discriminators:
            frozen = self.layers.frozen()
            scores, maps = judge(frozen, critic, seen)
            pairs = zip(maps, judge(frozen, critic, target)[1], strict=True)
            features = torch.stack([Distance.apply(*pair, frozen.fused) for pair in pairs]).sum()
            adversarial = (1 - scores).square().mean()
            (share * (weights.adversarial * adversarial + weights.features * features)).backward()
            losses["adversarial"] += adversarial.detach()
            losses["features"] += features.detach()
        direct = {
            "mel": mel_distance(fake, real, self._rate),
            "commitment": quantized.commitment,
            "codebook": quantized.codebook,
        }
        total = (
            share * torch.stack([getattr(weights, k) * loss for k, loss in direct.items()]).sum()
        )
        torch.autograd.backward([total, judged], [None, seen.grad])
        return {name: share * loss.detach() for name, loss in (losses | direct).items()}

    def _metrics(
        self, step: int, count: int, losses: dict[str, Tensor], norms: dict[str, Tensor]
    ) -> dict[str, Mean]:
        share = count / self.context.batch_size
        total = sum(weight * losses[name] for name, weight in asdict(self.config.loss).items())
        metrics = {
            "loss": Mean(total, share),
            **{f"loss/{name}": Mean(loss, share) for name, loss in losses.items()},
            **{f"gradient_norm/{name}": Mean(norm) for name, norm in norms.items()},
            "learning_rate": Mean(self.config.optimizer.rate(step)),
            "audio_seconds": Mean(count * self._excerpts.length / self._rate, share),
            **usage_metrics(self._recent_codes, least=_MEMORY**100),
        }
        if self.device.type == "cuda":
            metrics["memory/gpu_gib"] = Mean(torch.cuda.max_memory_allocated() / 2**30)
        return metrics

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        if self._clips is None:
            return {}
        cluster, layers = self.context.cluster, self.layers.frozen()
        numbers = range(cluster.rank, len(self._clips), cluster.size)
        total, counts = torch.zeros((), device=self.device), torch.zeros_like(self._recent_codes)
        sounds = {}
        # Clips differ in length, and tuning cuDNN for each would cost more than it saves.
        tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        for number in numbers:
            clip = self._clips[number]
            real = torch.from_numpy(clip)[None].to(self.device)
            fake, quantized = reconstruct(layers, self.generator, real)
            total += mel_distance(fake, real, self._rate)
            counts += count_codes(quantized.codes, counts.shape[1])
            if number < _PREVIEWS:
                sounds[f"original/{number}"] = Audio(clip, self._rate)
                sounds[f"reconstruction/{number}"] = Audio(fake[0].cpu().numpy(), self._rate)
        torch.backends.cudnn.benchmark = tuning
        counts = torch.from_numpy(np.sum(cluster.allgather(counts.cpu().numpy()), axis=0))
        return {"mel_distance": Mean(total, len(numbers)), **usage_metrics(counts), **sounds}

    def state(self) -> State:
        return to_state(self._tensors()) | {"model": plain(self.config.model)}

    def restore(self, state: State) -> None:
        from_state(self._tensors(), state)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"recent_codes": self._recent_codes}
        for name, optimizer in self._optimizers.items():
            tensors |= getattr(self, name).state_dict(prefix=f"{name}/")
            tensors |= {f"{name}_adamw/{key}": value for key, value in optimizer.tensors().items()}
        return tensors

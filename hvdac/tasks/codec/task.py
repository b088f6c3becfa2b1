"""The task that trains a codec: it feeds, logs and saves the step."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from hvdac.codec.usage import strides_of
from hvdac.engine.task import Mean, Metrics, State
from hvdac.models.conv.networks import Decoder
from hvdac.sampling.mix import rng_for
from hvdac.scores.table import SCORES
from hvdac.tasks.codec import building
from hvdac.tasks.codec.batches import Batches, Tensors
from hvdac.tasks.codec.config import CodecConfig
from hvdac.tasks.codec.freezing import freeze
from hvdac.tasks.codec.planner import CodecPlanner
from hvdac.tasks.codec.step import Phase
from hvdac.tasks.codec.validation import Validation
from hvdac.tasks.context import Context
from hvdac.tasks.planner import Start
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.device import seed_torch, set_up_device
from hvdac.torchkit.layers import Options, set_options
from hvdac.torchkit.optimizer import from_state, to_state
from hvdac.util.console import say
from hvdac.util.settings import plain


class CodecTask:
    """Trains any `Codec` against discriminators, with the losses that the config names."""

    Config = CodecConfig
    run_planner = CodecPlanner()

    def __init__(
        self,
        config: CodecConfig,
        context: Context,
        start: Start | None = None,
        device: torch.device | None = None,
    ) -> None:
        """By default the weights are random, and the context's settings choose the device."""
        self.config, self.context, start = config, context, start or Start()
        self._origin, self._first_steps = start.origin, config.first_steps(start.origin)
        self._not_yet_frozen = config.phases.adversarial_freeze
        self.score, self.higher_is_better = config.score, not SCORES[config.score].lower_is_better
        self.learns_from = self._first_steps["generator"]

        self.device = device = device or set_up_device(context.cluster, context.compute)
        self.allreduces = Allreduces(context.cluster, device)
        self._models = models = building.build_models(config, context, device, start.weights)
        self.generator, self.discriminator, self.losses = (
            models.generator,
            models.discriminator,
            models.losses,
        )
        self._batches = batches = Batches(config, self.generator, context)
        self._excerpts = batches.excerpts
        samples_per_step = self._excerpts.length * context.batch_size
        self.steps_per_epoch = math.ceil(self._excerpts.mix.total_samples() / samples_per_step)
        self.steps = context.run_length(self.steps_per_epoch)
        self._validation = None
        if context.valid:
            scored = self.generator, batches.codebooks, context.valid
            self._validation = Validation(config, *scored, context.cluster)
        options = building.choose_options(config, context, device, models)
        self._step = building.build_step(
            config, context, models, options, self.allreduces, batches.frames, batches.codebooks
        )
        self._optimizers = self._step.optimizers
        self._use(options)
        self.runner = building.build_runner(self, config, context, models, self.allreduces, device)
        if self._origin and context.cluster.rank == 0 and self.steps <= self.learns_from:
            say(
                f"Warning: the run ends within the {self.learns_from:,} steps in which the "
                "discriminator learns alone, so the codec will not change. Train for longer, or "
                "lower phases.discriminator."
            )

    def __str__(self) -> str:
        size = sum(parameter.numel() for parameter in self.generator.parameters()) / 1e6
        precision = "fp32" if self.options.dtype == torch.float32 else "bf16"
        mix = ", ".join(f"{name} {weight:g}" for name, weight in self._excerpts.mix.weights.items())
        text = (
            f"A codec of {size:.3g}M parameters, in {precision} on {self.device.type} (threads for "
            f"each rank: {torch.get_num_threads()}). Groups and weights: {mix}."
        )
        by_duration = itertools.compress(self._excerpts.mix.weights, self._excerpts.mix.by_duration)
        if names := ", ".join(by_duration):
            text += f" Drawn by duration: {names}."
        has_channels = any(store.header["channels"] == "keep" for store in self.context.train)
        if has_channels and not self.config.is_stereo():
            text += f" It is mono, and takes kept channels by data.mono={self.config.data.mono}."
        if self.config.is_stereo():
            channels = np.concatenate([store.column("channels") for store in self.context.train])
            text += f" It is stereo, as are {(channels == 2).mean():.0%} of the recordings."
        if track := self.config.from_codes.track:
            text += f" Only its decoder learns, from the track {track}."
        for alignment in list(self._excerpts.alignments.values())[:1]:
            if alignment.is_exact:
                rule = self.config.data.level_rule()
                level = "" if isinstance(rule, tuple) else f", at {rule:g} LUFS for each recording"
                text += f" Excerpts are the very audio that the tracks were made from{level}."
            if alignment.loose:
                text += f" Lined up only to the nearest frame: {', '.join(alignment.loose)}."
        for name, step in self._first_steps.items():
            if step:
                text += f" The {name} starts to learn after step {step:,}."
        if parts := self.config.phases.adversarial_freeze:
            text += f" The adversarial phase does not train: {', '.join(parts)}."
        return text

    # What the engine asks of every task. See `hvdac.Task`.

    def batch(self, step: int) -> Tensors:
        return self._batches.read(step, self.device)

    def finished_audio(self, batch: Tensors) -> Tensor:
        """Returns the batch's excerpts as the step trains on them."""
        return self._batches.finish(batch)["audio"]

    def describe(self, step: int) -> list[str]:
        size = self.context.batch_size
        first = self.context.first_position + step * size
        return [str(self._excerpts.draw(first + i)) for i in range(size)]

    def train_batch(self, step: int, batch: Tensors) -> Metrics:
        phase = self._phase_at(step)
        if phase.adversarial and self._not_yet_frozen:
            self._optimizers["generator"].freeze(freeze(self.generator, self._not_yet_frozen))
            self._not_yet_frozen = ()
        alternate = phase._replace(discriminator=not phase.discriminator)
        scalars = self.runner(step, batch, phase, alternate)

        share = len(batch["audio"]) / self.context.batch_size
        metrics = {  # a loss is this rank's part of the batch's; the other scalars are global
            name: Mean(value, share if name.startswith("loss") else 1)
            for name, value in scalars.items()
        }
        schedule = step - self.learns_from, self.steps - self.learns_from
        rate = self.config.optimizer.rate(*schedule) if phase.generator else 0
        metrics |= {
            "skipped": Mean(scalars["skipped"].clone()),  # the engine keeps it past the next step
            "learning_rate": Mean(rate),
            "audio_seconds": Mean(batch["audio"][:, 0].numel() / self.generator.output_rate, share),
            "time/communication": Mean(self.allreduces.time_waited()),
        }
        if self.device.type == "cuda":
            metrics["memory/gpu_gib"] = Mean(torch.cuda.max_memory_allocated() / 2**30)
            metrics["memory/gpu_reserved_gib"] = Mean(torch.cuda.max_memory_reserved() / 2**30)
        return metrics

    def _phase_at(self, step: int) -> Phase:
        generator = step >= self._first_steps["generator"]
        adversarial = step >= self._first_steps.get("discriminator", math.inf)
        is_its_turn = not generator or (step + 1) % self.config.phases.discriminator_every == 0
        return Phase(generator, adversarial and is_its_turn, adversarial)

    def evaluate(self) -> Metrics:
        if self._validation is None:
            return {}
        with self._optimizers["generator"].ema_weights(), self._using(Options()):
            return self._validation()

    def state(self) -> State:
        used = slice(self._batches.codebooks)
        return to_state(self.tensors()) | {
            "model": self.config.model,
            "discriminator": self.config.discriminator,
            "origin": self._origin and plain(self._origin),
            "clips": self._validation.clip_names if self._validation else [],
            "loudness": self.config.data.level_rule(),
            "hop_length": int(self.generator.hop_length),
            "codebook_sizes": [int(size) for size in self.generator.codebook_sizes[used]],
            "codebook_strides": [int(stride) for stride in strides_of(self.generator)[used]],
            "code_width": int(self.generator.code_width()),
        }

    def restore(self, state: State) -> None:
        from_state(self.tensors(), state)

    # What the `StepRunner` asks of a task. See `StaticStep`.

    def run(self, inputs: Tensors, phase: Phase) -> Tensors:
        return self._step(self._batches.split(inputs), phase)

    def set_step(self, step: int) -> None:
        for name, first in self._first_steps.items():  # a schedule counts from the first update
            self._optimizers[name].set_step(max(step - first, 0), self.steps - first)
        self._step.codebooks.set_step(step)
        # This is for modules that use torch's own random numbers, as dropout does.
        seed_torch(
            rng_for(self.context.seed, "torch", step, self.context.cluster.rank), self.device
        )

    def hold_discriminator(self) -> None:
        if "discriminator" in self._optimizers:
            self._optimizers["discriminator"].hold()

    def use_fused_kernels(self, fused: bool) -> None:
        self._use(dataclasses.replace(self.options, fused=fused))

    @contextmanager
    def sparing(self, in_fp32: bool = True) -> Iterator[None]:
        micro_batch = self._batches.micro_batch
        # The plain step in fp32 takes about three times the fast step's memory for an example.
        held = min(micro_batch or math.inf, len(self.context.positions(0)))
        self._batches.micro_batch = 2 if held >= 6 else 1
        try:
            dtype = torch.float32 if in_fp32 else self.options.dtype
            with self._using(Options(dtype, recompute=self.options.recompute)):
                yield
        finally:
            self._batches.micro_batch = micro_batch

    @contextmanager
    def _using(self, options: Options) -> Iterator[None]:
        before = self.options
        self._use(options)
        try:
            yield
        finally:
            self._use(before)

    def _use(self, options: Options) -> None:
        self.options = self._step.options = options
        for model in self._models.all():
            set_options(model, options)
        if isinstance(decoder := getattr(self.generator, "decoder", None), Decoder):
            in_fp32 = dataclasses.replace(options, dtype=torch.float32)
            set_options(decoder.last_stages(self.config.fp32_stages), in_fp32)

    def gradients(self, phase: Phase) -> Tensors:
        return {
            f"{name}/{key}": gradient
            for name, optimizer in self._optimizers.items()
            if getattr(phase, name)
            for key, gradient in optimizer.gradients().items()
        }

    def tensors(self) -> dict[str, Tensor]:
        codebooks = self._step.codebooks
        tensors = {"recent_codes": codebooks.recent_counts, "idle_codes": codebooks.idle_steps}
        for name, optimizer in self._optimizers.items():
            tensors |= getattr(self, name).state_dict(prefix=f"{name}/")
            tensors |= {f"{name}_adamw/{key}": value for key, value in optimizer.tensors().items()}
        for key, tensor in self.losses.state_dict(prefix="losses/", keep_vars=True).items():
            # A loss's frozen parameters, such as a pretrained teacher's, are not the run's to save.
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                tensors[key] = tensor
        return tensors

"""The task that trains a codec: it builds the models, and feeds, logs and saves the step."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdac.cluster.protocol import Cluster
from hvdac.codec import checks
from hvdac.codec.usage import strides_of
from hvdac.codec.weights import Origin, check_replaceable, load_weights
from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.task import Mean, Metrics, State
from hvdac.formats.export import export
from hvdac.models.dac.model import DAC
from hvdac.models.interfaces import Codec
from hvdac.sampling.mix import keyed
from hvdac.sampling.sampler import EARLIER_DEFAULTS, Clips, Excerpts
from hvdac.scores.spectral import LONGEST_WINDOW
from hvdac.store.store import Store
from hvdac.tasks.codec.batches import Batches, Tensors
from hvdac.tasks.codec.branching import branch_state
from hvdac.tasks.codec.codebooks import CodebookTracker
from hvdac.tasks.codec.config import DAC_DISCRIMINATOR, CodecConfig, check_store, state_name
from hvdac.tasks.codec.freezing import check_freezing, freeze
from hvdac.tasks.codec.starting import Start, plan_start
from hvdac.tasks.codec.step import AdversarialStep, Phase
from hvdac.tasks.codec.validation import PREVIEWS, validate
from hvdac.tasks.context import Context, Init
from hvdac.tasks.hooks import BuiltInTask, ChecksStores, FineTunes
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.buffers import SharedBuffers
from hvdac.torchkit.device import choose_dtype, seed_torch, set_up_device
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.layers import Options, set_options
from hvdac.torchkit.muon import weight_matrices
from hvdac.torchkit.optimizer import Optimizer, from_state, to_state
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.torchkit.runner import StepRunner
from hvdac.util.console import say
from hvdac.util.outputs import Outputs
from hvdac.util.settings import plain

_EXPORT = "weights.pth"


class CodecTask(ChecksStores, FineTunes, BuiltInTask):
    """Trains any `Codec` against discriminators, with the losses that the config names."""

    Config = CodecConfig
    score = "mel_distance"
    fixed_in_branch = (*BuiltInTask.fixed_in_branch, "--init")
    earlier_defaults = EARLIER_DEFAULTS

    def __init__(self, config: CodecConfig, context: Context) -> None:
        self.config, self.context = config, context
        self.check_stores(config, context.train, [context.valid] if context.valid else [])
        self._excerpts = Excerpts(context.train, config.data, context.seed, config.is_stereo())
        self._clips = None
        if context.valid:
            self._clips = Clips(context.valid, config.data, LONGEST_WINDOW, config.is_stereo())
        previews = self._clips.recordings[:PREVIEWS] if self._clips else []
        self._clip_names = [context.valid.recording(i).id for i in previews if context.valid]
        samples_per_step = self._excerpts.length * context.batch_size
        self.steps_per_epoch = math.ceil(self._excerpts.mix.total_samples() / samples_per_step)

        self.device = self._set_up_device()
        self.allreduces = Allreduces(context.cluster, self.device)
        self._build_models()
        self._batches = Batches(self._excerpts, self.generator, config.quantizer_dropout, context)
        self._step = self._build_step()
        self.runner = self._build_runner()
        self._set_origin(None)
        self._warn_of_hasty_revival()

    def _set_up_device(self) -> torch.device:
        return set_up_device(self.context.cluster, self.context.compute)

    def _choose_options(self, models: nn.Module) -> Options:
        cluster, compute, device = self.context.cluster, self.context.compute, self.device
        dtype = choose_dtype(cluster, compute, device, models)
        # A CPU replays by recording torch's operations, and a compiled kernel is not one of them.
        is_recorded = device.type == "cpu" and compute.fast_step is True
        compiled = compute.compile and not is_recorded
        with_beta = self.config.model.get("activation") == "snake_beta"
        compiled = compiled and compile_kernels(device, dtype, cluster.local_rank > 0, with_beta)
        return Options(dtype, compiled, compute.recompute)

    def _build_models(self) -> None:
        config, rate = self.config, self.config.data_rate()
        seed_torch(keyed(self.context.seed, "weights"), self.device)
        self.generator: Codec = config.codec_part().build()
        checks.check_codec(self.generator)
        named = self._build_discriminators()
        self._discriminators = [one for one in named.values() if one.scales()]
        if named:
            named[DAC_DISCRIMINATOR] = named[DAC_DISCRIMINATOR].discriminators
        self.discriminator = nn.ModuleDict({state_name(name): one for name, one in named.items()})
        self._losses = {name: part.build(rate) for name, part in config.loss_parts().items()}
        self.losses = nn.ModuleDict({state_name(name): one for name, one in self._losses.items()})
        under_autocast = nn.ModuleList([self.generator, self.discriminator])
        self.options = self._choose_options(under_autocast)
        for model in (self.generator, self.discriminator, self.losses):
            set_options(model.to(self.device), self.options)
        check_freezing(self.generator, config)
        freeze(self.generator, config.freeze)
        self._not_yet_frozen = config.phases.adversarial_freeze

    def _build_discriminators(self) -> dict[str, Any]:
        """Returns the discriminators by name, or none if the run has no adversarial phase."""
        config = self.config
        # A user's loss is built next, and may freeze random weights that no checkpoint holds. So
        # that it gets the same ones in every branch, their random numbers are drawn in any case.
        has_users_loss = any(":" in part.name for part in config.loss_parts().values())
        if not (config.is_adversarial() or has_users_loss):
            return {}
        parts = config.discriminator_parts().items()
        built = {name: part.build(config.data_rate()) for name, part in parts}
        return built if config.is_adversarial() else {}

    def _build_step(self) -> AdversarialStep:
        config, allreduces = self.config, self.allreduces
        generator_parameters = [
            *self.generator.named_parameters(remove_duplicate=False),
            *self.losses.named_parameters("losses"),
        ]
        matrices = weight_matrices(self.generator, self.discriminator, self.losses)
        self._optimizers = {
            name: Optimizer(
                name,
                parameters,
                config.optimizer.of(name),
                max_norm,
                allreduces,
                ema_decay,
                matrices=matrices - set(self.generator.codebooks()),
                dtype=self.options.dtype,
            )
            for name, parameters, max_norm, ema_decay in (
                ("generator", generator_parameters, config.clip.generator, config.average),
                (
                    "discriminator",
                    self.discriminator.named_parameters(),
                    config.clip.discriminator,
                    None,
                ),
            )
            if name == "generator" or config.is_adversarial()
        }
        codebooks = CodebookTracker(
            self.generator,
            config.codebooks.revive_after,
            self._batches.frames,
            self.context,
            self._optimizers["generator"],
            allreduces,
        )
        return AdversarialStep(
            codec=self.generator,
            discriminators=self._discriminators,
            losses=self._losses,
            loss_weights=config.loss_weights(),
            generator_optimizer=self._optimizers["generator"],
            discriminator_optimizer=self._optimizers.get("discriminator"),
            codebooks=codebooks,
            buffers=SharedBuffers([self.generator, self.discriminator, self.losses], allreduces),
            allreduces=allreduces,
            options=self.options,
            batch_size=self.context.batch_size,
            checks_codes=":" in config.model["type"] and self.device.type != "meta",
        )

    def _build_runner(self) -> StepRunner:
        compute, on_gpu = self.context.compute, self.device.type == "cuda"
        modules = [self.generator, *self._discriminators, *self._losses.values()]
        eager = [type(one).__name__ for one in modules if not vars(type(one)).get("replayable")]
        if eager and on_gpu and compute.fast_step == "auto" and self.context.cluster.rank == 0:
            say(f"The step is not replayed as CUDA graphs, since {eager[0]} is not `replayable`.")
        return StepRunner(
            self,
            self.allreduces,
            self.device,
            compute.fast_step,
            graphs=compute.fast_step is True or (on_gpu and not eager),
            fused=on_gpu and compute.compile and not compute.deterministic,
        )

    def _set_origin(self, origin: Origin | None) -> None:
        self._origin, self._first_steps = origin, self.config.first_steps(origin)
        self.learns_from = self._first_steps["generator"]

    def _warn_of_hasty_revival(self) -> None:
        codec = self.generator
        frames = self._batches.frames * self.context.batch_size / max(strides_of(codec), default=1)
        enough = math.ceil(4 * max(codec.codebook_sizes, default=0) / frames)
        revive_after = self._step.codebooks.revive_after
        if self.context.cluster.rank == 0 and revive_after and revive_after < enough:
            say(
                "Warning: with so few frames in a step, codes in use will be taken for dead. Raise "
                f"codebooks.revive_after to {enough} or more, or set it to null."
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
        for name, step in self._first_steps.items():
            if step:
                text += f" The {name} starts to learn after step {step:,}."
        if parts := self.config.phases.adversarial_freeze:
            text += f" The adversarial phase does not train: {', '.join(parts)}."
        return text

    # What `hvdac train` may ask of a task. See hvdac/tasks/hooks.py.

    @staticmethod
    def check_stores(config: CodecConfig, train: Sequence[Store], scored: Sequence[Store]) -> None:
        for store in (*train, *scored):
            check_store(store, config)

    @staticmethod
    def plan_start(
        config: CodecConfig,
        init: Init,
        run: Path,
        parent: Checkpoint | None,
        cluster: Cluster,
    ) -> Start:
        return plan_start(config, init, run, parent, cluster)

    def start_from(self, start: Start, steps: int) -> None:
        self._set_origin(start.origin)
        if start.weights:
            start.load_into(self.generator, self.discriminator, self.losses)
            self._optimizers["generator"].restart_ema()
        if start.origin and self.context.cluster.rank == 0 and steps <= self.learns_from:
            say(
                f"Warning: the run ends within the {self.learns_from:,} steps in which the "
                "discriminator learns alone, so the codec will not change. Train for longer, or "
                "lower phases.discriminator."
            )

    def optimizers(self) -> dict[str, tuple[OptimizerConfig, int]]:
        settings = self.config.optimizer
        return {name: (settings.of(name), first) for name, first in self._first_steps.items()}

    def branch_state(self, parent: Checkpoint) -> State:
        return branch_state(self.config, self.state(), parent)

    @staticmethod
    def check_export(start: Start, run: Path) -> None:
        if start.config.model["type"] == "dac":
            check_replaceable(run / _EXPORT, "dac", Outputs(), start.origin)

    def export(self, checkpoint: Path, run: Path) -> None:
        if type(self.generator) is DAC:
            weights = load_weights(checkpoint)
            check_replaceable(run / _EXPORT, "dac", Outputs(), weights.origin)
            export(weights.build(), weights.as_model(), run / _EXPORT, "dac")
            say(f"Exported it to {run / _EXPORT}.")

    # What the engine asks of every task. See `hvdac.Task`.

    def batch(self, step: int) -> Tensors:
        return self._batches.read(step, self.device)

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
        if self._clips is None:
            return {}
        with self._optimizers["generator"].ema_weights():
            return validate(self.generator, self._clips, self.options.dtype, self.context.cluster)

    def state(self) -> State:
        return to_state(self.tensors()) | {
            "model": self.config.model,
            "discriminator": self.config.discriminator,
            "origin": self._origin and plain(self._origin),
            "clips": self._clip_names,
            "loudness": self.config.data.level_rule(),
            "hop_length": int(self.generator.hop_length),
            "codebook_sizes": [int(size) for size in self.generator.codebook_sizes],
            "codebook_strides": [int(stride) for stride in strides_of(self.generator)],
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
        seed_torch(keyed(self.context.seed, "torch", step, self.context.cluster.rank), self.device)

    def hold_discriminator(self) -> None:
        if "discriminator" in self._optimizers:
            self._optimizers["discriminator"].hold()

    def use_fused_kernels(self, fused: bool) -> None:
        self._use(dataclasses.replace(self.options, fused=fused))

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        options, micro_batch = self.options, self._batches.micro_batch
        # The plain step in fp32 takes about three times the fast step's memory for an example.
        held = min(micro_batch or math.inf, len(self.context.positions(0)))
        self._batches.micro_batch = 2 if held >= 6 else 1
        self._use(Options(recompute=options.recompute))
        try:
            yield
        finally:
            self._batches.micro_batch = micro_batch
            self._use(options)

    def _use(self, options: Options) -> None:
        self.options = self._step.options = options
        for model in (self.generator, self.discriminator, self.losses):
            set_options(model, options)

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

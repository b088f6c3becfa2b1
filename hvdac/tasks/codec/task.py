"""The task that trains a codec: it builds the models, and feeds, logs and saves the step."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from hvdac.cluster.protocol import Cluster
from hvdac.data.sampler import Clips, Excerpts, keyed
from hvdac.data.store import Store
from hvdac.engine.task import Mean, Metrics, State
from hvdac.models.dac.export import export_dac
from hvdac.models.dac.model import DAC
from hvdac.models.interfaces import Codec
from hvdac.scores.spectral import LONGEST_WINDOW
from hvdac.tasks.codec import checks
from hvdac.tasks.codec.batches import Batches, Tensors
from hvdac.tasks.codec.codebooks import CodebookTracker
from hvdac.tasks.codec.config import CodecConfig, Origin, check_store
from hvdac.tasks.codec.starting import Start, plan_start
from hvdac.tasks.codec.step import AdversarialStep, Phase
from hvdac.tasks.codec.validation import validate
from hvdac.tasks.codec.weights import load_weights
from hvdac.tasks.context import Context, Init
from hvdac.tasks.hooks import ChecksStores, FineTunes
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.buffers import SharedBuffers
from hvdac.torchkit.device import choose_dtype, seed_torch, set_up_device
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.layers import Options, set_options
from hvdac.torchkit.optimizer import Optimizer, from_state, to_state
from hvdac.util.console import say
from hvdac.util.errors import UserError
from hvdac.util.settings import plain


class CodecTask(ChecksStores, FineTunes):
    """Trains any `Codec` against discriminators, with the losses that the config names."""

    Config = CodecConfig
    score = "mel_distance"

    def __init__(self, config: CodecConfig, context: Context) -> None:
        self.config, self.context = config, context
        self.check_stores(config, context.train, [context.valid] if context.valid else [])
        self._excerpts = Excerpts(context.train, config.data, context.seed)
        self._clips = Clips(context.valid, config.data, LONGEST_WINDOW) if context.valid else None
        samples_per_step = self._excerpts.length * context.batch_size
        self.steps_per_epoch = math.ceil(self._excerpts.mix.total_samples() / samples_per_step)

        cluster, compute = context.cluster, context.compute
        self.device = set_up_device(cluster, compute)
        dtype = choose_dtype(cluster, compute, self.device)
        fused = compute.compile and compile_kernels(self.device, dtype, cluster.local_rank > 0)
        self.options = Options(dtype, fused, compute.recompute)
        self._build_models()
        self._batches = Batches(self._excerpts, self.generator, config.quantizer_dropout, context)
        self._step = self._build_step()
        self._set_origin(None)
        self._warn_of_hasty_revival()

    def _build_models(self) -> None:
        config, rate = self.config, self.config.model["sample_rate"]
        seed_torch(keyed(self.context.seed, "weights"), self.device)
        self.generator: Codec = config.codec_part().build()
        checks.check_codec(self.generator)
        named = {name: part.build(rate) for name, part in config.discriminator_parts().items()}
        self._discriminators = [one for one in named.values() if one.scales()]
        # The prefixes keep a user's names apart from the attributes of a `ModuleDict`.
        self.discriminator = nn.ModuleDict({"discriminators": named.pop("").discriminators})
        self.discriminator.update({f"named_{name}": one for name, one in named.items()})
        self._losses = {name: part.build(rate) for name, part in config.loss_parts().items()}
        self.losses = nn.ModuleDict({f"named_{name}": one for name, one in self._losses.items()})
        for model in (self.generator, self.discriminator, self.losses):
            set_options(model.to(self.device), self.options)
        _freeze(self.generator, config.freeze)

    def _build_step(self) -> AdversarialStep:
        config, allreduces = self.config, Allreduces(self.context.cluster, self.device)
        generator_parameters = [
            *self.generator.named_parameters(remove_duplicate=False),
            *self.losses.named_parameters("losses"),
        ]
        self._optimizers = {
            name: Optimizer(name, parameters, config.optimizer, max_norm, allreduces, ema_decay)
            for name, parameters, max_norm, ema_decay in (
                ("generator", generator_parameters, config.clip.generator, config.average),
                (
                    "discriminator",
                    self.discriminator.named_parameters(),
                    config.clip.discriminator,
                    None,
                ),
            )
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
            discriminator_optimizer=self._optimizers["discriminator"],
            codebooks=codebooks,
            buffers=SharedBuffers([self.generator, self.discriminator, self.losses], allreduces),
            allreduces=allreduces,
            options=self.options,
            batch_size=self.context.batch_size,
        )

    def _set_origin(self, origin: Origin | None) -> None:
        self._origin, self._first_steps = origin, self.config.first_steps(origin)
        self.learns_from = self._first_steps["generator"]

    def _warn_of_hasty_revival(self) -> None:
        frames = self._excerpts.length * self.context.batch_size / self.generator.hop_length
        enough = math.ceil(4 * max(self.generator.codebook_sizes) / frames)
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
            f"A codec of {size:.1f}M parameters, in {precision} on {self.device.type} (threads for "
            f"each rank: {torch.get_num_threads()}). Groups and weights: {mix}."
        )
        if any(store.header["channels"] == "keep" for store in self.context.train):
            text += f" It is mono, and takes kept channels by data.mono={self.config.data.mono}."
        for name, step in self._first_steps.items():
            if step:
                text += f" The {name} starts to learn after {step:,} steps."
        return text

    # What `hvdac train` may ask of a task. See hvdac/tasks/hooks.py.

    @staticmethod
    def check_stores(config: CodecConfig, train: Sequence[Store], scored: Sequence[Store]) -> None:
        for store in (*train, *scored):
            check_store(store, config.model["sample_rate"])

    @staticmethod
    def plan_start(config: CodecConfig, init: Init | None, run: Path, cluster: Cluster) -> Start:
        return plan_start(config, init, run, cluster)

    def start_from(self, start: Start, steps: int) -> None:
        self._set_origin(start.origin)
        if start.weights:
            start.load_into(self.generator, self.discriminator)
            self._optimizers["generator"].restart_ema()
        if start.origin and self.context.cluster.rank == 0 and steps <= self.learns_from:
            say(
                f"Warning: the run ends within the {self.learns_from:,} steps in which the "
                "discriminator learns alone, so the codec will not change. Train for longer, or "
                "lower phases.discriminator."
            )

    def export(self, checkpoint: Path, run: Path) -> None:
        if type(self.generator) is DAC:
            weights = load_weights(checkpoint)
            export_dac(weights.build_dac(), weights.loudness, run / "weights.pth")
            say(f"Exported it to {run / 'weights.pth'}.")

    # What the engine asks of every task. See `hvdac.Task`.

    def batch(self, step: int) -> Tensors:
        return self._batches.read(step, self.device)

    def describe(self, step: int) -> list[str]:
        size = self.context.batch_size
        return [str(self._excerpts.draw(step * size + i)) for i in range(size)]

    def train_batch(self, step: int, batch: Tensors) -> Metrics:
        # Each model's learning rate counts from its own first update.
        updates = {name: step - first for name, first in self._first_steps.items()}
        for name, optimizer in self._optimizers.items():
            optimizer.set_step(max(updates[name], 0))
        self._step.codebooks.set_step(step)
        # For modules that use torch's own random numbers, as dropout does.
        seed_torch(keyed(self.context.seed, "torch", step, self.context.cluster.rank), self.device)
        phase = Phase(updates["generator"] >= 0, updates["discriminator"] >= 0)
        on_device = {name: one.to(self.device, non_blocking=True) for name, one in batch.items()}
        scalars = self._step(self._batches.split(on_device), phase)
        rate = self.config.optimizer.rate(updates["generator"]) if phase.generator else 0
        return self._metrics(scalars, len(batch["audio"])) | {"learning_rate": Mean(rate)}

    def _metrics(self, scalars: dict[str, Tensor], examples: int) -> dict[str, Mean]:
        share = examples / self.context.batch_size
        weighted = [
            weight * scalars[f"loss/{name}"]
            for name, weight in self._step.loss_weights.items()
            if f"loss/{name}" in scalars
        ]
        metrics = {"loss": Mean(sum(weighted), share)}
        for name, value in scalars.items():  # a loss is this rank's part; the others are global
            metrics[name] = Mean(value, share if name.startswith("loss/") else 1)
        seconds = examples * self._excerpts.length / self.generator.sample_rate
        metrics["audio_seconds"] = Mean(seconds, share)
        metrics["time/communication"] = Mean(self._step.allreduces.time_waited())
        if self.device.type == "cuda":
            metrics["memory/gpu_gib"] = Mean(torch.cuda.max_memory_allocated() / 2**30)
        return metrics | self._step.codebooks.metrics()

    def evaluate(self) -> Metrics:
        if self._clips is None:
            return {}
        with self._optimizers["generator"].ema_weights():
            return validate(self.generator, self._clips, self.options.dtype, self.context.cluster)

    def state(self) -> State:
        return to_state(self._tensors()) | {
            "model": self.config.model,
            "discriminator": self.config.discriminator,
            "origin": self._origin and plain(self._origin),
            "loudness": self.config.data.loudness,
            "hop_length": int(self.generator.hop_length),
            "codebook_sizes": [int(size) for size in self.generator.codebook_sizes],
        }

    def restore(self, state: State) -> None:
        from_state(self._tensors(), state)

    def _tensors(self) -> dict[str, Tensor]:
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


def _freeze(codec: Codec, names: Sequence[str]) -> None:
    for name in names:
        try:
            codec.get_submodule(name).requires_grad_(False).eval()
        except AttributeError as error:
            parts = ", ".join(name for name, _ in codec.named_children())
            raise UserError(
                f"freeze names {name!r}, but the parts of {type(codec).__name__} are: {parts}."
            ) from error
    if not any(parameter.requires_grad for parameter in codec.parameters()):
        raise UserError("freeze leaves the codec nothing to learn. Name fewer parts.")

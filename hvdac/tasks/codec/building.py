"""Builds a codec's models, optimizers and step, with the weights that the run starts from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hvdac.formats.weights import Weights, misfits
from hvdac.models import checks
from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.hub_codec import HubCodec
from hvdac.models.interfaces import Codec, Discriminator, Loss, is_replayable
from hvdac.sampling.mix import rng_for
from hvdac.tasks.codec.codebooks import CodebookTracker
from hvdac.tasks.codec.config import DAC_DISCRIMINATOR, CodecConfig, state_name
from hvdac.tasks.codec.freezing import check_freezing, freeze, keep_only_decoder
from hvdac.tasks.codec.step import AdversarialStep
from hvdac.tasks.context import Context
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.buffers import SharedBuffers
from hvdac.torchkit.device import choose_dtype, seed_torch
from hvdac.torchkit.kernels.pointwise import compile_kernels
from hvdac.torchkit.layers import Options
from hvdac.torchkit.muon import weight_matrices
from hvdac.torchkit.optimizer import Optimizer
from hvdac.torchkit.step.check import StaticStep
from hvdac.torchkit.step.runner import StepRunner
from hvdac.util.console import say


@dataclass(frozen=True)
class Models:
    """A run's modules. The two `ModuleDict`s hold theirs by the names in a checkpoint."""

    generator: Codec
    discriminator: nn.ModuleDict
    losses: nn.ModuleDict
    discriminators: list[Discriminator]
    named_losses: dict[str, Loss]  # by their names in the config

    def all(self) -> list[nn.Module]:
        return [self.generator, self.discriminator, self.losses]


def build_models(
    config: CodecConfig, context: Context, device: torch.device, weights: Weights | None
) -> Models:
    """Builds the modules on a device, with random weights or those of --init."""
    seed_torch(rng_for(context.seed, "weights"), device)
    generator: Codec = config.codec_part().build()
    checks.check_codec(generator)
    named = _build_discriminators(config)
    discriminators = [one for one in named.values() if one.scales()]
    if named:
        named[DAC_DISCRIMINATOR] = named[DAC_DISCRIMINATOR].discriminators
    losses = {name: part.build(config.data_rate()) for name, part in config.loss_parts().items()}
    for loss in losses.values():
        loss.build_for(generator, context.train)
    models = Models(
        generator, _by_state_name(named), _by_state_name(losses), discriminators, losses
    )
    if weights:  # which planning has cut down to what the codec and the discriminators take
        generator.load_state_dict(weights.generator, strict=False)
        models.discriminator.load_state_dict(weights.discriminator or {}, strict=False)
        learned = weights.losses or {}
        unfit = misfits(models.losses, learned)
        models.losses.load_state_dict({k: v for k, v in learned.items() if k not in unfit}, False)
    for model in models.all():
        model.to(device)
    if config.from_codes.track:
        keep_only_decoder(generator)
    check_freezing(generator, config)
    freeze(generator, config.freeze)
    return models


def choose_options(
    config: CodecConfig, context: Context, device: torch.device, models: Models
) -> Options:
    """Chooses the precision, and compiles the kernels that the plain step uses."""
    cluster, compute = context.cluster, context.compute
    under_autocast = nn.ModuleList([models.generator, models.discriminator])
    dtype = choose_dtype(cluster, compute, device, under_autocast)
    if isinstance(models.generator, HubCodec) and compute.precision == "auto":
        dtype = torch.float32  # autocast would round the last layers too, and the audio itself
    # A CPU replays by recording torch's operations, and a compiled kernel is not one of them.
    compiled = compute.compile and not (device.type == "cpu" and compute.fast_step is True)
    if compiled and device.type != "meta":
        with_beta = config.model.get("activation") == "snake_beta"
        is_mixed = config.fp32_stages and isinstance(models.generator, ConvCodec)
        types = dict.fromkeys([dtype, torch.float32 if is_mixed else dtype])
        compiled = all(compile_kernels(device, x, cluster.local_rank > 0, with_beta) for x in types)
    return Options(dtype, compiled, compute.recompute)


def build_step(
    config: CodecConfig,
    context: Context,
    models: Models,
    options: Options,
    allreduces: Allreduces,
    frames: int,
    codebooks: int,
) -> AdversarialStep:
    """Builds the step, with an optimizer for each model.

    `frames` and `codebooks` are the most that one example has.
    """
    codec, changing = models.generator, models.all()
    if config.from_codes.track:  # a frozen quantizer may hold its codebooks as large buffers
        changing[:1] = map(codec.get_submodule, codec.decoder_parts())
    matrices = weight_matrices(*models.all()) - set(codec.codebooks())

    def optimizer(name: str, parameters: Any, ema_decay: float | None = None) -> Optimizer:
        arguments = config.optimizer.of(name), getattr(config.clip, name), allreduces, ema_decay
        return Optimizer(name, parameters, *arguments, matrices=matrices, dtype=options.dtype)

    own = codec.named_parameters(remove_duplicate=False)
    parameters = [*own, *models.losses.named_parameters("losses")]
    optimizers = {"generator": optimizer("generator", parameters, config.average)}
    if config.is_adversarial():
        optimizers["discriminator"] = optimizer(
            "discriminator", models.discriminator.named_parameters()
        )
    tracked = (
        codec,
        config.codebooks.revive_after,
        frames,
        codebooks,
        context,
        optimizers["generator"],
    )
    return AdversarialStep(
        codec=codec,
        discriminators=models.discriminators,
        losses=models.named_losses,
        loss_weights=config.loss_weights(),
        optimizers=optimizers,
        codebooks=CodebookTracker(*tracked, allreduces),
        buffers=SharedBuffers(changing, allreduces),
        allreduces=allreduces,
        options=options,
        batch_size=context.batch_size,
        checks_codes=":" in config.model["type"] and not next(codec.parameters()).is_meta,
    )


def build_runner(
    step: StaticStep,
    config: CodecConfig,
    context: Context,
    models: Models,
    allreduces: Allreduces,
    device: torch.device,
) -> StepRunner:
    """Returns what runs the step: on a GPU with fused kernels, and as graphs if it can be."""
    compute, on_gpu = context.compute, device.type == "cuda"
    modules = [models.generator, *models.discriminators, *models.named_losses.values()]
    eager = [type(one).__name__ for one in modules if not is_replayable(one)]
    if config.from_codes.track and ":" in config.model["type"]:  # its own word is of its `forward`
        eager.append(f"{type(models.generator).__name__}.decode")
    if eager and on_gpu and compute.fast_step == "auto" and context.cluster.rank == 0:
        say(f"The step is not replayed as CUDA graphs, since {eager[0]} is not `replayable`.")
    return StepRunner(
        step,
        allreduces,
        device,
        compute.fast_step,
        graphs=compute.fast_step is True or (on_gpu and not eager),
        fused=on_gpu and compute.compile and not compute.deterministic,
    )


def _build_discriminators(config: CodecConfig) -> dict[str, Any]:
    """Returns the discriminators by name, or none if the run has no adversarial phase."""
    # A user's loss is built next, and may freeze random weights that no checkpoint holds. So that
    # it gets the same ones in every branch, their random numbers are drawn in any case.
    has_users_loss = any(":" in part.name for part in config.loss_parts().values())
    if not (config.is_adversarial() or has_users_loss):
        return {}
    parts = config.discriminator_parts().items()
    built = {name: part.build(config.data_rate()) for name, part in parts}
    return built if config.is_adversarial() else {}


def _by_state_name(modules: dict[str, Any]) -> nn.ModuleDict:
    return nn.ModuleDict({state_name(name): one for name, one in modules.items()})

"""The recipe's losses, each of which also runs its own backward pass.

`share` is the examples' part of the global batch: so the gradients of ranks and micro-batches add.
The discriminators share nothing, so each runs and frees its activations in turn.
"""

import torch
from dac.model import Discriminator
from torch import Tensor

from hvdac.tasks.codec.config import CodecConfig
from hvdac.tasks.codec.discriminator import judge
from hvdac.tasks.codec.generator import Quantized
from hvdac.tasks.codec.spectra import mel_distance
from hvdac.torchkit.kernels.layers import Layers
from hvdac.torchkit.kernels.pointwise import Distance


def discriminator_backward(
    layers: Layers, critics: Discriminator, real: Tensor, fake: Tensor, share: float
) -> Tensor:
    both = critics.preprocess(torch.cat([real, fake.detach()]))
    total = real.new_zeros(())
    for critic in critics.discriminators:
        on_real, on_fake = judge(layers, critic, both)[0].chunk(2)
        loss = share * ((1 - on_real).square().mean() + on_fake.square().mean())
        loss.backward()
        total += loss.detach()
    return total


def generator_backward(
    layers: Layers,
    critics: Discriminator | None,
    real: Tensor,
    fake: Tensor,
    quantized: Quantized,
    share: float,
    config: CodecConfig,
) -> dict[str, Tensor]:
    """Only measures, if `fake` has no graph. Without `critics`, their two losses are left out."""
    weights = config.loss
    losses = {
        "mel": mel_distance(fake, real, config.model.sample_rate),
        "commitment": quantized.commitment,
        "codebook": quantized.codebook,
    }
    total = share * torch.stack([getattr(weights, k) * loss for k, loss in losses.items()]).sum()
    roots, gradients = [total], [torch.ones_like(total)]
    if critics:
        target, judged = (critics.preprocess(audio) for audio in (real, fake))
        # Each discriminator's gradient gathers here, and then goes through the generator once.
        seen = judged.detach().requires_grad_(fake.requires_grad)
        losses |= {name: real.new_zeros(()) for name in ("adversarial", "features")}
        for critic in critics.discriminators:
            frozen = layers.frozen()
            scores, maps = judge(frozen, critic, seen)
            pairs = zip(maps, judge(frozen, critic, target)[1], strict=True)
            features = torch.stack([Distance.apply(*pair, frozen.fused) for pair in pairs]).sum()
            adversarial = (1 - scores).square().mean()
            if fake.requires_grad:
                both = weights.adversarial * adversarial + weights.features * features
                (share * both).backward()
            losses["adversarial"] += adversarial.detach()
            losses["features"] += features.detach()
        roots.append(judged)
        gradients.append(seen.grad)
    if fake.requires_grad:
        torch.autograd.backward(roots, gradients)
    return {name: share * loss.detach() for name, loss in losses.items()}

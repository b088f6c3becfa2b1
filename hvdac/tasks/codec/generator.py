"""The codec's forward pass: encoder, residual quantizer and decoder."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from dac import DAC
from torch import Tensor

from hvdac.tasks.codec.layers import Layers, normalised


class Quantized(NamedTuple):
    latent: Tensor  # [batch, frames, latent_dim]
    codes: Tensor  # [batch, codebooks, frames]
    commitment: Tensor
    codebook: Tensor


def reconstruct(
    layers: Layers, model: DAC, audio: Tensor, kept: Tensor | None = None
) -> tuple[Tensor, Quantized]:
    """Audio [batch, samples] through the codec, with `kept` [batch] codebooks for each example."""
    length = audio.shape[1]
    padded = F.pad(audio, (0, padded_length(model, length) - length))
    quantized = quantize(model, layers(model.encoder, padded[:, None, :, None])[:, 0].float(), kept)
    return layers(model.decoder, quantized.latent[:, None])[:, 0, :length, 0], quantized


def padded_length(model: DAC, length: int) -> int:
    """Whole frames that decode to at least `length` samples: each odd stride loses one step."""
    lost = 0
    for stride in model.decoder_rates:
        lost = lost * stride + stride % 2
    hop = math.prod(model.encoder_rates)
    return int(-(-(length + lost) // hop) * hop)


def quantize(model: DAC, latent: Tensor, kept: Tensor | None = None) -> Quantized:
    """In fp32. The package would choose `kept` by row of the local batch, and so by rank."""
    residual, total = latent, torch.zeros_like(latent)
    commitment = codebook = latent.new_zeros(())
    codes = []
    for number, stage in enumerate(model.quantizer.quantizers):
        wanted = F.linear(residual, normalised(stage.in_proj).flatten(1), stage.in_proj.bias)
        with torch.no_grad():  # nearest on the unit sphere
            similarity = F.normalize(wanted, dim=-1) @ F.normalize(stage.codebook.weight).T
            codes.append(similarity.argmax(-1))
        chosen = F.embedding(codes[-1], stage.codebook.weight)
        passed = wanted + (chosen - wanted).detach()  # the straight-through estimator
        part = F.linear(passed, normalised(stage.out_proj).flatten(1), stage.out_proj.bias)
        used = 1.0 if kept is None else (number < kept)[:, None, None]
        commitment = commitment + ((wanted - chosen.detach()).square() * used).mean()
        codebook = codebook + ((chosen - wanted.detach()).square() * used).mean()
        total, residual = total + part * used, residual - part
    return Quantized(total, torch.stack(codes, 1), commitment, codebook)

"""The codec's forward pass: encoder, residual quantizer and decoder."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from dac import DAC
from torch import Tensor

from hvdac.torchkit.kernels.layers import Layers, normalised


class Quantized(NamedTuple):
    latent: Tensor  # [batch, frames, latent_dim]
    codes: Tensor  # [batch, codebooks, frames]
    queries: Tensor  # [batch, frames, codebooks, codebook_dim]: what each code stands in for
    commitment: Tensor
    codebook: Tensor


def reconstruct(
    layers: Layers, model: DAC, audio: Tensor, kept: Tensor | None = None
) -> tuple[Tensor, Quantized]:
    """Audio [batch, samples] through the codec, with `kept` [batch] codebooks for each example."""
    quantized = quantize(model, encode(layers, model, audio), kept)
    return _decode(layers, model, quantized.latent, audio.shape[1]), quantized


def at_bitrates(
    layers: Layers, model: DAC, audio: Tensor, codebooks: Iterable[int]
) -> tuple[dict[int, Tensor], Tensor]:
    """The reconstruction with each number of codebooks, and all the codes."""
    latent, fakes = encode(layers, model, audio), {}
    for kept in codebooks:
        quantized = quantize(model, latent, torch.full([len(audio)], kept, device=audio.device))
        fakes[kept] = _decode(layers, model, quantized.latent, audio.shape[1])
    return fakes, quantized.codes


def doublings(most: int) -> list[int]:
    """1, 2, 4, ..., `most`."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def encode(layers: Layers, model: DAC, audio: Tensor, length: int | None = None) -> Tensor:
    """The latent [batch, frames, latent_dim] of audio padded to `length`, or enough to decode."""
    length = length or padded_length(model, audio.shape[1])
    padded = F.pad(audio, (0, length - audio.shape[1]))
    return layers(model.encoder, padded[:, None, :, None])[:, 0].float()


def _decode(layers: Layers, model: DAC, latent: Tensor, length: int) -> Tensor:
    return layers(model.decoder, latent[:, None])[:, 0, :length, 0]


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
    codes, queries = [], []
    for number, stage in enumerate(model.quantizer.quantizers):
        wanted = F.linear(residual, normalised(stage.in_proj).flatten(1), stage.in_proj.bias)
        with torch.no_grad():  # nearest on the unit sphere
            similarity = F.normalize(wanted, dim=-1) @ F.normalize(stage.codebook.weight).T
            codes.append(similarity.argmax(-1))
        queries.append(wanted.detach())
        chosen = F.embedding(codes[-1], stage.codebook.weight)
        passed = wanted + (chosen - wanted).detach()  # the straight-through estimator
        part = F.linear(passed, normalised(stage.out_proj).flatten(1), stage.out_proj.bias)
        used = 1.0 if kept is None else (number < kept)[:, None, None]
        commitment = commitment + ((wanted - chosen.detach()).square() * used).mean()
        codebook = codebook + ((chosen - wanted.detach()).square() * used).mean()
        total, residual = total + part * used, residual - part
    return Quantized(total, torch.stack(codes, 1), torch.stack(queries, 2), commitment, codebook)

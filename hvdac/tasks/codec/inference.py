"""Passes recordings of any length through a trained codec, in bounded device memory."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import soxr
import torch
from dac import DAC
from torch import nn

from hvdac.cluster.protocol import Cluster
from hvdac.data.loudness import level, loudness
from hvdac.data.sampler import Sampling
from hvdac.data.store import Store
from hvdac.tasks.codec.generator import encode, quantize, reconstruct
from hvdac.tasks.codec.weights.sources import Weights
from hvdac.tasks.context import Compute
from hvdac.torchkit.device import choose_device
from hvdac.torchkit.kernels.layers import Layers

_CHUNK_SECONDS = 4
_READ = 1 << 22  # samples


def ready(weights: Weights, cluster: Cluster, kind: Literal["auto", "cpu", "cuda"]) -> DAC:
    """The model on this rank's device, in full fp32, so that a GPU gives the codes of a CPU."""
    device = choose_device(cluster, Compute(device=kind), tuned=False)
    torch.backends.cudnn.allow_tf32 = False
    return weights.build().to(device)


def levelling(store: Store, number: int) -> float:
    """The gain to the recipe's loudness, or less where the peak would pass 1, as in `compress`."""
    starts = range(0, store.lengths[number], _READ)
    peak = max(float(np.abs(store.audio(number, at, at + _READ)).max()) for at in starts)
    gain = 10 ** ((Sampling.loudness - store.recording(number).loudness) / 20)
    return float(np.float32(min(gain, 1 / (peak or 1))))


def _chunks(model: DAC, length: int, *parts: nn.Module) -> Iterator[tuple[slice, slice]]:
    """What to read, and what of that to keep, so that the `parts` give one whole pass's result."""
    reach, step = 0, 1  # `step` is the samples between a layer's inputs
    for layer in (layer for part in parts for layer in part.modules()):
        if isinstance(layer, nn.ConvTranspose1d):
            reach, step = reach + 2 * step, step // layer.stride[0]
        elif isinstance(layer, nn.Conv1d):
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            reach += step * (span if layer.stride[0] > 1 else span // 2)
            step *= layer.stride[0]
    hop = int(model.hop_length)
    margin, size = (math.ceil(n / hop) * hop for n in (reach, _CHUNK_SECONDS * model.sample_rate))
    for start in range(0, length, size):
        first = max(start - margin, 0)
        yield slice(first, start + size + margin), slice(start - first, start - first + size)


@torch.no_grad()
def codes_in_chunks(
    layers: Layers, model: DAC, read: Callable[[int, int], np.ndarray], length: int
) -> Iterator[np.ndarray]:
    """Codes [frames, codebooks] of the audio that `read(start, stop)` gives, padded to frames."""
    hop = int(model.hop_length)
    for span, kept in _chunks(model, length, model.encoder):
        audio = torch.from_numpy(read(span.start, span.stop)).to(model.device)
        latent = encode(layers, model, audio[None], math.ceil(len(audio) / hop) * hop)
        codes = quantize(model, latent[:, kept.start // hop : kept.stop // hop]).codes
        yield codes[0].T.cpu().numpy()


@torch.no_grad()
def round_trip(model: DAC, samples: np.ndarray) -> np.ndarray:
    """Of mono audio at the model's rate."""
    layers, pieces = Layers().frozen(), []
    for span, kept in _chunks(model, len(samples), model.encoder, model.decoder):
        chunk = torch.from_numpy(samples[span]).to(model.device)
        pieces.append(reconstruct(layers, model, chunk[None])[0][0, kept].cpu().numpy())
    return np.concatenate(pieces)


def reconstruct_recording(model: DAC, audio: np.ndarray, rate: int) -> np.ndarray:
    """Audio [frames, channels] comes back with its shape, rate and each channel's loudness."""
    result = np.zeros_like(audio)
    for channel, samples in enumerate(audio.T):
        if not (peak := float(np.abs(samples).max())):
            continue
        # At full scale, so that a very quiet recording is not under the meter's gate.
        given = soxr.resample(np.pad(samples / peak, (0, rate // 100)), rate, model.sample_rate)
        decoded = round_trip(model, level(given, model.sample_rate, Sampling.loudness))
        decoded = soxr.resample(decoded, model.sample_rate, rate)[: len(samples)]
        before, after = (loudness(x, rate) for x in (samples / peak, decoded))
        result[:, channel] = decoded * peak * 10 ** ((before - after) / 20)
    return result

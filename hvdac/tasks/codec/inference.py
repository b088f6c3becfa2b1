"""Passes recordings of any length through a trained codec, in bounded device memory."""

import math

import numpy as np
import soxr
import torch
from dac import DAC
from torch import nn

from hvdac.data.loudness import level, loudness
from hvdac.data.sampler import Sampling
from hvdac.tasks.codec.generator import reconstruct
from hvdac.tasks.codec.layers import Layers

_CHUNK_SECONDS = 10


def reach(model: DAC) -> int:
    """How far from an output sample an input sample can matter, rounded up to whole frames."""
    samples, step = 0, 1  # `step` is the samples between a layer's inputs
    for layer in (*model.encoder.modules(), *model.decoder.modules()):
        if isinstance(layer, nn.ConvTranspose1d):
            samples, step = samples + 2 * step, step // layer.stride[0]
        elif isinstance(layer, nn.Conv1d):
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            samples += step * (span if layer.stride[0] > 1 else span // 2)
            step *= layer.stride[0]
    return math.ceil(samples / model.hop_length) * int(model.hop_length)


@torch.no_grad()
def round_trip(model: DAC, samples: np.ndarray) -> np.ndarray:
    """Mono audio at the model's rate, in chunks that overlap enough to equal one whole pass."""
    layers, margin, hop = Layers().frozen(), reach(model), int(model.hop_length)
    size = math.ceil(_CHUNK_SECONDS * model.sample_rate / hop) * hop
    result = np.empty_like(samples)
    for start in range(0, len(samples), size):
        first = max(start - margin, 0)
        chunk = torch.from_numpy(samples[first : start + size + margin]).to(model.device)
        decoded = reconstruct(layers, model, chunk[None])[0][0]
        result[start : start + size] = decoded[start - first :][:size].cpu().numpy()
    return result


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

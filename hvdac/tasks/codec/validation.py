"""What a run measures of the codec on its validation clips."""

from collections import defaultdict

import numpy as np
import torch
from dac import DAC

from hvdac.cluster.protocol import Cluster
from hvdac.data.sampler import Clips
from hvdac.engine.task import Audio, Mean, Metrics
from hvdac.tasks.codec.codebooks import count_codes, usage_metrics
from hvdac.tasks.codec.generator import at_bitrates, doublings
from hvdac.tasks.codec.spectra import mel_distance
from hvdac.torchkit.kernels.layers import Layers

_PREVIEWS = 3  # clips to listen to
_AT_ALL_BITRATES = 8  # clips; each lower bitrate costs a pass of the decoder


@torch.no_grad()
def validate(layers: Layers, model: DAC, clips: Clips, cluster: Cluster) -> Metrics:
    layers, most, rate = layers.frozen(), model.n_codebooks, model.sample_rate
    counts = torch.zeros(most, model.codebook_size, device=model.device)
    distances, sounds = defaultdict(list), {}
    # Clips differ in length, and tuning cuDNN for each would cost more than it saves.
    tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    for number in range(cluster.rank, len(clips), cluster.size):
        clip, compared = clips[number], number < _AT_ALL_BITRATES
        real = torch.from_numpy(clip)[None].to(model.device)
        fakes, codes = at_bitrates(layers, model, real, doublings(most) if compared else [most])
        counts += count_codes(codes, model.codebook_size)
        found = {kept: mel_distance(fake, real, rate) for kept, fake in fakes.items()}
        distances["mel_distance"].append(found[most])
        for kept in found if compared else ():
            distances[f"mel_distance_with/{kept}"].append(found[kept])
        if number < _PREVIEWS:
            sounds[f"original/{number}"] = Audio(clip, rate)
            sounds[f"reconstruction/{number}"] = Audio(fakes[most][0].cpu().numpy(), rate)
    torch.backends.cudnn.benchmark = tuning
    counts = torch.from_numpy(np.sum(cluster.allgather(counts.cpu().numpy()), axis=0))
    means = {name: Mean(sum(values), len(values)) for name, values in distances.items()}
    return {**means, **usage_metrics(counts), **sounds}

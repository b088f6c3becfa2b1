"""What a run measures of the codec on its validation clips."""

from collections import defaultdict

import numpy as np
import torch

from hvdac.cluster.protocol import Cluster
from hvdac.data.sampler import Clips
from hvdac.engine.task import Audio, Mean, Metrics
from hvdac.models.interfaces import Codec
from hvdac.scores.spectral import mel_distance
from hvdac.tasks.codec.codebooks import count_codes, usage_metrics
from hvdac.tasks.codec.inference import at_bitrates, evaluating, usual_codebooks
from hvdac.torchkit.device import cudnn_flag

PREVIEWS = 3  # clips that are logged for listening
_AT_ALL_BITRATES = 8  # clips; each lower bitrate costs one more pass of the decoder


def validate(codec: Codec, clips: Clips, dtype: torch.dtype, cluster: Cluster) -> Metrics:
    """Scores this rank's share of the clips, by encoding and decoding them."""
    sizes, rate = torch.tensor(codec.codebook_sizes), codec.sample_rate
    counts = torch.zeros(len(sizes), int(sizes.max()))
    distances, sounds = defaultdict(list), {}
    # Clips differ in length, and benchmarking cuDNN for each would cost more than it saves.
    with evaluating(codec, dtype), cudnn_flag("benchmark", False):
        for number in range(cluster.rank, len(clips), cluster.size):
            clip, is_compared = clips[number], number < _AT_ALL_BITRATES
            codebooks = usual_codebooks(codec) if is_compared else [len(sizes)]
            fakes, codes = at_bitrates(codec, clip, codebooks)
            counts += count_codes(codes.cpu(), counts.shape[1])
            real = torch.from_numpy(clip).to(codes.device)
            for kept, fake in fakes.items():
                with torch.autocast(real.device.type, enabled=False):
                    distance = mel_distance(fake[None], real[None], rate)[0]
                if kept == len(sizes):
                    distances["mel_distance"].append(distance)
                if is_compared:
                    distances[f"mel_distance_with/{kept}"].append(distance)
            if number < PREVIEWS:
                sounds[f"original/{number}"] = Audio(clip, rate)
                sounds[f"reconstruction/{number}"] = Audio(fakes[len(sizes)].cpu().numpy(), rate)
    counts = torch.from_numpy(np.sum(cluster.allgather(counts.numpy()), axis=0))
    means = {name: Mean(sum(values), len(values)) for name, values in distances.items()}
    usage = {name: Mean(value) for name, value in usage_metrics(counts, sizes).items()}
    return {**means, **usage, **sounds}

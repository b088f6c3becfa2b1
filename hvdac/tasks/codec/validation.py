"""What a run measures of the codec on its validation clips."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from hvdac.cluster.protocol import Cluster
from hvdac.codec.inference import at_bitrates, evaluating, usual_codebooks
from hvdac.codec.usage import count_codes, strides_of, usage_metrics
from hvdac.engine.task import Audio, Mean, Metrics
from hvdac.models.interfaces import Codec
from hvdac.sampling.sampler import Clips
from hvdac.scores.signals import stereo_error
from hvdac.scores.spectral import mel_distance
from hvdac.torchkit.device import cudnn_flag

PREVIEWS = 3  # clips that are logged for listening
_AT_ALL_BITRATES = 8  # clips; each lower bitrate costs one more pass of the decoder


def validate(codec: Codec, clips: Clips, dtype: torch.dtype, cluster: Cluster) -> Metrics:
    """Scores this rank's share of the clips, by encoding and decoding them."""
    sizes, rate, settings = codec.codebook_sizes, codec.output_rate, usual_codebooks(codec)
    counts = torch.zeros(len(sizes), max(sizes, default=0))
    scores: dict[str, list[Any]] = defaultdict(list)
    sounds = {}
    # Clips differ in length, and benchmarking cuDNN for each would cost more than it saves.
    with evaluating(codec, dtype), cudnn_flag("benchmark", False):
        for number in range(cluster.rank, len(clips), cluster.size):
            clip, is_compared = clips[number], number < _AT_ALL_BITRATES and bool(sizes)
            fakes, codes = at_bitrates(
                codec, clip, rate, settings if is_compared else settings[-1:]
            )
            if sizes:
                counts += count_codes(codes.cpu(), counts.shape[1])
            gain = np.float32(clips.scoring_gain(clip))
            for kept, fake in fakes.items():
                real, own = (
                    torch.from_numpy(gain * one).to(codes.device)[None] for one in (clip, fake)
                )
                with torch.autocast(codes.device.type, enabled=False):
                    distance = mel_distance(own, real, rate)[0]
                if kept == settings[-1]:
                    scores["mel_distance"].append(distance)
                if is_compared:
                    scores[f"mel_distance_with/{kept}"].append(distance)
            if codec.audio_channels == 2:
                error = stereo_error(fakes[settings[-1]], clip, rate)
                if not math.isnan(error):  # as it is for a clip that is silent or too short
                    scores["stereo_error"].append(error)
            if number < PREVIEWS:
                sounds[f"original/{number}"] = Audio(clip.T, rate)
                sounds[f"reconstruction/{number}"] = Audio(fakes[settings[-1]].T, rate)
    counts = torch.from_numpy(np.sum(cluster.allgather(counts.numpy()), axis=0))
    usage = usage_metrics(counts, torch.tensor(sizes), torch.tensor(strides_of(codec)))
    means = {name: Mean(sum(values), len(values)) for name, values in scores.items()}
    return {**means, **{name: Mean(value) for name, value in usage.items()}, **sounds}

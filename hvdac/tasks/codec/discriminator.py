"""The discriminators' forward passes."""

import torch
import torch.nn.functional as F
from dac.model.discriminator import MPD, MRD
from torch import Tensor

from hvdac.tasks.codec.spectra import spectrum
from hvdac.torchkit.kernels.layers import Layers


def judge(layers: Layers, critic: MPD | MRD, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
    """One discriminator's scores and feature maps, for preprocessed audio [batch, samples].

    The values are the package's, in another order; examples stay apart along the first axis.
    """
    if isinstance(critic, MPD):
        inputs, stacks = [_columns(audio, critic.period)], [critic.convs]
    else:
        size, hop = critic.window_length, critic.window_length // 4
        edge = (size - hop) // 2  # so that there is one frame a hop
        padded = F.pad(audio, (edge, edge + -audio.shape[1] % hop), "reflect")
        bins = torch.view_as_real(spectrum(padded, size))  # [batch, frames, bins, 2]
        inputs, stacks = [bins[:, :, low:high] for low, high in critic.bands], critic.band_convs
    features, ends = [], []
    for x, stack in zip(inputs, stacks, strict=True):
        for layer in stack:
            x = layers(layer, x)
            features.append(x)
        ends.append(x)
    return layers(critic.conv_post, torch.cat(ends, 2)), features


def _columns(audio: Tensor, period: int) -> Tensor:
    """Every `period`-th sample, from each offset: [batch * period, 1, samples / period, 1]."""
    padded = F.pad(audio, (0, period - audio.shape[1] % period), "reflect")
    return padded.view(len(audio), -1, period).mT.reshape(len(audio) * period, 1, -1, 1)

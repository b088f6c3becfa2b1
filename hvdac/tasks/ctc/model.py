"""Residual convolutions from frames to characters. Padding changes no result."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.tasks.ctc.config import Model
from hvdac.tasks.ctc.inputs import Features

_KERNEL, _DILATIONS = 5, (1, 2, 4)


def stride(model: Model, features: Features) -> int:
    """Returns the number of input frames for each output."""
    return max(round(features.sample_rate / features.hop / model.frame_rate), 1)


def padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks arrays [frames, columns] into [batch, frames, columns], with zeros after each."""
    longest = max(map(len, arrays))
    return np.stack([np.pad(array, ((0, longest - len(array)), (0, 0))) for array in arrays])


class Recogniser(nn.Module):
    """Predicts a character, or a blank, for every `stride` input frames."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: Model, features: Features, vocabulary: str) -> None:
        super().__init__()
        self.features, self.vocabulary, width = features, vocabulary, model.width
        self.stride, self._context = stride(model, features), model.context
        if size := features.codebook_size:
            self.embedding = nn.Embedding(features.columns * size, width)
            nn.init.normal_(self.embedding.weight, std=0.1)
        else:
            self.register_buffer("mean", torch.zeros(features.columns))
            self.register_buffer("deviation", torch.ones(features.columns))
        taps = self.stride + 2 * model.context
        self.first = nn.Conv1d(width if size else features.columns, width, taps, self.stride)
        dilations = (_DILATIONS[i % len(_DILATIONS)] for i in range(model.layers))
        self.layers = nn.ModuleList(
            nn.Conv1d(width, width, _KERNEL, padding=dilation * (_KERNEL // 2), dilation=dilation)
            for dilation in dilations
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(model.layers + 1))
        self.last = nn.Linear(width, len(vocabulary) + 1)

    def outputs(self, frames: Tensor) -> Tensor:
        return (frames + self.stride - 1) // self.stride

    def forward(self, inputs: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
        """Returns log-probabilities [batch, outputs, labels]. `frames` [batch] are the lengths.

        `inputs` and `mask`, which is 0 at padding and masks, are [batch, frames, columns].
        """
        if size := self.features.codebook_size:
            rows = inputs + size * torch.arange(inputs.shape[2], device=inputs.device)
            x = (self.embedding(rows) * mask[..., None]).sum(2)
        else:
            x = (inputs - self.mean) / self.deviation * mask
        ends = self._context, self._context + -x.shape[1] % self.stride
        x = self.first(F.pad(x.mT, ends)).mT
        real = torch.arange(x.shape[1], device=x.device) < self.outputs(frames)[:, None]
        for norm, layer in zip(self.norms, self.layers, strict=False):
            x = x + layer((F.gelu(norm(x)) * real[..., None]).mT).mT
        return F.log_softmax(self.last(self.norms[-1](x)).float(), -1)

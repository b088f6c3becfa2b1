"""Self-attention within windows of frames, as in SNAC's music models."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.torchkit.layers import FastLayer

HEAD_WIDTH = 64


def rotary_frequencies() -> Tensor:
    """Returns the angle by which each pair of a head's dimensions turns in one frame."""
    return 1 / 10000 ** (torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)


class WindowedAttention(FastLayer):
    """Adds attention to its input [batch, width, frames], in windows that do not overlap."""

    angles: Tensor

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.norm = nn.LayerNorm(width)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)
        angles = torch.arange(window)[:, None] * rotary_frequencies()
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        windows = self.norm(x.mT.float()).reshape(-1, self.window, x.shape[1])
        heads = self.to_qkv(windows).unflatten(2, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)  # each [windows, heads, frames, 64]
        mixed = F.scaled_dot_product_attention(self._rotated(query), self._rotated(key), value)
        return x + self.to_out(mixed.transpose(1, 2).reshape(x.mT.shape)).mT

    def _rotated(self, x: Tensor) -> Tensor:
        """Applies the rotary position embedding, which pairs dimension i with i + 32."""
        first, second = x.chunk(2, -1)
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

"""DAC's residual vector quantizer, with low-dimensional codes that are looked up by cosine."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.torchkit.device import autocast
from hvdac.torchkit.layers import NormedConv


class Quantized(NamedTuple):
    """The result of quantizing latents."""

    latents: Tensor  # [batch, latent_dim, frames]
    codes: Tensor  # [batch, codebooks, frames]
    queries: Tensor  # [batch, frames, codebooks, codebook_dim]: what each code stands for
    commitment_loss: Tensor  # [batch]
    codebook_loss: Tensor  # [batch]


class Stage(nn.Module):
    """One codebook, with its projections from the latent space and back."""

    def __init__(self, latent_dim: int, size: int, dim: int) -> None:
        super().__init__()
        self.in_proj = NormedConv(nn.Conv1d(latent_dim, dim, 1), always_fp32=True)
        self.out_proj = NormedConv(nn.Conv1d(dim, latent_dim, 1), always_fp32=True)
        self.codebook = nn.Embedding(size, dim)

    def forward(self, residual: Tensor, directions: Tensor) -> tuple[Tensor, ...]:
        """Quantizes [batch, frames, latent_dim]. Also returns the codes and the queries.

        `directions` [size, dim] is the codebook at unit length. A query's length changes no choice.
        """
        query = _project(self.in_proj, residual)
        codes = (query.detach() @ directions.T).argmax(-1)
        straight_through = query + (self.codebook(codes) - query).detach()
        return _project(self.out_proj, straight_through), codes, query

    def decode(self, codes: Tensor) -> Tensor:
        """Turns codes [batch, frames] into [batch, frames, latent_dim]."""
        return _project(self.out_proj, self.codebook(codes))


class ResidualQuantizer(nn.Module):
    """Each stage quantizes what the earlier ones left. It always computes in fp32."""

    def __init__(self, latent_dim: int, codebooks: int, size: int, dim: int) -> None:
        super().__init__()
        self.quantizers = nn.ModuleList(Stage(latent_dim, size, dim) for _ in range(codebooks))

    def stages(self) -> list[Stage]:
        return list(self.quantizers)  # type: ignore[arg-type]

    def forward(self, latents: Tensor, kept: Tensor | None = None) -> Quantized:
        """Quantizes latents [batch, latent_dim, frames], with `kept` [batch] codebooks for each."""
        with autocast(latents.device, torch.float32):
            residual, results = latents.float().mT, []
            codebooks = torch.stack([stage.codebook.weight for stage in self.stages()])
            directions = F.normalize(codebooks.detach(), dim=2)
            for stage, own_directions in zip(self.stages(), directions, strict=True):
                part, *others = stage(residual, own_directions)
                results.append((part, *others))
                residual = residual - part
            # Each of these is [batch, frames, codebooks, ...].
            parts, codes, queries = (torch.stack(x, 2) for x in zip(*results, strict=True))
            numbers = torch.arange(len(results), device=latents.device)
            entries = F.embedding(codes + numbers * codebooks.shape[1], codebooks.flatten(0, 1))
            counts = numbers.new_full([len(latents)], len(results)) if kept is None else kept
            used = (numbers < counts[:, None])[:, None, :, None]

            def loss(moving: Tensor, fixed: Tensor) -> Tensor:
                return ((moving - fixed.detach()).square() * used).sum(2).mean((1, 2))

            return Quantized(
                latents=(parts * used).sum(2).mT,
                codes=codes.mT,
                queries=queries.detach(),
                commitment_loss=loss(queries, entries),
                codebook_loss=loss(entries, queries),
            )

    def decode(self, codes: Tensor) -> Tensor:
        """Turns the first codebooks' codes [batch, codebooks, frames] into latents."""
        with autocast(codes.device, torch.float32):
            pairs = zip(self.stages(), codes.unbind(1), strict=False)
            return torch.stack([stage.decode(own) for stage, own in pairs]).sum(0).mT


def _project(layer: NormedConv, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight().flatten(1), layer.bias)

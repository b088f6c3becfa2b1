"""The quantizers: DAC's residual vector quantizer, and finite scalar quantization."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.interfaces import CodecOutput
from hvdac.torchkit.device import autocast
from hvdac.torchkit.layers import NormedConv


class Quantized(NamedTuple):
    """The result of quantizing latents."""

    latents: Tensor  # [batch, latent_dim, frames]
    first_latents: Tensor  # the first codebook's part of them
    codes: Tensor  # [batch, codebooks, frames]
    queries: Tensor  # [batch, frames, codebooks, codebook_dim]: what each code stands for
    commitment_loss: Tensor  # [batch]
    codebook_loss: Tensor  # [batch]

    def output(self, audio: Tensor, losses: Mapping[str, Tensor]) -> CodecOutput:
        """Returns what a codec's `forward` does, given its audio and its other losses."""
        own = {"commitment": self.commitment_loss, "codebook": self.codebook_loss, **losses}
        return CodecOutput(audio, self.codes, own, self.latents, self.queries, self.first_latents)


class Stage(nn.Module):
    """One codebook of low-dimensional codes, which are looked up by cosine, and its projections.

    It quantizes the mean of every `stride` frames, and repeats the result over them.
    """

    def __init__(self, latent_dim: int, size: int, dim: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.in_proj = NormedConv(nn.Conv1d(latent_dim, dim, 1), always_fp32=True)
        self.out_proj = NormedConv(nn.Conv1d(dim, latent_dim, 1), always_fp32=True)
        self.codebook = nn.Embedding(size, dim)

    def forward(self, residual: Tensor, directions: Tensor) -> tuple[Tensor, ...]:
        """Quantizes [batch, frames, latent_dim]. Also returns the codes and the queries.

        `directions` [size, dim] is the codebook at unit length. A query's length changes no choice.
        """
        if self.stride > 1:
            residual = residual.unflatten(1, (-1, self.stride)).mean(2)
        query = _project(self.in_proj, residual)
        codes = (query.detach() @ directions.T).argmax(-1)
        straight_through = query + (self.codebook(codes) - query).detach()
        results = _project(self.out_proj, straight_through), codes, query
        if self.stride > 1:
            return tuple(one.repeat_interleave(self.stride, 1) for one in results)
        return results

    def decode(self, codes: Tensor) -> Tensor:
        """Turns codes [batch, frames] into [batch, frames, latent_dim]."""
        return _project(self.out_proj, self.codebook(codes))


class ResidualQuantizer(nn.Module):
    """Each stage quantizes what the earlier ones left. It always computes in fp32.

    If it is `split`, the first codebook stands beside the others, as Mimi's does: they quantize the
    whole input, and not what it left. So it is free to follow a teacher.
    """

    def __init__(
        self,
        latent_dim: int,
        codebooks: int,
        size: int,
        dim: int,
        strides: Sequence[int] = (),
        split: bool = False,
    ) -> None:
        super().__init__()
        self.split = split
        self.quantizers = nn.ModuleList(
            Stage(latent_dim, size, dim, stride) for stride in strides or [1] * codebooks
        )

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
                if len(results) > self.split:
                    residual = residual - part
            # Each of these is [batch, frames, codebooks, ...].
            parts, codes, queries = (torch.stack(x, 2) for x in zip(*results, strict=True))
            numbers = torch.arange(len(results), device=latents.device)
            rows = codes.add(numbers, alpha=codebooks.shape[1])  # in all the codebooks, end to end
            entries = F.embedding(rows, codebooks.flatten(0, 1))
            counts = numbers.new_full([len(latents)], len(results)) if kept is None else kept
            used = (numbers < counts[:, None])[:, None, :, None]

            def loss(moving: Tensor, fixed: Tensor) -> Tensor:
                return ((moving - fixed.detach()).square() * used).sum(2).mean((1, 2))

            return Quantized(
                latents=(parts * used).sum(2).mT,
                first_latents=results[0][0].mT,
                codes=codes.mT,
                queries=queries.detach(),
                commitment_loss=loss(queries, entries),
                codebook_loss=loss(entries, queries),
            )

    def encode(self, latents: Tensor) -> Tensor:
        """Returns the codes [batch, codebooks, frames] of `forward`, and computes nothing else."""
        with autocast(latents.device, torch.float32):
            residual, codes = latents.float().mT, []
            for number, stage in enumerate(self.stages()):
                directions = F.normalize(stage.codebook.weight.detach(), dim=1)
                part, own, _ = stage(residual, directions)
                codes.append(own)
                if number >= self.split:
                    residual = residual - part
            return torch.stack(codes, 1)

    def decode(self, codes: Tensor, kept: Tensor | None = None) -> Tensor:
        """Turns codes [batch, codebooks, frames] into latents, with `kept` [batch] for each."""
        with autocast(codes.device, torch.float32):
            pairs = zip(self.stages(), codes.unbind(1), strict=False)
            parts = torch.stack([stage.decode(own) for stage, own in pairs])
            if kept is not None:
                used = torch.arange(len(parts), device=codes.device)[:, None] < kept
                parts = parts * used[:, :, None, None]
            return parts.sum(0).mT


class ScalarQuantizer(nn.Module):
    """Finite scalar quantization (Mentzer et al., 2023), which rounds each dimension by itself.

    The dimensions come in groups with one for each of the `levels`. A group's digits, read as one
    number, are a codebook's code.
    """

    levels: Tensor
    place_values: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        counts = torch.tensor(levels)[:, None]
        self.register_buffer("levels", counts, persistent=False)
        self.register_buffer("place_values", counts.cumprod(0) // counts, persistent=False)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Returns latents [batch, dimensions, frames] rounded within -1 to 1, and their codes."""
        groups = latents.float().unflatten(1, (-1, len(self.levels)))
        exact = (groups.tanh() + 1) / 2 * (self.levels - 1)
        digits = exact.detach().round().nan_to_num()  # so that a skipped step's codes are valid
        codes = (digits.long() * self.place_values).sum(2)
        return self._centred(digits + (exact - exact.detach())), codes

    def decode(self, codes: Tensor) -> Tensor:
        """Turns codes [batch, codebooks, frames] into latents."""
        return self._centred((codes[:, :, None] // self.place_values % self.levels).float())

    def _centred(self, digits: Tensor) -> Tensor:
        return (2 * digits / (self.levels - 1) - 1).flatten(1, 2)


def _project(layer: NormedConv, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight().flatten(1), layer.bias)

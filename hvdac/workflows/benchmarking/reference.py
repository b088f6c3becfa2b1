"""Each family's own module, with the losses that its package leaves out, for the stock step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.formats import oobleck, snac, voxcpm
from hvdac.models.conv.config import ConvConfig

Outputs = dict[str, Tensor]  # "audio", and each loss by its name in a config


class _Owned(nn.Module):
    """Its `forward` takes audio and a sample rate, as the `dac` package's `DAC` does."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class OwnedSnac(_Owned):
    def forward(self, audio: Tensor, _: int) -> Outputs:
        queries: list[Tensor] = []
        stages = self.model.quantizer.quantizers
        hooks = [
            stage.in_proj.register_forward_hook(lambda _, __, query: queries.append(query))
            for stage in stages
        ]
        decoded, codes = self.model(audio)
        for hook in hooks:
            hook.remove()
        entries = [stage.decode_code(own) for stage, own in zip(stages, codes, strict=True)]
        pairs = list(zip(queries, entries, strict=True))
        return {
            "audio": decoded,
            "commitment": torch.stack([F.mse_loss(q, e.detach()) for q, e in pairs]).sum(),
            "codebook": torch.stack([F.mse_loss(e, q.detach()) for q, e in pairs]).sum(),
        }


class OwnedOobleck(_Owned):
    def forward(self, audio: Tensor, _: int) -> Outputs:
        padded = F.pad(audio, (0, -audio.shape[2] % self.model.hop_length))
        posterior = self.model.encode(padded).latent_dist
        decoded = self.model.decode(posterior.sample()).sample[:, :, : audio.shape[2]]
        return {"audio": decoded, "kl": posterior.kl() / 2}  # diffusers' is twice the divergence


class OwnedVoxcpm(_Owned):
    def forward(self, audio: Tensor, rate: int) -> Outputs:
        encoded = self.model.encoder(self.model.preprocess(audio, rate))
        mean, log_variance = encoded["mu"], encoded["logvar"]
        sample = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return {"audio": self.model.decode(sample)[:, :, : audio.shape[2]], "kl": kl}


_OWNERS: dict[Any, type[_Owned]] = {snac: OwnedSnac, oobleck: OwnedOobleck, voxcpm: OwnedVoxcpm}


def owner_of(config: object) -> Any:
    """Returns the format whose package has a model of these settings, if one but DAC's does."""
    if not isinstance(config, ConvConfig):
        return None
    return next((one for one in _OWNERS if not one.TRANSLATION.config_misfit(config)), None)


def owners_module(config: ConvConfig) -> nn.Module:
    """Builds that model, with random weights."""
    family = owner_of(config)
    return _OWNERS[family](family.build(family.to_arguments(config)))

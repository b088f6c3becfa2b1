"""The paper's step with the `dac` package's classes and its owner's codec: baseline and oracle."""

from contextlib import nullcontext
from typing import Any

import torch
from audiotools import AudioSignal
from dac import DAC
from dac.model import Discriminator
from dac.nn import loss
from torch import Tensor

from hvdac.models.losses import with_mid_and_side
from hvdac.tasks.codec.config import CodecConfig
from hvdac.workflows.benchmarking.reference import owners_module


def stock_mel_distance() -> Any:
    """Returns the package's mel loss, with the paper's settings."""
    scales = range(7)
    return loss.MelSpectrogramLoss(
        [5 << i for i in scales],
        [32 << i for i in scales],
        mag_weight=0,
        pow=1,
        mel_fmin=[0 for _ in scales],
        mel_fmax=[None for _ in scales],
    )


class StockStep:
    """Wrap `generator` and `gan.discriminator` to compile or to distribute them."""

    def __init__(self, config: CodecConfig, device: torch.device, bf16: bool = False) -> None:
        self._config, self._rate = config, config.model["sample_rate"]
        self._autocast = torch.autocast(device.type, torch.bfloat16) if bf16 else nullcontext()
        self._is_dac = config.model["type"] == "dac"
        if self._is_dac:
            arguments = {key: value for key, value in config.model.items() if key != "type"}
            self.generator = DAC(**arguments, quantizer_dropout=config.quantizer_dropout)
        else:
            self.generator = owners_module(config.codec_part().config)
        discriminator = Discriminator(sample_rate=self._rate, **config.discriminator)
        self.gan = loss.GANLoss(discriminator.to(device))
        adam = config.optimizer
        self.optimizers = {
            name: torch.optim.AdamW(model.parameters(), adam.learning_rate, adam.betas)
            for name, model in (
                ("generator", self.generator.to(device)),
                ("discriminator", discriminator),
            )
        }
        self._own_losses = list(config.codec_part().module_class.loss_weights)
        self._mel = stock_mel_distance()
        # Descript's trainer computes these too. The other families have no trainer.
        self._only_logged = (loss.MultiScaleSTFTLoss(), loss.L1Loss()) if self._is_dac else ()

    def __call__(self, audio: Tensor) -> dict[str, Tensor]:
        """Takes one step on audio [batch, channels, samples]. Returns the losses by our names."""
        with self._autocast:
            out = self.generator(audio, self._rate)
            # Stride-5 models may return a few samples too few.
            pair = out["audio"].float(), audio[:, :, : out["audio"].shape[2]]
            fake, real = (AudioSignal(x.flatten(0, 1)[:, None], self._rate) for x in pair)
            judged = self.gan.discriminator_loss(fake, real)
        self._update("discriminator", judged)
        with self._autocast:
            for distance in self._only_logged:
                distance(fake, real)
            losses = dict(
                zip(("adversarial", "features"), self.gan.generator_loss(fake, real), strict=True)
            )
            if audio.shape[1] == 2:
                fake, real = (AudioSignal(with_mid_and_side(x), self._rate) for x in pair)
            losses["mel"] = self._mel(fake, real)
        for name in self._own_losses:
            losses[name] = out[f"vq/{name}_loss" if self._is_dac else name]
        total: Any = sum(self._config.loss[name] * x for name, x in losses.items())
        self._update("generator", total)
        named = {f"loss/{name}": x for name, x in (losses | {"discriminator": judged}).items()}
        return {name: x.detach() for name, x in (named | {"loss": total}).items()}

    def _update(self, name: str, total: Tensor) -> None:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        total.backward()
        parameters = optimizer.param_groups[0]["params"]
        torch.nn.utils.clip_grad_norm_(parameters, getattr(self._config.clip, name))
        optimizer.step()

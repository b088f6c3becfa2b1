"""The encoder and the decoder of the convolutional codec.

With no option set, their parameters are named as the `dac` package's are. So a DAC's weights can
start any model that keeps some of its shapes.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.conv.attention import WindowedAttention
from hvdac.models.conv.config import ConvConfig
from hvdac.models.interfaces import slices
from hvdac.torchkit.blocks import Block, Residual, Sequential
from hvdac.torchkit.layers import FastLayer, NormedConv, Snake, SnakeBeta


class Encoder(Block):
    """Turns audio [batch, channels, samples] into [batch, outputs, frames]."""

    def __init__(self, config: ConvConfig, outputs: int) -> None:
        widths, channels = config.encoder_channels(), config.audio_channels
        if config.channelwise:
            channels, outputs = 1, outputs // 2
        layers: list[nn.Module] = [_conv(config, channels, widths[0], 7)]
        for (width, after), stride in _stages(widths, config.encoder_rates):
            units = _residual_units(config, width)
            down = nn.Conv1d(width, after, 2 * stride, stride, math.ceil(stride / 2))
            strided = NormedConv(down, causal=config.causal)
            layers.append(Block(*units, _activation(config, width), strided))
        width = widths[-1]
        if config.attention_window:
            layers.append(WindowedAttention(width, config.attention_window))
        if config.encoder_head == "dac":
            layers.append(_activation(config, width))
        if config.encoder_head == "snac":
            depthwise = config.depthwise and outputs == width
            layers.append(_conv(config, width, outputs, 7, depthwise=depthwise))
        else:
            layers.append(_conv(config, width, outputs, 3))
        super().__init__(*layers)
        self.channelwise = config.channelwise

    def forward(self, x: Tensor) -> Tensor:
        return _on_each_channel(self.block, x) if self.channelwise else self.block(x)


class Decoder(nn.Module):
    """Turns latents [batch, inputs, frames] into audio [batch, channels, samples]."""

    def __init__(self, config: ConvConfig, inputs: int) -> None:
        super().__init__()
        widths, channels = config.decoder_channels(), config.audio_channels
        self.channelwise = config.channelwise
        if config.channelwise:
            channels, inputs = 1, inputs // 2
        layers: list[nn.Module] = []
        if config.depthwise:
            layers.append(_conv(config, inputs, inputs, 7, depthwise=True))
        layers.append(_conv(config, inputs, widths[0], 1 if config.depthwise else 7))
        if config.attention_window:
            layers.append(WindowedAttention(widths[0], config.attention_window))
        for (before, width), stride in _stages(widths, config.decoder_rates):
            extra = stride % 2 if config.output_padding or config.causal else 0
            up = nn.ConvTranspose1d(before, width, 2 * stride, stride, math.ceil(stride / 2), extra)
            stage = [_activation(config, before), NormedConv(up, causal=config.causal)]
            if config.noise:
                stage.append(NoiseInjection(width))
            layers.append(Block(*stage, *_residual_units(config, width)))
        has_tanh = config.decoder_head == "tanh"
        layers.append(_activation(config, widths[-1]))
        layers.append(_conv(config, widths[-1], channels, 7, bias=has_tanh))
        self.model = Sequential(*layers, nn.Tanh()) if has_tanh else Sequential(*layers)
        # The steps in one frame after each stride, where a decoder with noise needs a value each.
        steps = itertools.accumulate(config.decoder_rates, operator.mul)
        self.noise_per_frame = list(steps) if config.noise else []
        self._strides, self._is_causal = config.decoder_rates, config.causal

    def forward(self, latents: Tensor) -> Tensor:
        return _on_each_channel(self.model, latents) if self.channelwise else self.model(latents)

    def excerpts(self, latents: Tensor, offsets: Tensor, frames: int) -> Tensor:
        """Returns the audio of so many `frames` from each example's offset on, as `forward` would.

        Before each stage it drops what that audio no longer depends on, so that the costly late
        stages run on little more than the excerpt.
        """
        if self.channelwise:
            offsets = offsets[:, None].expand(-1, 2).flatten()
        run = functools.partial(self._excerpts, starts=offsets, size=frames)
        return _on_each_channel(run, latents) if self.channelwise else run(latents)

    def _excerpts(self, x: Tensor, starts: Tensor, size: int) -> Tensor:
        layers, strides = list(self.model), list(self._strides)
        hop = step = math.prod(strides)  # samples in a frame, and in one step of x
        for number, layer in enumerate(layers):
            if isinstance(layer, Block):
                margin = math.ceil(reach_of(nn.ModuleList(layers[number:]), step) / step)
                width = min(size + margin * (1 if self._is_causal else 2), x.shape[2])
                first = (starts - margin).clamp(0, x.shape[2] - width)
                x, stride = slices(x, first, width), strides.pop(0)
                starts, size, step = (starts - first) * stride, size * stride, step // stride
            x = layer(x)
        return slices(F.pad(x, (0, hop)), starts, size)  # an odd stride loses the last few samples

    def last_stages(self, count: int) -> nn.ModuleList:
        """Returns the layers from the `count`-th last upsampling on."""
        starts = [n for n, layer in enumerate(self.model) if isinstance(layer, Block)][-count:]
        return nn.ModuleList([*self.model][starts[0] :] if count and starts else [])

    def split_noise(self, noise: Tensor) -> list[Tensor]:
        """Turns [batch, frames, sum(noise_per_frame)] into each layer's [batch, steps]."""
        return [own.flatten(1) for own in noise.split(self.noise_per_frame, 2)]

    def set_noise(self, noise: Tensor) -> None:
        """Hands the layers their noise for the next pass. That of one example suits any batch."""
        if self.channelwise and len(noise) > 1:  # the same for both keeps a source in its place
            noise = noise[:, None].expand(-1, 2, -1, -1).flatten(0, 1)
        layers = [one for one in self.modules() if isinstance(one, NoiseInjection)]
        for layer, own in zip(layers, self.split_noise(noise), strict=True):
            layer.noise = own


class NoiseInjection(FastLayer):
    """Adds one noise signal to all channels, each with a gain that is predicted from the input."""

    noise: Tensor  # [batch, steps]; see `Decoder.set_noise`

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = NormedConv(nn.Conv1d(width, width, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        noise = self.noise[:, None, : x.shape[2]].to(x.dtype)
        return x.addcmul(self.linear(x), noise)


def reach_of(network: nn.Module, step: int) -> int:
    """Returns how many samples to one side the convolutions see, from inputs `step` apart."""
    reach = 0
    for layer in network.modules():
        if isinstance(layer, NormedConv) and layer.transposed:
            reach, step = reach + 2 * step, step // layer.stride[0]
        elif isinstance(layer, NormedConv):
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            reach += step * (span if layer.stride[0] > 1 or layer.causal else span // 2)
            step *= layer.stride[0]
    return reach


def last_inputs(network: nn.Module, outputs: np.ndarray) -> np.ndarray:
    """Returns the last step of the network's input that each of these output steps depends on."""
    steps = outputs
    for layer in reversed([*network.modules()]):
        if isinstance(layer, WindowedAttention):
            steps = steps // layer.window * layer.window + layer.window - 1
        elif isinstance(layer, NormedConv):
            stride, padding = layer.stride[0], layer.padding[0]
            span = (layer.kernel_size[0] - 1) * layer.dilation[0]
            if layer.transposed:
                steps = (steps + (0 if layer.causal else padding)) // stride
            else:  # a causal layer's frame is complete only with its whole stride
                steps = steps * stride + (stride - 1 if layer.causal else span - padding)
    return steps


def residual_unit(config: ConvConfig, width: int, dilation: int) -> Residual:
    """Returns a dilated convolution and a pointwise one, each after a Snake, plus their input."""
    dilated = _conv(config, width, width, 7, dilation, depthwise=config.depthwise)
    pointwise = _conv(config, width, width, 1)
    return Residual(_activation(config, width), dilated, _activation(config, width), pointwise)


def _on_each_channel(network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Passes left and right through a mono network, as two examples.

    In x and in the result, both [batch, features, time], the even features are the left's.
    """
    apart = x.unflatten(1, (-1, 2)).transpose(1, 2).flatten(0, 1)
    y: Tensor = network(apart)  # [batch * 2, features / 2, time]
    return y.unflatten(0, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _residual_units(config: ConvConfig, width: int) -> list[Residual]:
    return [residual_unit(config, width, dilation) for dilation in (1, 3, 9)]


def _stages(widths: Sequence[int], strides: Sequence[int]) -> list[tuple[tuple[int, int], int]]:
    """Pairs each stride with the widths before and after it."""
    return list(zip(itertools.pairwise(widths), strides, strict=True))


def _activation(config: ConvConfig, width: int) -> nn.Module:
    return Snake(width) if config.activation == "snake" else SnakeBeta(width)


def _conv(
    config: ConvConfig,
    inputs: int,
    outputs: int,
    kernel: int,
    dilation: int = 1,
    *,
    depthwise: bool = False,
    bias: bool = True,
) -> NormedConv:
    """Returns a convolution that keeps the length."""
    padding, groups = kernel // 2 * dilation, inputs if depthwise else 1
    plain = nn.Conv1d(inputs, outputs, kernel, 1, padding, dilation, groups, bias)
    return NormedConv(plain, causal=config.causal)

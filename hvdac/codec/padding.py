"""Keeps the padding of a batch from reaching its shorter recordings.

A layer that looks ahead sees zeros past the end of a recording that is coded alone. In a batch it
would see what the earlier layers made of the padding, so that is cleared before each such layer.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.hub_codec import HubCodec
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.codec import SpectralCodec
from hvdac.models.spectral.source_filter import SourceFilterCodec
from hvdac.torchkit.layers import NormedConv


def can_pad(codec: Codec, is_encoder: bool) -> bool:
    """Tells whether recordings of different lengths can share a batch."""
    if isinstance(codec, ConvCodec | SourceFilterCodec):
        return codec.is_unmodified()
    if isinstance(codec, HubCodec):
        return bool(codec.model.config.model_type == "mimi" and codec.latency())
    # An inverse STFT weighs its last windows by how many there are.
    return type(codec) is SpectralCodec and is_encoder


@contextmanager
def masked(codec: Codec, is_encoder: bool, lengths: Sequence[int], padded: int) -> Iterator[None]:
    """Within the block, a batch that `can_pad` gives each recording what it would get alone.

    Its `lengths`, and the `padded` length, are samples for the encoder and frames for the decoder.
    """
    with ExitStack() as hooks:

        def clear_before(layer: nn.Module, clear: Any, *arguments: Any) -> None:
            hook = functools.partial(clear, [padded - one for one in lengths], *arguments)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: (hook(x[0]), *x[1:])))

        if min(lengths) == padded:
            pass
        elif isinstance(codec, ConvCodec):
            network, rate = codec.encoder if is_encoder else codec.decoder, 1.0
            for layer in (one for one in network.modules() if isinstance(one, NormedConv)):
                if layer.kernel_size[0] > 1 and not layer.causal:
                    clear_before(layer, _zeroed, rate, 2)
                rate = rate * layer.stride[0] if layer.transposed else rate / layer.stride[0]
            if not is_encoder:  # the samples that an odd stride loses are zeros
                missing = [padded - one for one in lengths]
                hook = network.register_forward_hook(lambda _, __, y: _zeroed(missing, rate, 2, y))
                hooks.enter_context(hook)
        elif isinstance(codec, SpectralCodec):
            for block in codec.encoder.blocks:
                clear_before(block, _zeroed, 1 / codec.hop_length, 1)
        elif isinstance(codec, HubCodec) and is_encoder:  # whose layers each pad their last stride
            convolutions: list[Any] = [
                x for x in codec.modules() if type(x).__name__ == "MimiConv1d"
            ]
            for conv in (one for one in convolutions if one.conv.stride[0] > 1):
                clear_before(conv, _as_mimi_pads, padded, conv.pad_mode == "replicate")
        yield


def _zeroed(missing: Sequence[int], rate: float, axis: int, x: Tensor) -> Tensor:
    """Zeroes each row's last `missing` units, of which each has `rate` steps along the `axis`.

    A stereo network may have two rows for each recording.
    """
    steps = torch.tensor([round(units * rate) for units in missing], device=x.device)
    most = round(max(missing) * rate)
    is_padding = torch.arange(most, 0, -1, device=x.device) <= steps[:, None]  # [batch, most]
    mask = is_padding.repeat_interleave(len(x) // len(missing), 0).unsqueeze(3 - axis)
    x = x.clone() if x.requires_grad else x  # otherwise nothing needs what is cleared
    x.narrow(axis, x.shape[axis] - most, most).masked_fill_(mask, 0)
    return x


def _as_mimi_pads(missing: Sequence[int], padded: int, repeats: bool, x: Tensor) -> Tensor:
    """Fills each row's end with zeros, or with its last step."""
    for row, samples in zip(x, missing, strict=True):
        steps = x.shape[2] - samples * x.shape[2] // padded
        row[:, steps:] = row[:, steps - 1 : steps] if repeats else 0
    return x

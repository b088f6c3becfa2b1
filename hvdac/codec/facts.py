"""What a codec costs: its size, bitrate, latency and arithmetic."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hvdac.codec.inference import device_of
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.formats.original import encoder_of
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import NewDecoder
from hvdac.torchkit.layers import portable
from hvdac.util.errors import UserError

Shape = Sequence[int]


def facts_of(codec: TrainedCodec) -> dict[str, Any]:
    """Returns what `hvdac info --json` prints. The codebooks count as a part of the encoder."""
    module, latency = codec.module, codec.module.latency()
    decoder = _costs(module, is_decoder=True)
    try:
        encoder = _costs(encoder_of(module), is_decoder=False)
    except UserError:  # a new decoder's original is not at hand
        encoder = dict.fromkeys(decoder)
    return {
        "sample_rate": codec.sample_rate,
        "output_rate": codec.output_rate,
        "channels": codec.channels,
        "frame_rate": codec.frame_rate,
        "codebook_sizes": [*codec.codebook_sizes],
        "codebook_strides": [*codec.codebook_strides],
        "dimensions": None if codec.codebook_sizes else module.latent_dim,
        "bitrate": codec.bitrate,
        "latency_seconds": latency and latency / codec.sample_rate,
        **{
            key: None if (own := encoder[key]) is None else own + (decoder[key] or 0)
            for key in decoder
        },
        "encoder": encoder,
        "decoder": decoder,
    }


def _costs(module: Codec, is_decoder: bool) -> dict[str, int | None]:
    """Counts one half's parameters, and its arithmetic on a recording of about a second."""
    parts = tuple(f"{part}." for part in module.decoder_parts())
    if isinstance(module, NewDecoder):  # all of which serves to decode
        parts = ("",)
    own = (x for name, x in module.named_parameters() if name.startswith(parts) == is_decoder)
    frame_rate, group = module.sample_rate / module.hop_length, module.frame_multiple
    frames, device = max(round(frame_rate / group), 1) * group, device_of(module)
    with portable(module), full_precision(module), _counting() as counter:
        if is_decoder:
            codes = torch.zeros(1, module.code_width(), frames, device=device)
            module.decode(codes.long() if module.codebook_sizes else codes)
        else:
            module.encode(
                torch.zeros(1, module.audio_channels, frames * module.hop_length, device=device)
            )
    return {
        "parameters": sum(parameter.numel() for parameter in own),
        "flops_per_second": round(counter.get_total_flops() * frame_rate / frames),
    }


@contextmanager
def _counting() -> Iterator[FlopCounterMode]:
    """Counts products of matrices, convolutions, distances and FFTs. A multiply-add is 2 FLOP."""
    aten = torch.ops.aten
    formulas: dict[Any, Any] = {aten._fft_r2c: _fft, aten._fft_c2r: _fft, aten._fft_c2c: _fft}
    formulas |= {aten._cdist_forward: _distances, aten._euclidean_dist: _distances}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    mkldnn, cudnn = torch.backends.mkldnn, torch.backends.cudnn
    # Fused LSTMs and attention would hide their products.
    with _without(mkldnn), _without(cudnn), sdpa_kernel(SDPBackend.MATH), counter:
        yield counter


@contextmanager
def _without(backend: Any) -> Iterator[None]:
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


def _fft(shape: Shape, axes: Sequence[int], *_: Any, out_shape: Shape) -> int:
    """Takes the usual 5 N log2 N for each complex transform, and half of that for a real one."""
    larger = max(shape, out_shape, key=math.prod)
    size = math.prod(larger[axis] for axis in axes)
    return round((5 if shape == out_shape else 2.5) * math.prod(larger) * math.log2(size))


def _distances(shape: Shape, *_: Any, out_shape: Shape) -> int:
    return 2 * shape[-1] * math.prod(out_shape)

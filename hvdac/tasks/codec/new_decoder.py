"""Fits a new decoder to the codec whose codes it will take, and reads that codec's codebooks."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hvdac.codec.inference import evaluating
from hvdac.codec.latents import latents_of
from hvdac.formats.original import place_of
from hvdac.formats.weights import Weights, completed
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.new_decoder import Original
from hvdac.store.store import Store
from hvdac.tasks.codec.config import CodecConfig
from hvdac.util.settings import plain

_TRIALS = 256  # random frames, on which the codebooks must give the decoder's input
_TOLERANCE = 1e-3


def for_codes_of(
    weights: Weights, source: str, config: CodecConfig, train: Sequence[Path | str]
) -> Weights:
    """Returns a new decoder's `model` section, with the one tensor that does not start at random.

    It takes as many codebooks as the first store's track has, and by default writes that store's
    rate.
    """
    codec, encoder = weights.build(), weights.encoder_digest()
    count, rate = len(codec.codebook_sizes), codec.output_rate
    for path in train[:1]:
        with Store(path) as store:
            own = {
                k: v["codebooks"] for k, v in store.tracks().items() if v.get("encoder") == encoder
            }
            # With several tracks and none named, all then fit, and the run asks for a choice.
            count = own.get(config.from_codes.track or "", max(own.values(), default=count))
            rate = rate if store.sample_rate % codec.sample_rate else store.sample_rate
    vectors = _code_vectors(codec, count) if count else None
    latent_dim = config.model["width"] if count else codec.latent_dim
    group = codec.hop_length * codec.frame_multiple
    original = Original(
        encoder=encoder,
        hop_length=codec.hop_length,
        frame_multiple=codec.frame_multiple,
        codebook_sizes=tuple(codec.codebook_sizes),
        codebook_strides=tuple(codec.codebook_strides),
        scalable=codec.scalable,
        latent_dim=latent_dim if vectors is None else vectors.shape[1],
        has_codebooks=vectors is not None,
        latency=group if codec.latency() == group else None,
    )
    model = config.model | {"sample_rate": codec.sample_rate, "original": plain(original)}
    model |= {"audio_channels": codec.audio_channels, "n_codebooks": count}
    model |= place_of(source, weights)
    model["output_rate"] = config.from_codes.output_rate or config.model["output_rate"] or rate
    tensors = {} if vectors is None else {"vectors.weight": vectors}
    return Weights(completed(model, source), tensors).with_notes(weights.notes())


def _code_vectors(codec: Codec, count: int) -> Tensor | None:
    """Returns a vector for each code of the first `count` codebooks, as [codes, dimensions].

    A frame's vectors add up to the input of the codec's own decoder, but for a rotation and a
    scale. Returns None for a codec whose decoder takes no such sum.
    """
    sizes, random = codec.codebook_sizes[:count], torch.Generator().manual_seed(0)
    trials = torch.stack([torch.randint(n, [_TRIALS], generator=random) for n in sizes], 1)
    with evaluating(codec):
        if (wanted := _decoder_input(codec, trials)) is None:
            return None
        tables, before = [], torch.zeros(())
        for book, size in enumerate(sizes):
            # Only this codebook's code varies. A residual quantizer needs none after it.
            codes = torch.zeros(size, book + 1 if codec.scalable else count, dtype=torch.long)
            codes[:, book] = torch.arange(size)
            found = _decoder_input(codec, codes)
            assert found is not None
            tables.append(found - before)
            before = found[0]
    summed = torch.stack([table[own] for table, own in zip(tables, trials.T, strict=True)]).sum(0)
    if not (summed - wanted).norm() < _TOLERANCE * wanted.norm():
        return None
    # DAC's 1,024 dimensions hold only 8 for each codebook, so the empty ones are dropped.
    tables[0] = tables[0] - wanted.mean(0)
    vectors = torch.cat(tables)
    energies, axes = torch.linalg.eigh(vectors.double().T @ vectors.double())
    axes = axes[:, energies > 1e-9 * energies[-1]].float()
    return (vectors @ axes / ((wanted - wanted.mean(0)) @ axes).square().mean().sqrt()).contiguous()


def _decoder_input(codec: Codec, codes: Tensor) -> Tensor | None:
    """Returns the latents [frames, width] of single frames [frames, codebooks]."""
    latents = latents_of(codec, codes[:, :, None])
    return None if latents is None else latents[:, :, 0]

"""Holds a user's modules to their interfaces, so that a slip is named and trains nothing wrong."""

from typing import Any

from torch import Tensor, nn

from hvdac.models.interfaces import Codec, CodecOutput
from hvdac.util.errors import UserError

_LARGEST_CODEBOOK = 65536  # a token store holds 16-bit codes


def check_codec(codec: Codec) -> None:
    """Checks what a codec must have once it is built."""
    name = type(codec).__name__
    is_continuous = getattr(codec, "codebook_sizes", None) in ((), [])
    for attribute in ("hop_length", "latent_dim" if is_continuous else "codebook_sizes"):
        if not getattr(codec, attribute, None):
            raise UserError(f"{name} has no {attribute}. Set it in __init__.")
    if codec.audio_channels not in (1, 2) or codec.output_rate % codec.sample_rate:
        raise UserError(
            f"{name} needs audio_channels of 1 or 2, and an output_rate that is a multiple of its "
            "sample_rate. Change those settings."
        )
    if max(codec.codebook_sizes, default=0) > _LARGEST_CODEBOOK:
        raise UserError(
            f"{name} has a codebook of {max(codec.codebook_sizes):,} codes. Split it into "
            f"codebooks of {_LARGEST_CODEBOOK:,} or fewer."
        )
    for method in ("forward", "encode", "decode"):
        if getattr(type(codec), method) is getattr(Codec, method):
            raise UserError(f"{name} has no {method} method. Define it, as hvdac.Codec describes.")


def check_output(codec: Codec, audio: Tensor, output: Any) -> None:
    """Checks what `forward` made of `audio`."""
    name = f"{type(codec).__name__}.forward"
    if not isinstance(output, CodecOutput):
        raise UserError(f"{name} returned a {type(output).__name__}. Return a hvdac.CodecOutput.")
    _check_shape(
        f"The audio of {name}", output.audio, _decoded_shape(codec, len(audio), audio.shape[2])
    )
    check_codes(codec, "forward", audio, output.codes)
    if output.losses.keys() != codec.loss_weights.keys():
        raise UserError(
            f"{name} returned the losses {sorted(output.losses)}, but its class's loss_weights "
            f"names {sorted(codec.loss_weights)}. Give each loss a default weight there."
        )


def check_codes(codec: Codec, method: str, audio: Tensor, codes: Any) -> None:
    """Checks the codes that a method gave for `audio`."""
    what = f"The codes of {type(codec).__name__}.{method}"
    frames = -(-audio.shape[2] // codec.hop_length)
    _check_shape(what, codes, (len(audio), codec.code_width(), frames))
    if codes.is_floating_point() == bool(codec.codebook_sizes):
        wanted = "integers" if codec.codebook_sizes else "floats, since it has no codebook"
        raise UserError(f"{what} are {codes.dtype}. Return {wanted}.")


def check_range(codec: Codec, method: str, codes: Tensor) -> None:
    """Checks that each code lies within its codebook. This reads from the device."""
    for size, own in zip(codec.codebook_sizes, codes.unbind(1), strict=False):
        least, most = map(int, own.aminmax())
        if least < 0 or most >= size:
            raise UserError(
                f"{type(codec).__name__}.{method} gave codes from {least} to {most} for a codebook "
                f"of {size}. Number the codes from 0 to {size - 1}."
            )


def check_decoded(codec: Codec, codes: Tensor, audio: Any) -> None:
    """Checks the audio that `decode` gave for `codes`."""
    shape = _decoded_shape(codec, len(codes), codes.shape[2] * codec.hop_length)
    _check_shape(f"The audio of {type(codec).__name__}.decode", audio, shape)


def check_loss(name: str, values: Any, examples: int, needs_gradient: bool) -> None:
    """Checks what a loss returned."""
    _check_shape(f"The loss {name}, which has one value for each example,", values, (examples,))
    if needs_gradient and not values.requires_grad:
        raise UserError(
            f"The loss {name} has no gradient, so it would train nothing. Compute it from the "
            "codec's output without detaching that; or, only to log it, give it a weight of 0."
        )


def check_judgement(scale: nn.Module, judgement: Any, examples: int) -> None:
    """Checks what a discriminator's `forward` returned."""
    match judgement:
        case (Tensor() as scores, [*_]) if scores.shape[:1] == (examples,):
            return
    raise UserError(
        f"{type(scale).__name__}.forward must return scores [batch, ...] and a list of feature "
        "maps, which may be empty."
    )


def _decoded_shape(codec: Codec, examples: int, input_samples: int) -> tuple[int, ...]:
    return examples, codec.audio_channels, input_samples * codec.output_rate // codec.sample_rate


def _check_shape(what: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise UserError(f"{what} must be a tensor, and not a {type(tensor).__name__}.")
    if tensor.shape != shape:
        raise UserError(f"{what} must have the shape {list(shape)}, and not {list(tensor.shape)}.")

"""Reads and replaces what a codec's decoder is given, for any class that has `decoder_parts`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from hvdac.models.interfaces import Codec


class _Reached(Exception):
    """Ends `decode` at the decoder's first layer."""


def latents_of(codec: Codec, codes: Tensor) -> Tensor | None:
    """Turns codes [batch, codebooks, frames] into the decoder's input [batch, width, frames].

    Returns None for a codec whose decoder takes something else, such as the codes themselves.
    """
    if not codec.codebook_sizes:
        return codes
    if (axis := _frame_axis(codec, codes)) is None:
        return None
    return _first_input(codec, codes).movedim(axis, 2)


def decode_latents(codec: Codec, latents: Tensor) -> Tensor:
    """Turns what `latents_of` gives into audio, and passes gradients."""
    if not codec.codebook_sizes:
        return codec.decode(latents)
    shape = len(latents), codec.code_width(), latents.shape[2]
    codes = torch.zeros(shape, dtype=torch.long, device=latents.device)
    given = latents.movedim(2, _frame_axis(codec, codes) or 2)
    with _intercepted(codec, lambda _: given):
        return codec.decode(codes)


def _frame_axis(codec: Codec, codes: Tensor) -> int | None:
    """Finds the axis of frames in the decoder's input, as the one that grows with them."""
    one, two = (_first_input(codec, codes[:1, :, [0] * frames]) for frames in (1, 2))
    if not (isinstance(one, Tensor) and one.is_floating_point() and one.ndim == 3):
        return None
    return next((n for n in (1, 2) if (one.shape[n], two.shape[n]) == (1, 2)), None)


def _first_input(codec: Codec, codes: Tensor) -> Any:
    def stop(given: Any) -> Any:
        raise _Reached(given)

    try:
        with _intercepted(codec, stop):
            codec.decode(codes)
    except _Reached as reached:
        return reached.args[0]
    return None


@contextmanager
def _intercepted(codec: Codec, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, the first of the decoder's parts to run has its first argument replaced."""

    def hook(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        hooks.close()
        return (replace(arguments[0]), *arguments[1:]) if arguments else arguments

    with ExitStack() as hooks:
        for name in codec.decoder_parts():
            with suppress(AttributeError):  # a user's class need not have the part
                hooks.enter_context(codec.get_submodule(name).register_forward_pre_hook(hook))
        yield

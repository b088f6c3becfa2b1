"""Keeps parts of a codec from learning, for a whole run or for its adversarial phase."""

from collections.abc import Sequence

from torch import Tensor

from hvdac.models.interfaces import Codec
from hvdac.tasks.codec.config import CodecConfig
from hvdac.util.errors import UserError


def check_freezing(codec: Codec, config: CodecConfig) -> None:
    """Refuses a part that the codec lacks, and settings that would leave it nothing to learn."""
    learning = {parameter for parameter in codec.parameters() if parameter.requires_grad}
    settings = {
        "freeze": config.freeze,
        "phases.adversarial_freeze": config.phases.adversarial_freeze,
    }
    for key, names in settings.items():
        for name in names:
            try:
                learning -= set(codec.get_submodule(name).parameters())
            except AttributeError as error:
                depths = (0,) if len([*codec.children()]) > 1 else (0, 1, 2)  # within a wrapper
                parts = ", ".join(
                    x for x, _ in codec.named_modules() if x and x.count(".") in depths
                )
                raise UserError(
                    f"{key} names {name!r}, but the parts of {type(codec).__name__} are: {parts}."
                ) from error
        if not learning:
            raise UserError(f"{key} leaves the codec nothing to learn. Name fewer parts.")


def freeze(codec: Codec, names: Sequence[str]) -> list[Tensor]:
    """Puts the named parts in eval mode with no gradients, and returns their parameters."""
    parts = [codec.get_submodule(name).requires_grad_(False).eval() for name in names]
    return [parameter for part in parts for parameter in part.parameters()]


def keep_only_decoder(codec: Codec) -> None:
    """Freezes all that `encode` may use, so that the codes stay as they are."""
    # A saved model's `encoder_digest` is made without its class, so it knows only this name.
    is_users = not type(codec).decoder_parts.__module__.startswith("hvdac.")
    names = ["decoder"] if is_users else codec.decoder_parts()
    try:
        parts = [codec.get_submodule(name) for name in names]
    except AttributeError as error:
        raise UserError(
            f"{type(codec).__name__} has no submodule `decoder`. Put the layers that only `decode` "
            "uses there, since they alone learn from stored codes."
        ) from error
    prefixes = tuple(f"{name}." for name in names)
    for name, parameter in codec.named_parameters(remove_duplicate=False):
        if not name.startswith(prefixes):
            parameter.requires_grad_(False)
    own = {codec, *(layer for part in parts for layer in part.modules())}
    for layer in codec.modules():
        layer.training = layer.training and layer in own

"""Fits a parent's checkpoint to a branch whose losses, discriminators or frozen parts differ."""

from typing import Any

from hvdac.engine.checkpoints import Checkpoint
from hvdac.engine.task import State
from hvdac.tasks.codec.config import CodecConfig, state_name
from hvdac.util.console import say
from hvdac.util.errors import UserError

_WEIGHTS, _EMA, _MOMENTUM = "generator/", "generator_adamw/average/", "generator_adamw/mean/"


def branch_state(config: CodecConfig, fresh: State, parent: Checkpoint) -> State:
    """Returns the parent's state, completed from a `fresh` task's by what the branch adds."""
    saved = _without_replaced_parts(config, parent)
    for name in (name for name in fresh if name.startswith(_WEIGHTS)):
        if name not in saved:
            raise UserError(
                f"The checkpoint of --branch has no {name}. If a class has changed since, restore "
                "it, or start a new run with --init and --partial-init."
            )
        key = name.removeprefix(_WEIGHTS)
        saved.setdefault(_EMA + key, saved[name])  # a new EMA starts from the weights
        if _MOMENTUM + key not in fresh:  # a frozen part keeps the values that gave the codes
            saved[name] = saved[_EMA + key]
    if saved["recent_codes"].shape != fresh["recent_codes"].shape:  # a track of other codebooks
        del saved["recent_codes"], saved["idle_codes"]
    return fresh | {name: value for name, value in saved.items() if name in fresh}


def _without_replaced_parts(config: CodecConfig, parent: Checkpoint) -> State:
    before, dropped = parent.definition, []
    optimizer = before.get("optimizer.discriminator", {}).get("type", config.optimizer.type)
    if not config.is_adversarial():
        dropped += ["discriminator/", "discriminator_adamw/"]
    elif "discriminator_adamw/updates" not in parent.state:
        say("The parent has no discriminator, so the branch's starts from random weights.")
    elif parent.state["discriminator"] != config.discriminator:
        say("The discriminators are not the parent's, so they start from random weights.")
        dropped += ["discriminator/", "discriminator_adamw/"]
    elif optimizer != config.optimizer.of("discriminator").type:
        say("The discriminator's optimizer is not the parent's kind, so its moments start at zero.")
        dropped.append("discriminator_adamw/")
    for name, section in config.loss.items():
        if _without_weight(section) != _without_weight(before.get(f"loss.{name}")):
            kinds = "mean", "square", "average"
            dropped.append(f"losses/{state_name(name)}.")
            dropped += [f"generator_adamw/{kind}/losses.{state_name(name)}." for kind in kinds]
    return {k: v for k, v in parent.state.items() if not k.startswith(tuple(dropped))}


def _without_weight(loss: Any) -> dict[str, Any]:
    return {k: v for k, v in loss.items() if k != "weight"} if isinstance(loss, dict) else {}

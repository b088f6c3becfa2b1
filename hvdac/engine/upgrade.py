"""Brings a checkpoint of an earlier release up to date as it is read, so that no other code must.

The file itself is never changed.
"""

import math
from collections.abc import Mapping
from typing import Any

from hvdac.engine.task import State

# The codec's rules up to release 0.2.0, whose checkpoints do not name them.
EARLIER_RULES = {"data.by": "recording", "data.valid_by": "recording", "fp32_stages": 0}
# The settings that release 0.1.0 lacked, with the values that it computed by.
_OPTIMIZER = {"type": "adamw", "schedule": "exponential", "cooldown": 0.2, "momentum": 0.9}
_OF_BOTH_TASKS = {f"optimizer.{key}": value for key, value in _OPTIMIZER.items()}
_OF_A_CODEC: dict[str, Any] = {
    "model.type": "dac",
    "optimizer.discriminator": {},
    "data.loudness_range": None,
    "data.mono": "mix",
    "phases.discriminator_every": 1,
    "phases.adversarial_freeze": [],
}
# Those that release 0.2.0 lacked too.
_OF_A_CODEC |= {"score": "mel_distance", "recogniser": None, "labels": None, "data.tracks": []}
_OF_A_CODEC |= {f"from_codes.{key}": None for key in ("track", "context", "output_rate")}


def holds_codec(state: Mapping[str, Any]) -> bool:
    """Tells whether the codec task saved this state."""
    return {"model", "discriminator", "origin"} <= state.keys()


def upgraded(definition: dict[str, Any], state: State) -> tuple[dict[str, Any], State]:
    """Returns a checkpoint's definition and state as this release would have saved them."""
    if definition.get("task") == "ctc":
        return _OF_BOTH_TASKS | definition, state
    if not (holds_codec(state) and "data.loudness" in definition):
        return definition, state
    model, lacking = state["model"], {"loudness": definition["data.loudness"]}
    if "hop_length" not in state:  # release 0.1.0 trained only DAC, and saved only its arguments
        lacking["hop_length"] = math.prod(model["encoder_rates"])
        lacking["codebook_sizes"] = [model["codebook_size"]] * model["n_codebooks"]
    codebooks = len((lacking | state)["codebook_sizes"])
    lacking |= {"codebook_strides": [1] * codebooks, "code_width": codebooks}
    return _OF_BOTH_TASKS | _OF_A_CODEC | EARLIER_RULES | definition, lacking | state

"""Reads the config of a run that began under an earlier release's defaults as it was meant."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hvdac.config.loading import Config
from hvdac.engine.upgrade import EARLIER_RULES
from hvdac.util.console import say
from hvdac.util.settings import dotted


def with_earlier_rules(config: Config, saved: Mapping[str, Any]) -> Any:
    """Returns the task's settings, with a checkpoint's rules in place of today's defaults.

    `saved` is the checkpoint's definition. A setting from the command line stays.
    """
    settings = config.settings
    if saved.get("task") != config.task:
        return settings
    for key, rule in EARLIER_RULES.items():
        if saved.get(key) != rule or key in dotted(config.overridden):
            continue
        section, _, name = key.rpartition(".")
        values = getattr(settings, section) if section else settings
        if getattr(values, name) == getattr(type(values), name):
            say(f"The checkpoint has {key}={rule}, which is kept. A branch can --set another.")
            kept = dataclasses.replace(values, **{name: rule})
            settings = dataclasses.replace(settings, **{section: kept}) if section else kept
    return settings

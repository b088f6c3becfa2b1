"""Describes a trained codec."""

from typing import Any

from hvdac.codec.facts import facts_of
from hvdac.workflows.common import sheltered
from hvdac.workflows.load import load


def info(model: str, checkpoint: str, trust: str | None) -> dict[str, Any]:
    """Returns the codec's rates, size, latency and arithmetic."""
    with sheltered():
        return facts_of(load(model, checkpoint=checkpoint, device="cpu", trust=trust))

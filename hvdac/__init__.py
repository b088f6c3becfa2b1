"""Trains neural audio codecs on clusters. `__all__` is the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdac.cluster.launcher import joined
    from hvdac.cluster.protocol import Cluster
    from hvdac.data.store import Store
    from hvdac.engine.schedule import Schedule
    from hvdac.engine.task import Audio, Mean, Task
    from hvdac.engine.trainer import Trainer
    from hvdac.tasks.context import Compute, Context
    from hvdac.util.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "Audio",
    "Cluster",
    "Compute",
    "Context",
    "Mean",
    "Schedule",
    "Store",
    "Task",
    "Trainer",
    "UserError",
    "joined",
]

_HOMES = {
    "Audio": "engine.task",
    "Cluster": "cluster.protocol",
    "Compute": "tasks.context",
    "Context": "tasks.context",
    "Mean": "engine.task",
    "Schedule": "engine.schedule",
    "Store": "data.store",
    "Task": "engine.task",
    "Trainer": "engine.trainer",
    "UserError": "util.errors",
    "joined": "cluster.launcher",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line catches signals within moments of starting.
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdac' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hvdac.{_HOMES[name]}"), name)

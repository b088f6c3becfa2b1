"""Trains neural audio codecs on clusters. `__all__` is the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdac.cluster.launcher import joined
    from hvdac.cluster.protocol import Cluster
    from hvdac.codec.stream import CodecStream
    from hvdac.codec.trained import Tokens, TrainedCodec
    from hvdac.engine.schedule import Schedule
    from hvdac.engine.task import Audio, Mean, Task
    from hvdac.engine.trackers import Tracker
    from hvdac.engine.trainer import Trainer
    from hvdac.models.dac.model import DAC
    from hvdac.models.interfaces import Batch, Codec, CodecOutput, Discriminator, Loss
    from hvdac.store.store import Store
    from hvdac.tasks.context import Context
    from hvdac.torchkit.compute import Compute
    from hvdac.util.errors import UserError
    from hvdac.workflows.evaluate import evaluate
    from hvdac.workflows.export import export
    from hvdac.workflows.extract import extract
    from hvdac.workflows.load import load
    from hvdac.workflows.score import score
    from hvdac.workflows.tokenize import tokenize
    from hvdac.workflows.train import train

__version__ = "0.2.0"
__all__ = [
    "DAC",
    "Audio",
    "Batch",
    "Cluster",
    "Codec",
    "CodecOutput",
    "CodecStream",
    "Compute",
    "Context",
    "Discriminator",
    "Loss",
    "Mean",
    "Schedule",
    "Store",
    "Task",
    "Tokens",
    "Tracker",
    "TrainedCodec",
    "Trainer",
    "UserError",
    "evaluate",
    "export",
    "extract",
    "joined",
    "load",
    "score",
    "tokenize",
    "train",
]

_HOMES = {
    "Audio": "engine.task",
    "Batch": "models.interfaces",
    "Cluster": "cluster.protocol",
    "Codec": "models.interfaces",
    "CodecOutput": "models.interfaces",
    "CodecStream": "codec.stream",
    "Compute": "torchkit.compute",
    "Context": "tasks.context",
    "DAC": "models.dac.model",
    "Discriminator": "models.interfaces",
    "Loss": "models.interfaces",
    "Mean": "engine.task",
    "Schedule": "engine.schedule",
    "Store": "store.store",
    "Task": "engine.task",
    "Tokens": "codec.trained",
    "Tracker": "engine.trackers",
    "TrainedCodec": "codec.trained",
    "Trainer": "engine.trainer",
    "UserError": "util.errors",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "extract": "workflows.extract",
    "joined": "cluster.launcher",
    "load": "workflows.load",
    "score": "workflows.score",
    "tokenize": "workflows.tokenize",
    "train": "workflows.train",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, so that the command line starts at once.
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdac' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hvdac.{_HOMES[name]}"), name)

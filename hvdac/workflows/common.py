"""What every workflow begins with."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, TypeAlias

from hvdac.cluster.launcher import joined
from hvdac.cluster.protocol import Cluster
from hvdac.util import host
from hvdac.util.errors import UserError, explaining_memory, explaining_paths

PathLike: TypeAlias = str | os.PathLike[str]  # a `Store` is one too
Device: TypeAlias = Literal["auto", "cpu", "cuda"]


def model_name(model: PathLike) -> str:
    """Returns a model's path or name as text."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"The model is given as {model!r}. Give its path or its name instead.")
    return os.fspath(model)


@contextmanager
def workflow(*, horovod: bool = False) -> Iterator[Cluster]:
    """Joins the launcher's job, if there is one, and works as `sheltered` does."""
    with joined(horovod=horovod) as cluster, sheltered():
        yield cluster


@contextmanager
def sheltered() -> Iterator[None]:
    """Sets the host program's settings aside, and turns faults of the machine into messages."""
    with ExitStack() as stack, explaining_paths(), explaining_memory("this work"):
        if "torch" in sys.modules:  # or else nothing can have changed its settings
            from hvdac.torchkit.settings import default_settings

            stack.enter_context(default_settings())
        with host.restored():
            yield

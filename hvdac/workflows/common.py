"""What every workflow begins with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from hvdac.cluster.launcher import joined
from hvdac.cluster.protocol import Cluster
from hvdac.util import host
from hvdac.util.errors import UserError, explaining_paths

PathLike: TypeAlias = str | os.PathLike[str]  # a `Store` is one too
Device: TypeAlias = Literal["auto", "cpu", "cuda"]


def model_name(model: PathLike) -> str:
    """Returns a model's path or name as text."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"The model is given as {model!r}. Give its path or its name instead.")
    return os.fspath(model)


@contextmanager
def workflow(*, horovod: bool = False) -> Iterator[Cluster]:
    """Joins the launcher's job, if there is one, and restores the process's settings afterwards."""
    with joined(horovod=horovod) as cluster, explaining_paths(), host.restored():
        yield cluster

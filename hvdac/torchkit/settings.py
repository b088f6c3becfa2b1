"""Sets the host program's torch settings aside while hvdac computes, and then restores them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch

_CUDNN = ("cuda", "conv"), ("cuda", "rnn")
# The (backend, operation) of each `fp32_precision`. One that is not set follows those before it.
_LEVELS = (
    *(("generic", "all"), ("cuda", "all"), ("mkldnn", "all"), ("cuda", "matmul"), *_CUDNN),
    *(("mkldnn", operation) for operation in ("matmul", "conv", "rnn")),
)
_HAS_LEVELS = hasattr(torch._C, "_get_fp32_precision_getter")  # from torch 2.9


class _Shared(NamedTuple):
    """The settings that all threads share."""

    dtype: torch.dtype
    matmul: str | None  # of `set_float32_matmul_precision`; None where the levels contradict it
    levels: dict[tuple[str, str], str]


_lock = threading.Lock()
# Blocks in several threads may end in any order. The last to end restores what the first one found.
_found: list[_Shared] = []


@contextmanager
def default_settings(tf32: bool = True) -> Iterator[None]:
    """Gives the block torch's own defaults: fp32 on the CPU, with gradients and no autocast.

    By those, a GPU's convolutions use TF32, as in Descript's trainer, and its matrix products do
    not. Without `tf32` nothing does, so that a GPU gives the codes of a CPU.
    """
    levels = dict.fromkeys(_LEVELS, "none" if tf32 else "ieee")
    levels |= dict.fromkeys(_CUDNN, "tf32" if tf32 else "ieee")
    with _lock:
        _found.append(_read())
        _write(_Shared(torch.float32, "highest", levels))
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if torch.get_default_device().type != "cpu":  # only then, since it slows every call
                stack.enter_context(torch.device("cpu"))
            yield
    finally:
        with _lock:
            _write(_found.pop())


def _read() -> _Shared:
    matmul = None
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    if _HAS_LEVELS:
        levels = {level: torch._C._get_fp32_precision_getter(*level) for level in _LEVELS}
    else:
        levels = dict.fromkeys(_CUDNN, "tf32" if torch.backends.cudnn.allow_tf32 else "ieee")
    return _Shared(torch.get_default_dtype(), matmul, levels)


def _write(wanted: _Shared) -> None:
    """Changes only what differs, from the top down, so that a level that follows goes on doing so.

    The public properties cannot do that: oneDNN's sets the generic level.
    """
    torch.set_default_dtype(wanted.dtype)
    if wanted.matmul and _read().matmul not in (None, wanted.matmul):
        torch.set_float32_matmul_precision(wanted.matmul)
    if not _HAS_LEVELS:
        torch.backends.cudnn.allow_tf32 = wanted.levels[_CUDNN[0]] == "tf32"
        return
    for level, precision in wanted.levels.items():
        if torch._C._get_fp32_precision_getter(*level) != precision:
            torch._C._set_fp32_precision_setter(*level, precision)

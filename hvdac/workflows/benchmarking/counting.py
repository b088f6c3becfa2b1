"""Counts the work that a GPU would be given, while the real code runs on the meta device.

A launch is an operation that touches memory, so a GPU runs more kernels than that:
- The fused AdamW counts as one launch for each model, but a step's two take about 7 kernels in all.
- `constant_pad_nd`, `slice_backward`, `unfold_backward` and `embedding_dense_backward` are each a
  fill and a kernel.
- The helper kernels of cuDNN and cuFFT are left out, as is the one that keeps a graph non-empty.

Bytes are those of an operation's inputs and outputs, as if no cache held any of them. The stock
step's Snake is counted unfused, though TorchScript may fuse it on a GPU. The fast step's host
dispatches include each graph and allreduce of a job that overlaps them.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ONLY_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {
    "copy_",
    "fill_",
    "zero_",
    "activate",
    "activate_backward",
    "weight_norm",
    "l1_distances",
}
_TENSORS_IN_A_LAUNCH = 48  # of a `foreach` operation, roughly


class WorkCounter(TorchDispatchMode):
    """Adds up `dispatches`, `bytes` and `flop`, and the `launches` of each operation."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.dispatches = self.bytes = self.flop = 0
        self._is_paused = False

    def totals(self) -> dict[str, int]:
        return {
            "launches": self.launches.total(),
            "host_dispatches": self.dispatches,
            "bytes": self.bytes,
            "flop": self.flop,
        }

    def as_one_launch(self, name: str, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Runs a function that torch.compile would make one kernel of."""
        self._is_paused = True
        result = function(*tensors)
        self._is_paused = False
        self.dispatches += 1
        self.launches[name] += 1
        self.bytes += _size(tensors) + _size(result)
        return result

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result: Any
        if name == "_fused_adamw_":  # it has no meta kernel, and returns nothing
            result = None
        elif name == "_weight_norm_interface_backward":  # it has none in torch 2.8
            result = torch.empty_like(args[1]), torch.empty_like(args[2])
        else:
            result = operator(*args, **kwargs)
        if name in ("convolution", "convolution_backward"):
            result = _as_cudnn_lays_it_out(result, args[0 if name == "convolution" else 1])
        if not self._is_paused:
            self.dispatches += 1
            self._count(operator, name, args, kwargs, result)
        return result

    def _count(self, operator: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = _on_device((args, kwargs))
        storages = {one.untyped_storage() for one in inputs}
        new = [one for one in _on_device(result) if one.untyped_storage() not in storages]
        arguments = zip(operator._schema.arguments, args, strict=False)
        changed = _on_device([v for a, v in arguments if a.alias_info and a.alias_info.is_write])
        if name in _ALLOCATIONS or torch.Tag.inplace_view in operator.tags or not (new or changed):
            return
        self.launches[name] += -(-len(args[0]) // _TENSORS_IN_A_LAUNCH) if "foreach" in name else 1
        self.bytes += _size(new) + (0 if name in _ONLY_SHAPE else _size(inputs))
        if name not in _OVERWRITES:  # what is changed in place is both read and written
            self.bytes += _size(changed)
        if name == "convolution" and args[2] is not None:  # torch adds the bias after cuDNN
            self.launches["bias"] += 1
            self.bytes += 2 * _size(result)
        if name == "convolution_backward":  # each of the gradients has its own pass over `grad`
            for_input, for_weight, for_bias = args[-1]
            self.launches[name] += for_input + for_weight + for_bias - 1
            self.bytes += (for_input + for_weight + for_bias - 1) * _size(args[0])
            self.bytes -= (not for_weight) * _size(args[1]) + (not for_input) * _size(args[2])
        if formula := flop_registry.get(operator.overloadpacket):
            self.flop += formula(*args, **kwargs, out_val=result)


def _on_device(values: Any) -> list[Tensor]:
    return [one for one in pytree.tree_leaves(values) if isinstance(one, Tensor) and one.is_meta]


def _size(values: Any) -> int:
    """Returns the bytes of the tensors. One that is broadcast counts only what it stores."""
    return sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in _on_device(values))


def _as_cudnn_lays_it_out(result: Any, x: Tensor) -> Any:
    """cuDNN answers channels-last input in kind. The meta device does not always."""
    if x.ndim != 4 or x.stride(1) != 1:
        return result

    def channels_last(one: Tensor) -> Tensor:
        return torch.empty_like(one, memory_format=torch.channels_last) if one.ndim == 4 else one

    return pytree.tree_map_only(Tensor, channels_last, result)

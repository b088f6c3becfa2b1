"""Prepares a model's normalised weights once for a pass, and on a GPU in a few launches."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from hvdac.torchkit.kernels.fused import WeightTable
from hvdac.torchkit.layers import NormedConv

# The least number of values in a group. A group's gradients arrive together, so one group for a
# whole model would leave no backward pass for the allreduce to overlap.
_GROUP = 16 << 20

# Each group's tables, by its first layer and then by all that a table depends on. They are kept
# because making one copies from the host, which a CUDA graph cannot capture.
_tables: weakref.WeakKeyDictionary[NormedConv, dict[object, WeightTable]]
_tables = weakref.WeakKeyDictionary()


@contextmanager
def shared_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, each weight is prepared at its first use, with the rest of its group."""
    layers = [
        one for one in model.modules() if isinstance(one, NormedConv) and not one.shared_weight
    ]
    for group in _groups(layers):
        prepare = functools.cache(functools.partial(_prepare, group))
        for place, layer in enumerate(group):
            layer.shared_weight = functools.partial(_pick, prepare, place)
    try:
        yield
    finally:
        for layer in layers:
            layer.shared_weight = None


@contextmanager
def constant_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, weights are shared, and no parameter gets a gradient."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        with shared_weights(model):
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _is_fused(layer: NormedConv) -> bool:
    """Activation checkpointing repeats a layer alone, so that layer cannot be part of a group."""
    is_partly_frozen = layer.weight_v.requires_grad != layer.weight_g.requires_grad
    return layer.options.fused and not layer.options.recompute and not is_partly_frozen


def _groups(layers: Sequence[NormedConv]) -> Iterator[list[NormedConv]]:
    filling: dict[object, list[NormedConv]] = {}
    grouped: set[Tensor] = set()  # one launch would race if it added twice to a tied gradient
    for layer in layers:
        if not _is_fused(layer) or layer.weight_v in grouped:
            yield [layer]
            continue
        grouped.add(layer.weight_v)
        kind = layer.dtype, layer.weight_v.requires_grad
        filling.setdefault(kind, []).append(layer)
        if sum(one.weight_v.numel() for one in filling[kind]) >= _GROUP:
            yield filling.pop(kind)
    yield from filling.values()


def _prepare(group: Sequence[NormedConv]) -> Sequence[Tensor]:
    first = group[0]
    if not _is_fused(first):
        return [first.normalised()]
    pairs = [(layer.weight_v, layer.weight_g) for layer in group]
    tensors = [one for pair in pairs for weight in pair for one in (weight, weight.grad)]
    addresses = tuple(one.data_ptr() for one in tensors if one is not None)
    key, tables = (
        (first.dtype, first.weight_v.requires_grad, addresses),
        _tables.setdefault(first, {}),
    )
    if key not in tables:
        tables[key] = WeightTable(pairs, first.dtype)
    return tables[key].weights()


def _pick(prepare: Callable[[], Sequence[Tensor]], place: int) -> Tensor:
    return prepare()[place]

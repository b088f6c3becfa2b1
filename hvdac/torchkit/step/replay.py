"""Captures a step once, and replays it without running its Python again.

On a GPU the step becomes CUDA graphs, with the allreduces between them. Elsewhere its operations
are recorded with their tensors. That is slow, but it fails in the same ways as a CUDA graph: a
replay sees only what has changed in memory, and no Python value.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hvdac.torchkit.allreduce import Action, Allreduces
from hvdac.util.errors import UserError, summary

T = TypeVar("T")


class CaptureError(UserError):
    """A capture has failed midway, after which CUDA's allocator cannot be trusted."""


class Capture(Protocol):
    """Turns the work that is queued within `running` into a series of graphs."""

    def running(self) -> AbstractContextManager[None]: ...

    def begin(self) -> None: ...

    def end(self) -> Action:
        """Returns a function that replays all that has been queued since `begin`."""


class Replay(Generic[T]):
    """Calling it repeats `step`, and returns the same tensors with new values.

    `step` must have run before, so that every kernel is compiled and tuned. Capturing may or may
    not execute it, so the caller must restore any state that it changes.
    """

    def __init__(self, step: Callable[[], T], allreduces: Allreduces, capture: Capture) -> None:
        self.actions: list[Action] = []

        def cut(between: list[Action]) -> None:
            self.actions += [capture.end(), *between]
            capture.begin()

        # A graph must end on the thread that began it, and gradient hooks cut it during backward.
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, capture.running(), allreduces.captured(cut):
            capture.begin()
            self._outputs = step()
            self.actions.append(capture.end())

    def __call__(self) -> T:
        for action in self.actions:
            action()
        return self._outputs


class CudaCapture:
    """CUDA graphs that share one memory pool, and so must be replayed in their own order."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._marker = torch.zeros((), device=stream.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        torch.cuda.synchronize()
        gc.collect()  # an earlier graph that was destroyed during this capture would break it
        torch.cuda.empty_cache()  # the pool cannot use what the eager steps have left cached
        with on_stream(self._stream):
            try:
                yield
            except Exception as error:
                if self._graph:
                    with suppress(RuntimeError):  # the step's error is the one to show
                        self.end()
                raise CaptureError(
                    f"The step could not be captured as CUDA graphs ({summary(error)}). Run it "
                    "again with --set fast_step=false, and it resumes from its last checkpoint."
                ) from error

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads go on calling CUDA: the prefetcher pins memory, and Horovod polls events.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._marker.zero_()  # so that no graph is empty

    def end(self) -> Action:
        graph, self._graph = self._graph, None
        assert graph
        graph.capture_end()

        def replay(keep_alive: Tensor = self._marker) -> None:
            graph.replay()

        return replay


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Queues the block's work on a side stream, in order with what precedes and follows it."""
    main = torch.cuda.current_stream()
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        main.wait_stream(stream)


class RecordedCapture(TorchDispatchMode):
    """Records each operation with the memory that it read and wrote, which it keeps alive."""

    def __init__(self) -> None:
        super().__init__()
        self._operations: list[tuple[Any, Any, Any, list[Tensor | None]]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with self:
            yield

    def begin(self) -> None:
        self._operations = []

    def end(self) -> Action:
        operations = self._operations

        @torch.no_grad()
        def replay() -> None:
            for operator, args, kwargs, outputs in operations:
                results = pytree.tree_leaves(operator(*args, **kwargs))
                for output, result in zip(outputs, results, strict=True):
                    if output is not None:
                        output.copy_(result)

        return replay

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _reads_from_device(operator, args):
            raise RuntimeError(f"{operator} reads from the device, which a graph cannot do")
        # Aliases, since a later operation may change a tensor's shape in place.
        inputs = pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        read = {
            one.untyped_storage() for one in pytree.tree_leaves(inputs) if isinstance(one, Tensor)
        }
        outputs = [
            one.detach() if isinstance(one, Tensor) and one.untyped_storage() not in read else None
            for one in pytree.tree_leaves(result)
        ]
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if writes or any(one is not None for one in outputs):  # a view needs no replay
            self._operations.append((operator, inputs[0], inputs[1], outputs))
        return result


def _reads_from_device(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # it does only if an index is a mask
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    reading = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in operator.tags for tag in reading)

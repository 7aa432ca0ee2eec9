"""Recording a function's GPU work once, so that the host can repeat it with a single call."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")

_ONE_AT_A_TIME = threading.Lock()  # as PyTorch asks of captures in one process
_STREAM_POOL = 32  # `torch.cuda.Stream()` hands out so many in turn
_taken_streams: set[Any] = set()
_free_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)


class NotRecordableError(Exception):
    """Its message says what a CUDA graph cannot hold."""


class Graph:
    """A CUDA graph with a stream that no other live graph has.

    cuBLAS keeps a workspace for each stream, whose address a graph records. PyTorch frees it with
    any graph that was recorded on that stream, so graphs that shared one would outlive theirs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _take_stream(device)
        self._held = [torch.cuda.CUDAGraph()]
        free = _free_streams[device]
        weakref.finalize(self, _give_back, self._held, self._stream, free).atexit = False

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """A function must run here once before it is recorded, to set up its libraries."""
        with _ONE_AT_A_TIME, torch.cuda.device(self._device):
            usual = torch.cuda.current_stream()
            # The stream's last graph may still be running, in memory that this one will be given.
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                usual.wait_stream(self._stream)

    def record(self, function: Callable[[], Result]) -> Result:
        """Within `on_own_stream`. Each `replay` fills the tensors of the result anew."""
        collects = gc.isenabled()
        gc.disable()  # freeing any other graph meanwhile would spoil the capture
        try:
            with torch.cuda.graph(
                self._held[0], stream=self._stream, capture_error_mode="thread_local"
            ):
                return function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a kernel may wait where `RefusingWaits` cannot see it
            raise NotRecordableError(f"the capture failed ({error})") from error
        finally:
            if collects:
                gc.enable()

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._held[0].replay()


def _take_stream(device: torch.device) -> Any:
    with _ONE_AT_A_TIME:
        if _free_streams[device]:
            return _free_streams[device].pop()
        for _ in range(_STREAM_POOL):
            if (stream := torch.cuda.Stream(device)) not in _taken_streams:
                _taken_streams.add(stream)
                return stream
    raise NotRecordableError("every CUDA stream has a graph already")


def _give_back(held: list[Any], stream: Any, free: list[Any]) -> None:
    held.clear()  # first, as this frees the stream's workspace
    free.append(stream)


class RefusingWaits(TorchDispatchMode):
    """Raises at an operation that needs the host, which a graph cannot hold.

    Try a function under this first: a capture that fails can leave the device's random generator
    unusable. Unlike `torch.cuda.set_sync_debug_mode`, it affects only this thread.
    """

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _needs_host(operation, args, kwargs):
            raise NotRecordableError(f"the model's {operation} waits for the device")
        if operation._can_decompose():  # in inference mode, its parts would go unseen
            with self:
                return operation.decompose(*args, **kwargs)
        return operation(*args, **kwargs)


def _needs_host(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    aten, packet = torch.ops.aten, operation.overloadpacket
    if packet in (aten.index, aten.index_put, aten.index_put_):
        indices = [x for x in args[1] if x is not None]
        return any(x.dtype == torch.bool or x.device != args[0].device for x in indices)
    if packet is aten._to_copy:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if packet is aten.copy_:
        return isinstance(args[1], Tensor) and args[0].device != args[1].device
    if packet is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return False
    return Tag.data_dependent_output in operation.tags or Tag.dynamic_output_shape in operation.tags

"""Recording a function's GPU work once, so that the host can repeat it with a single call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")

_ONE_AT_A_TIME = threading.Lock()  # as PyTorch asks of captures in one process


class NotRecordableError(Exception):
    """Its message says what a CUDA graph cannot hold."""


@contextmanager
def recording_stream(device: torch.device) -> Iterator[None]:
    """A function must run once on this stream before it is recorded, to set up its libraries."""
    with _ONE_AT_A_TIME, torch.cuda.device(device):
        own, usual = _stream(device), torch.cuda.current_stream()
        own.wait_stream(usual)
        try:
            with torch.cuda.stream(own):
                yield
        finally:
            usual.wait_stream(own)


def record(function: Callable[[], Result], device: torch.device) -> tuple[Any, Result]:
    """Within `recording_stream`. Each `replay()` of the graph fills the result's tensors anew."""
    graph = torch.cuda.CUDAGraph()
    capture = torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local")
    try:
        with capture:
            return graph, function()
    except RuntimeError as error:  # a kernel from another library may wait, unseen by PyTorch
        raise NotRecordableError(f"the capture failed ({error})") from error


@cache
def _stream(device: torch.device) -> Any:
    """One for each device, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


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

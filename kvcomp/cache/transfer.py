"""Tables of numbers on their way to a device and back, with no wait for its other work."""

from typing import Any

import torch
from torch import Tensor

_MOST_PAGEABLE_BYTES = 2**16  # CUDA queues a larger copy only from pinned memory, and else waits


def upload(numbers: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor(numbers, device=device)`, without waiting for a GPU to finish its work."""
    table = torch.as_tensor(numbers, dtype=dtype)
    if device.type != "cuda":
        return table.to(device)
    if table.is_cpu and table.numel() * dtype.itemsize > _MOST_PAGEABLE_BYTES:
        table = table.contiguous().pin_memory()  # torch reuses it only once the copy has run
    return table.to(device, non_blocking=True)


class Download:
    """A copy for the host, in pinned memory of its own. Reading it awaits no later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrival = None
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        if tensor.is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(tensor.device))

    def tolist(self) -> list[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()


def marked(mask: Tensor, count: int) -> Tensor:
    """The indices of the `count` entries that a flat mask marks. Knowing it, no GPU is awaited."""
    return (mask.nonzero_static(size=count) if mask.is_cuda else mask.nonzero())[:, 0]

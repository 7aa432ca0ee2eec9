"""Small tables of numbers for a device, made without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def upload(numbers: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor(numbers, device=device)`, without waiting for a GPU to finish its work."""
    return torch.as_tensor(numbers, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def marked(mask: Tensor, count: int) -> Tensor:
    """The indices of the `count` entries that a flat mask marks. Knowing it, no GPU is awaited."""
    return (mask.nonzero_static(size=count) if mask.is_cuda else mask.nonzero())[:, 0]

"""Sending small tables of numbers to a device."""

from typing import Any

import torch
from torch import Tensor


def upload(numbers: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor(numbers, device=device)`, without waiting for a GPU to finish its work."""
    return torch.as_tensor(numbers, dtype=dtype).to(device, non_blocking=device.type == "cuda")

"""Checksums of every value of a tensor, which are the same on every device."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_WIDTH = 2039  # words of 8 bytes. It is prime, so that no column of a weight lines up with it.


def stored_tensors(weight: Any) -> Iterator[Tensor]:
    """The weight itself, or the codes and scales inside one that torchao or quanto has made."""
    if is_traceable_wrapper_subclass(weight):
        for name in weight.__tensor_flatten__()[0]:
            yield from stored_tensors(getattr(weight, name))
    else:
        yield weight.detach().as_subclass(Tensor)


def checksums(tensor: Tensor) -> Tensor:
    """Bytes `[N]` on the tensor's device, which take no wait: the sums of the rows and of the
    columns of its words, and what fills no row.
    """
    data = _bytes(tensor.detach())
    whole = len(data) - len(data) % (8 * _WIDTH)
    if not whole:
        return data.clone()
    data = data.clone() if data.storage_offset() % 8 else data
    words = data[:whole].view(torch.int64).view(-1, _WIDTH)
    return torch.cat([_bytes(words.sum(0)), _bytes(words.sum(1)), data[whole:]])


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def of_tensors(tensors: list[Tensor]) -> list[str]:
    """Each is reduced where it lies, and the results come to the host in one copy per device."""
    hashes = [xxhash.xxh3_128(f"{x.dtype} {list(x.shape)}".encode()) for x in tensors]
    by_device = defaultdict(list)
    for found, tensor in zip(hashes, tensors, strict=True):
        for part in stored_tensors(tensor):
            by_device[part.device].append((found, checksums(part)))
    for reduced in by_device.values():
        on_host = torch.cat([x for _, x in reduced]).cpu().numpy()
        for found, x in reduced:
            found.update(on_host[: len(x)].data)
            on_host = on_host[len(x) :]
    return [found.hexdigest() for found in hashes]

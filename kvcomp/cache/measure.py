"""Bytes, read from the storage behind tensors."""

from collections.abc import Iterable

from torch import Tensor


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """A slice counts as the whole buffer that it keeps alive, and a shared buffer counts once."""
    stores = [tensor.untyped_storage() for tensor in tensors]
    return sum({(store.device, store.data_ptr()): store.nbytes() for store in stores}.values())

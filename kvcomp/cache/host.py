"""Keys and values that lie in host memory, and that a GPU reads there.

Under unified addressing, pinned memory has one address for the host and for every GPU. So it can be
wrapped as a tensor that says it is on the GPU, and takes none of its memory. Kernels, CUDA graphs
and torch's own operations then read it like any other, and only what they load crosses the bus.

The host never reads that memory, and the device does so in stream order, so nobody waits for the
copy. Nor can a step that is under way lose its entries: torch reuses a pinned buffer only once the
stream that filled it has finished all that was launched before the buffer was freed.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import SIDES, Segment, on_device
from kvcomp.cache.stack import SegmentStack
from kvcomp.errors import UnsupportedError

# Positions, bias and a codec's tables are small, and stay on the device.
_COLUMNS = (*SIDES, *(f"{side}.scales" for side in SIDES))


def bytes_of_entries(stack: SegmentStack, layers: Collection[int]) -> int:
    """What `placed` puts in host memory for these layers, or would if the model were on a GPU."""
    total = 0
    for slab in stack.layers.slabs if layers else ():
        entries = zip(slab.layers, stack.entries_by_layer(slab).tolist(), strict=True)
        line = sum(x.shape[1:].numel() * x.itemsize for x in _entries(slab.segment).values())
        total += line * sum(count for layer, count in entries if layer in layers)
    return total


def placed(
    stack: SegmentStack, device_of: Callable[[int], torch.device], on_host: Collection[int] = ()
) -> SegmentStack:
    """With each layer on its device, but the entries of the layers `on_host` in host memory.

    It is the same stack if they lie there already. On a CPU they always do.
    """
    hosted = frozenset(x for x in on_host if device_of(x).type == "cuda")
    places = {layer: (device_of(layer), layer in hosted) for layer in stack.layers}
    slabs = stack.layers.slabs
    if all(_lies_at(x.segment, *place) for x in slabs for place in {places[i] for i in x.layers}):
        return stack
    layers, key = stack.copied_out().layers, tuple(places.values())
    if (moved := layers.placements.get(key)) is None:
        moved = layers.placements[key] = _moved(layers, places)
    return SegmentStack(moved)


def is_on_host(tensor: Tensor) -> bool:
    """Whether it says that it is on a GPU, and lies in host memory."""
    return tensor.is_cuda and tensor.untyped_storage().data_ptr() in _PINNED


def _entries(segment: Segment) -> dict[str, Tensor]:
    return {name: x for name, x in segment.columns.items() if name in _COLUMNS}


def _lies_at(segment: Segment, device: torch.device, on_host: bool) -> bool:
    columns = _entries(segment).values()
    return all(x.device == device and (not x.numel() or is_on_host(x) == on_host) for x in columns)


def _moved(layers: Layers, places: dict[int, tuple[torch.device, bool]]) -> Layers:
    slabs = layers.split_by(places.__getitem__)
    # One call for each device, so that the tables that segments share stay shared.
    moved: dict[Segment, Segment] = {}
    for device in {device for device, _ in places.values()}:
        own = [x for x in slabs if places[x.layers[0]][0] == device]
        segments = tuple(_with_entries_at(x.segment, *places[x.layers[0]]) for x in own)
        moved |= zip((x.segment for x in own), on_device(segments, device), strict=True)
    return Layers(Slab(own, moved[segment]) for own, segment in slabs)


def _with_entries_at(segment: Segment, device: torch.device, on_host: bool) -> Segment:
    def moved(column: Tensor) -> Tensor:
        is_slice = column.nbytes < column.untyped_storage().nbytes()  # it keeps the rest alive
        if column.device == device and is_on_host(column) == on_host and not is_slice:
            return column
        if on_host and column.numel():
            return _to_host(column, device)
        return column.to(device, copy=True)

    columns = {name: moved(x) for name, x in _entries(segment).items()}
    return replace(segment, columns=segment.columns | columns)


class _Pinned:
    """Describes pinned bytes as a GPU's. The tensor that torch makes of it keeps it alive."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.__cuda_array_interface__ = {
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.data_ptr(), False),
            "version": 2,
        }


_PINNED = WeakValueDictionary[int, _Pinned]()  # by address


def _to_host(column: Tensor, device: torch.device) -> Tensor:
    if column.requires_grad:
        raise UnsupportedError(
            "Entries in host memory have no gradient. Call the model under torch.no_grad(), or "
            "leave out on_host=True."
        )
    with torch.cuda.device(device):
        memory = torch.empty(column.shape, dtype=column.dtype, device="cpu", pin_memory=True)
        # Even from the host it goes through the device, by which torch learns the buffer's stream.
        memory.copy_(column.to(device), non_blocking=True)
        pinned = _PINNED[memory.data_ptr()] = _Pinned(memory)
        wrapped = torch.as_tensor(pinned, device=device)
    if wrapped.data_ptr() != memory.data_ptr():
        raise UnsupportedError(
            f"This version of torch does not let {device} read host memory in place. Leave out "
            "on_host=True, or run the model on one GPU."
        )
    return wrapped.view(column.dtype).view(column.shape)

"""The bytes that a query reads, counted as they would be for a model in 16 bits.

An entry costs its key, its value, their scales and its bias. Positions and a codec's tables are not
counted. The layers in which a row selects are counted on the device, and the others on the host.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.selected import SelectedInput
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.model.parts import ModelParts
from kvcomp.press.query_view import QueryView, Selection, in_pages


class BytesRead(NamedTuple):
    """Summed over the queries that gave an answer's tokens."""

    read: float
    uncompressed: float  # what they would have read of the whole cache in 16 bits


def in_16_bit_bytes(tensor: Tensor) -> int:
    return tensor.numel() * _itemsize(tensor)


def _itemsize(tensor: Tensor) -> int:
    return min(2, tensor.itemsize) if tensor.is_floating_point() else tensor.itemsize


def entry_bytes(segment: Segment) -> tuple[int, int]:
    """Of one entry's key, with its bias, and of its value."""

    def of(*columns: Tensor | None) -> int:
        return sum(x.shape[1:].numel() * _itemsize(x) for x in columns if x is not None)

    keys, values = ((segment.columns[side], segment.scales(side)) for side in SIDES)
    return of(*keys, segment.bias), of(*values)


def selected_bytes(
    step: QueryView, selection: Selection, chosen: SelectedInput, lanes: Mapping[str, Tensor]
) -> Tensor:
    """`[lanes, Q]`, in one layer. Query heads that choose apart are charged their union."""
    stored, seen, is_recent = chosen.stored, chosen.seen, chosen.is_recent()
    values = in_pages(chosen, by_group=True) | is_recent
    keys = values if chosen.products is None else is_recent
    for mask in step._keys_read:
        keys = keys | (step.visible if mask is None else mask.any(2, True) & step.visible)
    is_stored = torch.arange(stored.places.shape[2], device=seen.device) < stored.counts[..., None]
    sides = zip(
        (keys, values),
        lanes["entry_bytes"].unbind(3),
        (chosen.tail_keys, chosen.tail_values),
        strict=True,
    )
    of_keys, of_values = (
        (mask[:, :, 0] * sizes.where(is_stored, 2 * tail.shape[3])[:, :, None]).sum((1, 3))
        for mask, sizes, tail in sides
    )
    if selection.index_bytes is not None:
        return of_keys + of_values + torch.broadcast_to(selection.index_bytes, seen.shape).sum(1)
    line = sum(in_16_bit_bytes(x[0, 0, 0]) for x in step.index.values())
    pages = (seen + (step.page_size - 1)) // step.page_size
    return of_keys + of_values + line * pages.sum(1) + lanes["table_bytes"][:, None]


class _Call(NamedTuple):
    stacks: int  # a number in `ReadCounter._stored`
    selected: Collection[int]  # the layers that are counted elsewhere
    tail_length: int  # after the call
    seen: int
    queries: int  # the last so many of its tokens count


class ReadCounter:
    """For one row. A step only notes its lengths, and the sums are made once."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts, self._calls, self._selected_bytes = parts, list[_Call](), 0.0
        self._stacks: tuple[SegmentStack, ...] = ()
        self._stored: list[np.ndarray] = []  # each [layers, 2]: entries in a head, and all bytes

    def add_call(
        self,
        stacks: tuple[SegmentStack, ...],
        selected: Collection[int],
        tail_length: int,
        seen: int,
        queries: int,
    ) -> None:
        if stacks != self._stacks:
            self._stacks = stacks
            self._stored.append(np.sum([_stored(stack) for stack in stacks], axis=0))
        self._calls.append(_Call(len(self._stored) - 1, selected, tail_length, seen, queries))

    def add_selected(self, size: float) -> None:
        self._selected_bytes += size

    def total(self, calls: int) -> BytesRead:
        """Of its first so many calls. A window is taken to be full of the stored entries."""
        parts, read, uncompressed = self._parts, self._selected_bytes, 0.0
        layers, slab_of = sorted(parts.layers), self._stacks[0].slab_of
        per_token = np.array([2 * slab_of[i].heads * sum(slab_of[i].segment.sizes) for i in layers])
        for (number, selected), own in groupby(self._calls[:calls], key=lambda x: x[:2]):
            lengths = [(x.tail_length - i, x.seen - i) for x in own for i in range(x.queries)]
            tails, seen = np.array(lengths).T[..., None]
            reach, (entries, stored) = _reach(parts, layers, seen), self._stored[number].T
            tails = np.minimum(tails, reach)
            shares = np.minimum(1, (reach - tails) / np.maximum(entries, 1e-9))
            sizes = tails * per_token + shares * stored
            read += float(sizes[:, ~np.isin(layers, list(selected))].sum())
            uncompressed += float((reach * per_token).sum())
        return BytesRead(read, uncompressed)


def _reach(parts: ModelParts, layers: Sequence[int], seen: np.ndarray) -> np.ndarray:
    """`[queries, layers]`: the tokens that each query can see, were none evicted."""
    reach = np.repeat(seen, len(layers), axis=1)
    for at, layer in enumerate(layers):
        if (window := parts.window) is not None and layer in parts.windowed_layers:
            is_chunked = parts.layers[layer].chunk_size is not None
            own = seen[:, 0]
            reach[:, at] = (own - 1) % window + 1 if is_chunked else np.minimum(own, window)
    return reach


def _stored(stack: SegmentStack) -> np.ndarray:
    """`[layers, 2]`: the mean entries of a head, and the bytes of all heads."""
    layers = list(stack.layers)
    found = np.zeros((len(layers), 2))
    for slab in stack.layers.slabs:
        entries = stack.entries_by_layer(slab)
        sizes = np.array([1 / slab.heads, sum(entry_bytes(slab.segment))])
        found[np.searchsorted(layers, slab.layers)] += entries[:, None] * sizes
    return found

"""What a cache holds, read from its tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import Cache

from kvcomp.cache.measure import held_bytes
from kvcomp.integrations.adapter.convert import ragged_layers
from kvcomp.integrations.adapter.layer import RaggedLayer
from kvcomp.integrations.adapter.state import CacheRow, CacheState
from kvcomp.model import caches


def kept_positions(cache: Cache, layer: int) -> list[list[list[int]]]:
    """Return the sorted positions of the tokens that one layer of a cache holds.

    The result is a nested list, which is indexed as `positions[row][kv_head]`. Positions count a
    row's tokens from 0, and leave the padding out. Tokens that were fed after the compression are
    included. A cache that no press has touched keeps its padding, so all its slots are listed. In a
    compressed cache, a layer with shared KV gives the positions of the layer that it reads.
    """
    layers = caches.all_layers(cache, 0)
    layer = next((i for i, x in ragged_layers(cache).items() if layer in x.readers), layer)
    if not -len(layers) <= layer < len(layers):
        raise IndexError(f"The cache has {len(layers)} layers, so it has no layer {layer}.")
    held = layers[layer]
    if isinstance(held, RaggedLayer) and not held.cropped_by_hand:
        rows = [held.row(row).positions for row in range(held.rows)]
        return [[head[head >= 0].tolist() for head in row] for row in rows]
    if not isinstance(held, caches.LayerBase) or not held.is_initialized:
        raise ValueError(f"Layer {layer} ({type(held).__name__}) holds no keys.")
    seen = max(int(x.get_seq_length()) for x in layers if isinstance(x, caches.LayerBase))
    if isinstance(held, RaggedLayer) or not caches.holds_all_it_should(held, seen):
        raise ValueError(f"Layer {layer} was cropped by hand, which leaves no record of positions.")
    assert held.keys is not None
    if caches.bits(cache) is not None:
        raise ValueError("This QuantizedCache was never pressed, so it holds every token.")
    row_count, heads, length = held.keys.shape[:3]
    slots = range(max(0, seen - length), seen)
    return [[list(slots) for _ in range(heads)] for _ in range(row_count)]


def cache_bytes(cache: Cache) -> int:
    """Return the bytes that a cache's tensors hold, with their spare room and bookkeeping."""
    return held_bytes(tensors_in(caches.all_layers(cache, 0)))


def tensors_in(item: Any, links: bool = False) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, dict):
        yield from tensors_in(list(item.values()), links)
    elif isinstance(item, list | tuple):
        for part in item:
            yield from tensors_in(part, links)
    elif isinstance(item, CacheRow):
        yield from item.lookback.tensors()
        for segment in (x for stack in item.stacks for x in stack.all_segments()):
            yield from segment.tensors(links)
    elif isinstance(item, caches.LayerBase | CacheState) or caches.is_recurrent(item):
        yield from tensors_in(vars(item), links)

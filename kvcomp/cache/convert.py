"""Whole-cache operations: making a stock cache ragged, and undoing a failed call."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.kept import Kept
from kvcomp.cache.layer import RaggedLayer
from kvcomp.cache.ledger import Ledger
from kvcomp.cache.quantization import check_bits
from kvcomp.compat import caches
from kvcomp.compat.model import ModelParts
from kvcomp.errors import UnsupportedError


def ledger_of(cache: Any) -> Ledger | None:
    """The cache's ledger; None for a stock cache, or no cache."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, RaggedLayer):
            return layer.ledger
    return None


def ragged_layers(cache: Any) -> dict[int, RaggedLayer]:
    return {i: layer for i, layer in enumerate(cache.layers) if isinstance(layer, RaggedLayer)}


def stock_length(cache: Any, parts: ModelParts) -> int:
    """The most slots that any attention layer knows of."""
    layers = caches.all_layers(cache, parts.num_layers)
    return max(int(layers[index].get_seq_length()) for index in parts.attention)


def check_convertible(cache: Any, parts: ModelParts) -> None:
    caches.check_replaceable(cache, list(parts.attention))
    check_bits(caches.bits(cache))


def make_ragged(cache: Any, parts: ModelParts, counts: Tensor, start: int = 0) -> Ledger:
    """Put an empty `RaggedLayer` in place of each attention layer."""
    indices = list(parts.attention)
    check_convertible(cache, parts)
    ledger = Ledger(counts, start, caches.capacity(cache, parts.window))
    ledger.bits = caches.bits(cache)
    layers = caches.all_layers(cache, parts.num_layers)
    for index in indices:
        layers[index] = RaggedLayer(ledger, caches.blank(layers[index]), index == indices[0])
    cache.layers = layers
    return ledger


def cropped_layers(cache: Any, parts: ModelParts, seen: int) -> set[int]:
    """The layers of a stock cache that hold less than `seen` slots would have left."""
    layers = caches.all_layers(cache, parts.num_layers)
    return {i for i in parts.attention if not caches.holds_all_it_should(layers[i], seen)}


def repair(cache: Any, parts: ModelParts, seen: int, real: Tensor | None) -> Ledger | None:
    """Make a cache ragged if it was cropped by hand after `seen` slots; else leave it stock."""
    cropped = cropped_layers(cache, parts, seen)
    if not cropped:
        return None
    layers, indices = caches.all_layers(cache, parts.num_layers), list(parts.attention)
    if real is not None and not real.all():
        raise UnsupportedError(
            "A padded cache was cropped by hand, so there is no telling which of its entries are "
            "padding. Crop one row at a time, or use a press."
        )
    for index in indices:
        keys, values = layers[index].keys, layers[index].values
        if keys is None or keys.ndim != 4 or keys.shape[:3] != values.shape[:3]:
            raise ValueError(f"Layer {index} of the cache does not hold a value for each key.")
    first = layers[indices[0]].keys
    ledger = make_ragged(cache, parts, torch.full((len(first),), seen, device=first.device), seen)
    for index, layer in ragged_layers(cache).items():
        keys, values = layers[index].keys, layers[index].values
        positions = torch.arange(seen - keys.shape[2], seen, device=keys.device)
        positions = positions.expand(keys.shape[:3])
        layer.retain(Kept.pack(keys, values, positions, positions >= 0))
        layer.cropped_by_hand = index in cropped
    return ledger


def seal(cache: Any, ledger: Ledger) -> None:
    """End a compression: every layer has moved its tail into its kept entries."""
    ledger.fold()
    for layer in ragged_layers(cache).values():
        assert layer.kept is not None
        layer.retain(layer.kept.quantized(ledger.bits))
        if ledger.capacity is not None:
            layer.reserve()


def spread_rows(cache: Any, ledger: Ledger, rows: int) -> None:
    """Repeat each row until there are `rows`, as for beams. Kept entries are not copied."""
    if rows % ledger.rows:
        raise ValueError(
            f"The cache has {ledger.rows} rows, but the input has {rows}. (Beams and several "
            "return sequences leave a row for each; go on from a copy made before them.)"
        )
    if rows != ledger.rows:
        cache.reorder_cache(torch.arange(ledger.rows).repeat_interleave(rows // ledger.rows))


def fork_row(cache: Any, row: int) -> Any:
    """A cache for one call that goes on from one row, in mid-compression, sharing its entries."""
    source = ledger_of(cache)
    assert source is not None
    counts, own = source.totals()[row : row + 1], torch.tensor([row])
    ledger = Ledger(counts, int(counts))
    ledger.shifts, ledger.moves = source.shifts[row : row + 1], source.moves[row : row + 1]
    fork = copy.copy(cache)
    fork.layers = [caches.copy_of(layer) for layer in cache.layers]
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, RaggedLayer):
            fork.layers[index] = RaggedLayer(ledger, layer.blank, layer.leads)
            fork.layers[index].kept = layer.kept_of(row)
        elif caches.is_recurrent(layer):
            fork.layers[index].reorder_cache(own)
            caches.freeze(fork.layers[index])
    return fork


def checkpoint(cache: Any) -> Callable[[], None]:
    """Return a function that puts the cache back as it is now. No entry is copied."""
    layers, ledger = list(cache.layers), ledger_of(cache)
    states = [caches.copy_of(layer) for layer in layers]
    restore_ledger = None if ledger is None else ledger.checkpoint()

    def restore() -> None:
        cache.layers = layers
        for layer, state in zip(layers, states, strict=True):
            layer.__dict__ = vars(state)
        if restore_ledger is not None:
            restore_ledger()

    return restore

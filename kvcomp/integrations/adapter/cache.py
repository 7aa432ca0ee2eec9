"""A compressed cache: the caller's own `Cache`, with a `RaggedLayer` for each attention layer.

The layers hold only their tails. They share one `CacheState`, which holds the rows and knows the
tokens that the cache has seen. `kept_positions` and `cache_bytes` tell a user what it holds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.dense import DenseLayer, unpack
from kvcomp.cache.gradients import deep_copy
from kvcomp.cache.layers import Layers
from kvcomp.cache.segment import SIDES, Segments, held_bytes
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.rows import PressState
from kvcomp.engine.selection.index import Selector
from kvcomp.engine.selection.lanes import LaneTable
from kvcomp.model import caches
from kvcomp.model.caches import PassThroughLayer
from kvcomp.model.parts import LayerSpec
from kvcomp.model.tokens import EMBEDDED
from kvcomp.press.selector import SelectorPress

PADDING = -2  # in place of a token id: padding, or a slot not yet used
_UNKNOWN = -1
_PRIME = 2**31 - 1
_SPARE_SLOTS = 16  # the least that the tail grows by
_Side = TypeVar("_Side")


@dataclass(frozen=True, eq=False)
class CacheRow:
    """Beams and repeated rows are the same object, so they share their entries."""

    stacks: tuple[SegmentStack, ...]  # one, once the cache is compressed
    press_state: PressState  # its `prompt_length` goes up to the last call that fed several tokens

    def with_layers(self, layers: Layers) -> "CacheRow":
        old = self.stacks[0].layers if self.stacks else Layers()
        return replace(self, stacks=(SegmentStack(old.updated(layers)),))

    def with_selector(self, selector: Selector) -> "CacheRow":
        return replace(self, press_state=replace(self.press_state, selector=selector))


class CacheState:
    """Slots are columns of the batch; positions count a row's tokens, padding left out.

    The compressed past is summed up in a few numbers per row. Only the tail is held by slot.
    Only a static tail's `ids` and `cursor` are written in place, as a CUDA graph needs.
    """

    def __init__(self, counts: Tensor, start: int, capacity: int | None, bits: int | None) -> None:
        self.start = start  # the slot at which the tail begins
        self.capacity = capacity  # the most slots that the cache may see
        self.pressed_by: tuple[str, dict[str, Any]] | None = None  # see `settings_of`
        self.evicts_while_decoding = False  # whether a decoding press has run on it
        self.has_graph = False  # whether anything that it holds needs a gradient
        self.lost_graph = False  # whether a call without gradients has come since
        self.counts = counts  # [B] tokens before the tail
        self.digests = torch.where(counts > 0, _UNKNOWN, 0)  # [B] checksum of those tokens
        # RoPE position id = token position + model_rope_offset + press_rope_offset. Both are [B].
        self.model_rope_offsets = torch.zeros_like(counts)  # from images, or the caller's ids
        self.press_rope_offsets = torch.zeros_like(counts)  # from a press that re-rotates keys
        self.ids = counts.new_empty(len(counts), 0)  # [B, T] the tail's tokens
        self.cursor: Tensor | None = None  # the tail's used slots, once its shape is fixed
        self.call: Any = None  # the forward call in progress
        self.lanes = LaneTable()  # of the rows that select. They hold nothing that cannot be remade
        self.question_slot: int | None = None  # where a context of the pipeline's ends
        self.set_rows([CacheRow((), PressState(bits=bits, prompt_length=0))] * len(counts))

    def set_rows(self, rows: Sequence[CacheRow]) -> None:
        self.rows, self.attention_plan = tuple(rows), AttentionPlan([row.stacks for row in rows])

    @property
    def selector(self) -> SelectorPress | None:
        """It is the same in all rows."""
        selector = self.rows[0].press_state.selector
        return None if selector is None else selector.press

    def is_question(self, ids: Tensor) -> bool:
        return ids.shape[1] > 1 or self.seen == self.question_slot

    def drop_lanes(self) -> None:
        """A crop need not: the line of a page is written again when the page is finished again."""
        self.lanes = LaneTable()

    @property
    def rounding_interval(self) -> int | None:
        """The fewest tokens between two roundings of a row. None if nothing rounds any."""
        intervals = [row.press_state.rounding_interval for row in self.rows]
        return min([x for x in intervals if x is not None], default=None)

    @property
    def may_round(self) -> bool:
        """Whether a static tail has room for more tokens than a row's entries stay unrounded."""
        interval = self.rounding_interval
        return interval is not None and self.ids.shape[1] > interval

    @property
    def used(self) -> int:
        return self.ids.shape[1] if self.cursor is None else int(self.cursor)

    @property
    def seen(self) -> int:
        return self.start + self.used

    def totals(self) -> Tensor:
        """`[B]`: the tokens seen."""
        return self.counts + (self.ids != PADDING).sum(1)

    def positions(self) -> Tensor:
        """`[B, T]`: the position in each slot of the tail, or -1."""
        real = self.ids != PADDING
        return torch.where(real, self.counts[:, None] + real.cumsum(1) - 1, -1)

    def append(self, ids: Tensor) -> Tensor:
        """Record new tokens, and return their slots in the tail."""
        slots = torch.arange(ids.shape[1], device=ids.device)
        if self.cursor is None:
            slots += self.ids.shape[1]
            self.ids = torch.cat([self.ids, ids], dim=1)
        else:
            slots = slots + self.cursor
            self.ids.index_copy_(1, slots, ids)
            self.cursor.add_(ids.shape[1])
        return slots

    def fold(self) -> None:
        """Count the tail as part of the compressed past."""
        self.digests = _extended(self.digests, self.ids, self.positions())
        self.start, self.counts = self.seen, self.totals()
        room = 0 if self.capacity is None else self.capacity - self.start
        with torch.inference_mode(False):  # they may be written outside it
            self.ids = self.counts.new_full((len(self.rows), room), PADDING)
            self.cursor = None if self.capacity is None else self.counts.new_zeros(())

    def crop(self, count: int) -> None:
        """Forget the tail's newest slots."""
        used = self.used - count
        self._forget_newest((self.ids[:, used:] != PADDING).sum(1))
        if self.cursor is None:
            self.ids = self.ids[:, :used]
        else:
            self.ids[:, used:] = PADDING
            self.cursor.sub_(count)

    def select_rows(self, rows: Tensor) -> None:
        for name in ("counts", "digests", "model_rope_offsets", "press_rope_offsets", "ids"):
            setattr(self, name, getattr(self, name)[rows.to(self.ids.device)])
        sources = rows.tolist()
        for number in range(len(self.rows)):
            if sources[number : number + 1] != [number]:
                self.lanes.release(number)
        self.set_rows([self.rows[row] for row in sources])

    def _forget_newest(self, counts: Tensor) -> None:
        """Take tokens that the cache no longer holds out of each row's lookback."""
        if not any(row.press_state.lookback.tokens for row in self.rows):
            return
        rows = []
        for row, count in zip(self.rows, counts.tolist(), strict=True):
            lookback = row.press_state.lookback.without_newest(count)
            rows.append(CacheRow(row.stacks, replace(row.press_state, lookback=lookback)))
        self.set_rows(rows)

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that puts everything back, at the same addresses."""
        state = dict(vars(self))
        written = [] if self.cursor is None else [(x, x.clone()) for x in (self.ids, self.cursor)]

        def restore() -> None:
            self.__dict__ = state
            self.drop_lanes()
            for tensor, saved in written:
                tensor.copy_(saved)

        return restore

    def follow_mask(self, real: Tensor, can_hide: bool) -> None:
        """Check a caller's mask `[B, seen]` of the cached slots against what was fed.

        `generate` feeds padding to a row that has finished, and the caller's next mask hides
        it. So a row's last tokens may be hidden after the fact; nothing else may change.
        """
        fed = self.ids[:, : self.used] != PADDING
        tail = real[:, self.start :]
        followed = tail.flip(1).cumsum(1).flip(1) > 0
        wrong = (tail != fed) & followed if can_hide else tail != fed
        rows = wrong.any(1) | (real[:, : self.start].sum(1) != self.counts)
        if rows.any():
            row = int(rows.nonzero()[0])
            raise ValueError(
                f"attention_mask marks {int(real[row].sum())} cached tokens in row {row}, which "
                f"are not the {int(self.totals()[row])} that the cache was fed. "
                "Pass the earlier mask, extended by the new tokens."
            )
        if (tail != fed).any():
            self._forget_newest((fed & ~tail).sum(1))
            self.ids = self.ids.clone()
            self.ids[:, : self.used].masked_fill_(~tail, PADDING)

    def forget_ids(self) -> None:
        """Accept any ids as those of the compressed past."""
        self.digests = torch.full_like(self.digests, _UNKNOWN)

    def was_fed(self, ids: Tensor, real: Tensor) -> bool:
        """Whether `ids` `[B, seen]` are the cached tokens, as far as those were fed as ids."""
        ids = ids.masked_fill(~real, PADDING)
        past, tail = ids[:, : self.start], ids[:, self.start :]
        positions = real[:, : self.start].cumsum(1) - 1
        digests = _extended(torch.zeros_like(self.digests), past, positions)
        fed = self.ids[:, : self.used]
        same_past = (digests == self.digests) | (self.digests == _UNKNOWN)
        return bool(same_past.all() and ((tail == fed) | (fed < 0) | (tail < 0)).all())


def digest_of(ids: Tensor) -> Tensor:
    """`[1]`: the checksum of one row's tokens."""
    return _extended(ids.new_zeros(1), ids[None], torch.arange(len(ids), device=ids.device))


def _extended(digests: Tensor, ids: Tensor, positions: Tensor) -> Tensor:
    """Add tokens `[B, T]` to each row's checksum, which padding does not affect."""
    mixed = (ids * 1_000_003 + positions * 7_368_787 + 1) % _PRIME
    terms = torch.where(ids >= 0, mixed * mixed % _PRIME, 0)
    unknown = (digests == _UNKNOWN) | (ids == EMBEDDED).any(1)
    return torch.where(unknown, _UNKNOWN, (digests + terms.sum(1)) % _PRIME)


class RaggedLayer(PassThroughLayer):
    """Each row reads its segments, which the shared state holds, and then this layer's tail."""

    def __init__(self, state: CacheState, spec: LayerSpec, blank: Any, is_first: bool) -> None:
        super().__init__()
        self.state, self.index = state, int(spec.module.layer_idx)
        self.readers = list(spec.readers)  # the layers with shared KV that read this one
        self._latent = spec.latent
        self.blank = blank  # the empty stock layer that `reset` goes back to
        self.is_first = is_first  # transformers edits a cache layer by layer; one edits the state
        self.rows = len(state.rows)
        self.tail: tuple[Tensor, Tensor] | None = None  # keys, values [B, H, room, D]
        self.cropped_by_hand = False  # if so, the segments' positions only give an order

    def __deepcopy__(self, memo: dict[int, Any]) -> "RaggedLayer":
        memo.setdefault(id(self.state.selector), self.state.selector)  # it may hold a model
        return deep_copy(self, list(tensors_in([self.tail, self.state.rows], links=True)), memo)

    def append(self, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Write new entries to the slots that the state gave them, and return the tail."""
        length = self.state.ids.shape[1]
        if not torch.compiler.is_compiling():
            self._make_room(keys, values, length)
        assert self.tail is not None
        self.tail[0].index_copy_(2, slots, keys)
        self.tail[1].index_copy_(2, slots, values)
        return self.tail[0][:, :, :length], self.tail[1][:, :, :length]

    def _make_room(self, keys: Tensor, values: Tensor, length: int) -> None:
        old = self.tail
        if old is not None and old[0].shape[2] >= length:
            read_only = old[0].is_inference() and not torch.is_inference_mode_enabled()
            if not (read_only or old[0].requires_grad or old[1].requires_grad):
                return
        if self.state.cursor is None and self.state.start:
            length += max(_SPARE_SLOTS, (length - keys.shape[2]) // 2)
        self.tail = _allocate(keys, length), _allocate(values, length)
        for new, held in zip(self.tail, old or (), strict=False):
            new[:, :, : held.shape[2]] = held[:, :, :length]

    def reserve(self) -> None:
        """Allocate a static tail now, as a compiled step cannot."""
        segment = self.segments(0)[0]
        shape = (self.rows, segment.heads, self.state.ids.shape[1])
        like = segment.keys.new_empty(0, dtype=segment.dtype)
        keys, values = (like.new_zeros(*shape, size) for size in segment.sizes)
        self.tail = keys, values
        for tensor in (*self.tail, self.state.ids, self.state.cursor):
            torch._dynamo.mark_static_address(tensor, guard=False)

    def converted(self, keys: _Side, values: _Side) -> tuple[_Side, _Side]:
        """Our keys and values as a stock layer's, or the reverse. Its keys are the latents."""
        return (values, keys) if self._latent else (keys, values)

    def segments(self, row: int) -> Segments:
        """None of them, until the layer has been compressed."""
        stacks = self.state.rows[row].stacks
        return stacks[0].layers.get(self.index, ()) if stacks else ()

    def row(self, row: int) -> DenseLayer:
        """All that one row holds, its tail included."""
        if self.tail is None:
            return unpack(self.segments(row))
        positions = self.state.positions()[row].to(self.tail[0].device)
        keys, values = (tensor[row, :, : len(positions)] for tensor in self.tail)
        if not (real := positions >= 0).all():
            keys, values, positions = keys[:, real], values[:, real], positions[real]
        return unpack(self.segments(row), (keys, values, positions.expand(len(keys), -1)))

    # The rest is the interface that transformers expects of a cache layer.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Pass the new entries on: kvcomp's attention function stores them and reads the rest."""
        self._check_attached()
        return super().update(key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.state.capacity is not None:  # `generate` asks these ahead of the forward call
            return self.state.capacity, 0
        self._check_attached()
        return self.get_seq_length() + query_length, 0

    def _check_attached(self) -> None:
        if self.state.call is None:
            raise RuntimeError(
                "This cache is compressed, and the bare model would read it wrongly. "
                "Call the model inside `with kvcomp.attach(model):`."
            )

    def get_seq_length(self) -> Any:
        """The slots seen, not those stored: `generate` skips this many tokens."""
        state = self.state
        if state.call is not None:
            return state.call.past
        if state.cursor is not None and torch.compiler.is_compiling():
            return state.start + state.cursor
        return state.seen

    def get_max_length(self) -> int:
        return self.state.capacity or -1

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.state.capacity is not None

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        """If so, `generate` may take a step too many, and crop it. No crop undoes an eviction."""
        return not self.state.evicts_while_decoding

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        """A dense copy `[B, H, T, D]`, where all heads hold equally many."""
        return self._dense(self.converted(*SIDES)[0])

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._dense(self.converted(*SIDES)[1])

    def _dense(self, side: str) -> Tensor:
        rows = [self.row(row) for row in range(self.rows)]
        if len({x.positions.shape for x in rows}) > 1 or any((x.positions < 0).any() for x in rows):
            raise AttributeError(
                "This layer's heads or rows hold different numbers of tokens, so it has no dense "
                "keys or values. See kvcomp.kept_positions(cache, layer)."
            )
        return torch.stack([getattr(row, side) for row in rows])

    def reset(self) -> None:
        # Become the stock layer again, so that the emptied cache also serves a bare model.
        self.__class__, self.__dict__ = type(self.blank), dict(vars(self.blank))

    def crop(self, tokens_to_remove: int) -> None:
        if not self.is_first:
            return
        if not 0 <= -tokens_to_remove <= self.state.used:
            raise ValueError(
                f"crop({tokens_to_remove}): pass minus the number of tokens to remove, at most the "
                f"{self.state.used} that were fed since the cache was last compressed or rounded."
            )
        self.state.crop(-tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.tail is not None:
            keys, values = (tensor[beam_idx.to(tensor.device)] for tensor in self.tail)
            self.tail = keys, values
        self.rows = len(beam_idx)
        if self.is_first:
            self.state.select_rows(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self.rows)[torch.as_tensor(indices).cpu()])


def _allocate(like: Tensor, length: int) -> Tensor:
    return like.new_zeros(*like.shape[:2], length, like.shape[3])


def state_of(cache: Any) -> CacheState | None:
    """The cache's state; None for a stock cache, or no cache."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, RaggedLayer):
            return layer.state
    return None


def ragged_layers(cache: Any) -> dict[int, RaggedLayer]:
    return {i: layer for i, layer in enumerate(cache.layers) if isinstance(layer, RaggedLayer)}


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
    """Return the bytes that a cache's tensors hold, with spare room, bookkeeping and any index."""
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
        yield from item.press_state.lookback.tensors()
        if (selector := item.press_state.selector) is not None and selector.index is not None:
            yield from selector.index.tensors()
        for segment in (x for stack in item.stacks for x in stack.all_segments()):
            yield from segment.tensors(links)
    elif isinstance(item, LaneTable):
        yield from item.tensors()
    elif isinstance(item, caches.LayerBase | CacheState) or caches.is_recurrent(item):
        yield from tensors_in(vars(item), links)

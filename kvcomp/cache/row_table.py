"""The rows of a batch: the segments that each one reads, and its own tail."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from kvcomp.cache.reads import NO_READS, Reads
from kvcomp.cache.recent import Lookback
from kvcomp.cache.stack import SegmentStack
from kvcomp.cache.transfer import upload
from kvcomp.model.caches import RecurrentStates

# A tail that reaches this many tokens becomes a segment. So one long answer does not widen the
# tails of all rows, and a row's entries are copied once in this many steps.
TAIL_LIMIT = 256
_LEAST_ROOM = 16

Tails = dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values [slots, H, room, D]


@dataclass(eq=False)
class Row:
    """One sequence. It only refers to its stacks, so making or dropping it copies no entry."""

    stacks: tuple[SegmentStack, ...] = ()
    seen: int = 0  # tokens so far, evicted ones included
    # RoPE position id = token position + model_rope_offset + press_rope_offset.
    model_rope_offset: int = 0  # from image grids
    press_rope_offset: int = 0  # from a press that re-rotates keys
    recurrent_states: RecurrentStates = field(default_factory=dict)
    tail_length: int = 0  # its newest tokens, which lie in the table's tails
    lookback: Lookback = field(default_factory=Lookback)
    slot: int = -1  # its place in the table

    @property
    def rope_offset(self) -> int:
        return self.model_rope_offset + self.press_rope_offset


class RowTable:
    """Holds the tails of all rows, as one buffer `[slots, H, room, D]` of keys and one of values
    for each layer. Rows fill the first slots, so that a step reads their tails without a copy.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._tails: Tails = {}
        self._fixed = False  # if so, the buffers do not shrink
        self._reads = NO_READS

    def add(self, row: Row) -> None:
        row.slot = len(self.rows)
        self.rows.append(row)

    @torch.inference_mode()
    def remove(self, leaving: Sequence[Row]) -> None:
        """Move the tails of the last rows into the slots that come free."""
        if not leaving:
            return
        count, gone = len(self.rows) - len(leaving), {row.slot for row in leaving}
        holes = sorted(slot for slot in gone if slot < count)
        movers = [row for row in self.rows[count:] if row.slot not in gone]
        moves = {row.slot: hole for row, hole in zip(movers, holes, strict=True)}

        @cache
        def indices(device: torch.device, slots: int) -> list[Tensor]:
            # A row that has not run yet may lie beyond the buffer. Its tail is empty.
            sources = [source for source in moves if source < slots]
            vacated = [slot for slot in gone.union(moves) if slot < slots]
            return [upload(x, device) for x in (sources, [moves[x] for x in sources], vacated)]

        def compacted(tail: Tensor) -> Tensor:
            sources, targets, vacated = indices(tail.device, len(tail))
            moved = tail.index_select(0, sources)
            # Unused slots are masked, but a zero weight does not cancel a NaN that a row left.
            tail.index_fill_(0, vacated, 0).index_copy_(0, targets, moved)
            if count <= len(tail) // 2 and not self._fixed:
                with suppress(torch.OutOfMemoryError):  # the larger buffer serves as well
                    return tail[:count].clone()
            return tail

        for layer, (keys, values) in self._tails.items():
            self._tails[layer] = compacted(keys), compacted(values)
        for row, hole in zip(movers, holes, strict=True):
            self.rows[hole], row.slot = row, hole
        del self.rows[count:]
        self._reads = NO_READS

    def reads(self, rows: Sequence[Row]) -> Reads:
        """The same object from one step to the next, until a row or its stacks change."""
        stacks = [row.stacks for row in rows]
        if stacks != self._reads.stacks:
            self._reads = Reads(stacks)
        return self._reads

    def write(
        self, layer: int, keys: Tensor, values: Tensor, slots: Tensor, columns: Tensor, longest: int
    ) -> tuple[Tensor, Tensor]:
        """Put new entries `[tokens, H, D]` into the tails, and return the layer's two buffers."""
        old = self._tails.get(layer)
        if old is None or len(old[0]) < len(self.rows) or old[0].shape[2] < longest:
            if old is None:
                heads, key_size, value_size = *keys.shape[1:], values.shape[2]
                old = (
                    keys.new_empty(0, heads, 0, key_size),
                    values.new_empty(0, heads, 0, value_size),
                )
            room = old[0].shape[2]
            if room < longest:
                room = min(TAIL_LIMIT, longest + max(_LEAST_ROOM, longest // 2))
            self._tails[layer] = _grown(old, len(self.rows), room)
        tail_keys, tail_values = self._tails[layer]
        tail_keys[slots, :, columns], tail_values[slots, :, columns] = keys, values
        return tail_keys, tail_values

    # For CUDA graphs, which hold the buffers' addresses.

    def has_all_layers(self, layers: Iterable[int]) -> bool:
        return all(layer in self._tails for layer in layers)

    def fix_tails(self, slots: int, room: int) -> Tails:
        """Grow the buffers to at least this size, and keep them from shrinking."""
        for layer, old in self._tails.items():
            if len(old[0]) < slots or old[0].shape[2] < room:
                self._tails[layer] = _grown(old, slots, room)
        self._fixed = True
        return dict(self._tails)

    def has_tails(self, tails: Tails) -> bool:
        """Whether these are still the buffers. More rows or longer tails replace them."""
        return all(self._tails[layer][0] is keys for layer, (keys, _) in tails.items())

    def release_tails(self) -> None:
        self._fixed = False


def _grown(old: tuple[Tensor, Tensor], slots: int, room: int) -> tuple[Tensor, Tensor]:
    slots, room = max(slots, len(old[0])), max(room, old[0].shape[2])
    keys, values = (x.new_zeros(slots, x.shape[1], room, x.shape[3]) for x in old)
    for new, held in zip((keys, values), old, strict=True):
        new[: len(held), :, : held.shape[2]] = held
    return keys, values

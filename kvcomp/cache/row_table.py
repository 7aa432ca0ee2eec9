"""The rows of a batch: the segments that each one reads, and its own tail."""

from collections.abc import Sequence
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
        self._tails: dict[int, tuple[Tensor, Tensor]] = {}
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
            if count <= len(tail) // 2:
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
            self._tails[layer] = self._grown(old, keys, values, longest)
        tail_keys, tail_values = self._tails[layer]
        tail_keys[slots, :, columns], tail_values[slots, :, columns] = keys, values
        return tail_keys, tail_values

    def _grown(
        self, old: tuple[Tensor, Tensor] | None, keys: Tensor, values: Tensor, longest: int
    ) -> tuple[Tensor, Tensor]:
        slots, room = (0, 0) if old is None else (len(old[0]), old[0].shape[2])
        if room < longest:
            room = min(TAIL_LIMIT, longest + max(_LEAST_ROOM, longest // 2))
        slots = max(slots, len(self.rows))
        grown = [x.new_zeros(slots, x.shape[1], room, x.shape[2]) for x in (keys, values)]
        for new, held in zip(grown, old or (), strict=False):
            new[: len(held), :, : held.shape[2]] = held
        return grown[0], grown[1]

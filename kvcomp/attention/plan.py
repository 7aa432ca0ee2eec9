"""Which rows of a batch read which segments. It is worked out once, for all layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp.cache.segment import Segments
from kvcomp.cache.stack import SegmentStack


@dataclass(frozen=True, eq=False)
class Read:
    """Rows that read the same segments, each perhaps under a mask of its own."""

    rows: list[int]
    stacks: list[SegmentStack]  # of those rows; all have the same `layers`

    @property
    def index(self) -> slice | list[int]:
        return index_of(self.rows)

    @property
    def is_masked(self) -> bool:
        return any(stack.keep_masks is not None for stack in self.stacks)

    def segments(self, layer: int) -> Segments:
        return self.stacks[0].layers[layer]

    def keep_masks(self, layer: int) -> Tensor | None:
        """`[rows, N]`: the entries that each row may see. None if all see all."""
        masks = [None if x.keep_masks is None else x.keep_masks[layer] for x in self.stacks]
        given = [mask for mask in masks if mask is not None]
        if not given:
            return None
        everything = torch.ones_like(given[0])
        return torch.stack([everything if mask is None else mask for mask in masks])


class AttentionPlan:
    """`stacks[row]` lists what a row reads, the oldest first."""

    def __init__(self, stacks: Sequence[tuple[SegmentStack, ...]]) -> None:
        self.stacks = list(stacks)
        distinct = {x for own in stacks for x in own}
        self.masked = any(x.keep_masks is not None for x in distinct)
        self.coded = not all(x.is_plain for x in distinct)
        self.biased = any(x.is_biased for x in distinct)
        # The reads of every row's first stack, then those of every row's second, and so on.
        self.by_depth = [
            self._grouped([row for row, own in enumerate(stacks) if depth < len(own)], depth)
            for depth in range(max(map(len, stacks), default=0))
        ]
        # Rows whose whole lists are alike, each with one read for every stack in the list.
        alike: dict[tuple[int, ...], list[int]] = {}
        for row, own in enumerate(stacks):
            alike.setdefault(tuple(id(x.layers) for x in own), []).append(row)
        self.by_rows = [
            (
                index_of(rows),
                [Read(rows, [stacks[row][depth] for row in rows]) for depth in range(len(key))],
            )
            for key, rows in alike.items()
        ]

    def _grouped(self, rows: list[int], depth: int) -> list[Read]:
        reads: dict[int, Read] = {}
        for row in rows:
            stack = self.stacks[row][depth]
            if (read := reads.get(id(stack.layers))) is None:
                read = reads[id(stack.layers)] = Read([], [])
            read.rows.append(row)
            read.stacks.append(stack)
        return list(reads.values())


def index_of(rows: list[int]) -> slice | list[int]:
    """Picks rising rows out of a batch, without a copy if they are neighbours."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows


EMPTY_PLAN = AttentionPlan([])

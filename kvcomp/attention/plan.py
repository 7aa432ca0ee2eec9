"""The attention plan: which rows of a batch read which segments, and how that work is cut up.

A batch gets one plan, which serves all its layers, and all its steps until a row or a row's stacks
change. It travels on each `AttentionInput`, and holds whatever a kernel has prepared for the batch.

- A *read* is the rows that read the same segments, which are then loaded once for all of them.
- A *sharer* is one row in one of its reads. The sharers of a read are neighbours in the table.
- A *tile* is some queries of those sharers, for one KV head.
- A *split* is one of several even ranges of a head's entries.
- A *piece* is a tile over one split of one segment: the work of a CPU thread or a GPU program.

Kernels that take tensors go through the reads. The two ragged kernels take the `SegmentTable` and
its pieces, for which each chooses only the size of a tile and the number of splits.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.addresses import FIELD_COUNT, AddressTable, Field
from kvcomp.cache.segment import Segments
from kvcomp.cache.stack import SegmentStack

SHORTEST_SPLIT = 256  # entries; fewer are not worth a piece of their own

_Prepared = TypeVar("_Prepared")


class AttentionPlan:
    def __init__(self, stacks: Sequence[tuple[SegmentStack, ...]]) -> None:
        """`stacks[row]` lists what a row reads, the oldest first."""
        self.stacks = list(stacks)
        distinct = {x for own in stacks for x in own}
        self.masked = any(x.keep_masks is not None for x in distinct)
        self.coded = not all(x.is_plain for x in distinct)
        self.biased = any(x.is_biased for x in distinct)
        # The reads of every row's first stack, then those of every row's second, and so on.
        self.by_depth = [self._reads_at(x) for x in range(max(map(len, stacks), default=0))]
        self.reads = [read for own in self.by_depth for read in own]
        # Rows whose whole lists are alike, each with one read for every stack in the list.
        alike: dict[tuple[int, ...], list[int]] = {}
        for row, own in enumerate(stacks):
            alike.setdefault(tuple(id(x.layers) for x in own), []).append(row)
        self.by_rows = [
            (
                _index_of(rows),
                [Read(rows, [stacks[row][depth] for row in rows]) for depth in range(len(key))],
            )
            for key, rows in alike.items()
        ]
        self._prepared: dict[Hashable, Any] = {}

    def _reads_at(self, depth: int) -> list["Read"]:
        reads: dict[int, Read] = {}
        for row, own in enumerate(self.stacks):
            if depth < len(own):
                if (read := reads.get(id(own[depth].layers))) is None:
                    read = reads[id(own[depth].layers)] = Read([], [])
                read.rows.append(row)
                read.stacks.append(own[depth])
        return list(reads.values())

    @cached_property
    def table(self) -> "SegmentTable | None":
        """None if some segment cannot be read in place, or the stacks differ in their layers."""
        tables = [read.stacks[0].addresses for read in self.reads]
        found = [x for x in tables if x is not None]
        if len(found) < len(tables) or any(x.layers != found[0].layers for x in found):
            return None
        return SegmentTable(self.reads, found)

    def prepared(self, prepare: Callable[..., _Prepared], *sizes: Hashable) -> _Prepared:
        """`prepare(self, *sizes)`, which runs only once. Its result must not refer to the plan."""
        key = prepare, sizes
        if key not in self._prepared:
            self._prepared[key] = prepare(self, *sizes)
        return self._prepared[key]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return AttentionPlan, (self.stacks,)  # a copy must not inherit the addresses


@dataclass(frozen=True, eq=False)
class Read:
    """Rows that read the same segments, each perhaps under a mask of its own."""

    rows: list[int]
    stacks: list[SegmentStack]  # of those rows; all have the same `layers`

    @property
    def index(self) -> slice | list[int]:
        return _index_of(self.rows)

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


def _index_of(rows: list[int]) -> slice | list[int]:
    """Picks rising rows out of a batch, without a copy if they are neighbours."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows


EMPTY_PLAN = AttentionPlan([])  # for any number of rows that have only their tails


class Shape(NamedTuple):
    """What a kernel must know of a layer to prepare for it. Layers of one shape share that work."""

    rows: int
    heads: int
    group: int
    tokens: int  # the queries of one row and query head
    query_channels: int  # more than a key's if they go on over the values, which are then latents
    key_channels: int
    value_channels: int
    dtype: torch.dtype
    device: torch.device

    @property
    def per_row(self) -> int:
        """The queries of one row and KV head."""
        return self.group * self.tokens


class SharedSegment(NamedTuple):
    """A segment of every layer, with the sharers that read it."""

    first_sharer: int
    sharers: int
    number: int  # its place in `SegmentTable.lines`
    longest: int  # the entries of its longest head


class SegmentTable:
    """All that a batch reads, as addresses. It lies on the host."""

    def __init__(self, reads: Sequence[Read], addresses: Sequence[AddressTable]) -> None:
        self.addresses = addresses  # of each read
        self.layers = addresses[0].layers if addresses else []
        self.rows = [row for read in reads for row in read.rows]  # of each sharer
        # [segments, layers, FIELD_COUNT]
        empty = np.zeros((0, len(self.layers), FIELD_COUNT), np.int64)
        self.lines = np.concatenate([empty, *(x.lines for x in addresses)])
        self.keep_masks = np.zeros((len(self.rows), len(self.layers)), np.int64)  # addresses, or 0
        self.segments: list[SharedSegment] = []
        self.storages: set[int] = set()  # of the lines that have entries
        first = 0
        for read, own in zip(reads, addresses, strict=True):
            start, storages = len(self.segments), own.storages
            for number, longest in enumerate(own.longest, start):
                self.segments.append(SharedSegment(first, len(read.rows), number, longest))
            if masks := [x for x in enumerate(read.stacks, first) if x[1].keep_masks is not None]:
                for sharer, stack in masks:
                    self.keep_masks[sharer] = stack.mask_addresses
                # A storage's last digit says that keep masks apply.
                self.lines[start : len(self.segments), :, Field.STORAGE] += 1
                storages = {storage + 1 for storage in storages}
            self.storages |= storages
            first += len(read.rows)


class Piece(NamedTuple):
    """It is done once for each KV head. Queries are counted by sharer, token and query head."""

    first_sharer: int  # of the read
    sharers: int
    first_query: int  # of the tile, among those of the read
    segment: int
    split: int
    splits: int


def cut_into_pieces(
    segments: Sequence[SharedSegment], splits: Sequence[int], per_row: int, tile_size: int
) -> list[Piece]:
    """Each segment in its number of `splits`, for sharers that have `per_row` queries each.

    The tiles of a split are neighbours, so that they find its entries in the processor's cache.
    """
    return [
        Piece(first_sharer, sharers, first, number, split, count)
        for (first_sharer, sharers, number, _), count in zip(segments, splits, strict=True)
        for split in range(count)
        for first in range(0, sharers * per_row, tile_size)
    ]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)

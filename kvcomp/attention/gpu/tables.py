"""The tables that share out the Triton read kernel's work. One plan serves all layers and steps.

- A *sharer* is one row in one of its reads. The sharers of a read are neighbours.
- A *tile* is up to `tile_size` queries of those sharers, for one KV head.
- A *piece* is one program's work, once for each head: a tile, over one split of one segment.
- A *part* is one row's result for one split. The parts of a row are neighbours.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.addresses import (
    FIELD_COUNT,
    Field,
    address_table,
    is_aligned,
    plain_storage,
    storages,
)
from kvcomp.cache.stack import SegmentStack
from kvcomp.cache.transfer import upload

PROGRAMS = 1024  # keys are split until a launch has about this many programs
SHORTEST_SPLIT = 256  # entries
SMALL_TILE = 16  # queries; the least that tensor cores take

_variants: list[tuple[int, ...]] = []  # the sets of storages that plans have asked the kernel for
_tables: "WeakKeyDictionary[SegmentStack, _StackTable | None]" = WeakKeyDictionary()
_plans: "WeakKeyDictionary[AttentionPlan, dict[Shape, Plan | None]]" = WeakKeyDictionary()


class PieceField(IntEnum):
    FIRST_SHARER = 0
    SHARERS = 1
    FIRST_QUERY = 2  # of the tile, among the queries of all these sharers
    SEGMENT = 3
    SPLIT = 4
    SPLITS = 5
    PART = 6  # counted from each sharer's first


class Shape(NamedTuple):
    """What a plan must know of the queries."""

    rows: int
    heads: int
    per_row: int  # the queries of one row and KV head
    large_tile: int  # the most queries that one program has registers for
    dtype: torch.dtype
    device: torch.device


class _StackTable:
    """A stack's part of any plan. It is made once, as plans are made whenever a row changes."""

    def __init__(self, lines: np.ndarray) -> None:
        """From its address table `[segments, layers, FIELD_COUNT]`."""
        self._lines, self._stored = lines, dict[bool, tuple[np.ndarray, set[int]]]()
        self.longest = lines[..., Field.LONGEST_HEAD].max(1).tolist()  # each segment's, of a head
        self.keep_masks = lines[0, :, Field.KEEP_MASK].copy()

    def stored(self, masked: bool) -> tuple[np.ndarray, set[int]]:
        """Its lines of `Work.segments`, and their storages, in a read with or without masks."""
        if masked not in self._stored:
            lines = self._lines
            own = storages(lines, np.array(masked))
            used = set(own[lines[..., Field.ENTRIES] > 0].tolist())
            self._stored[masked] = np.concatenate([lines, own[..., None]], axis=2), used
        return self._stored[masked]


@dataclass(frozen=True)
class Work:
    """A plan's tables, on the host."""

    pieces: np.ndarray  # [pieces, len(PieceField)]
    sharers: np.ndarray  # [sharers, 2]: the row, and its first part in this read
    part_indptr: np.ndarray  # [rows + 1]
    segments: np.ndarray  # [segments, layers, FIELD_COUNT + 1]: addresses, then storage
    keep_masks: np.ndarray  # [sharers, layers]: addresses, or 0
    layers: list[int]
    tile_size: int
    storages: set[int]  # of the segments that have entries


class Plan:
    """The tables on the device. Spare pieces have no sharers, and their programs end at once."""

    def __init__(
        self, work: Work, shape: Shape, spare: bool = False, later_storages: Iterable[int] = ()
    ) -> None:
        self.shape, self.tile_size = shape, work.tile_size
        self.layers = {layer: place for place, layer in enumerate(work.layers)}
        self.storages = _variant(work.storages.union(later_storages), shape.dtype)
        pieces, self.parts = len(work.pieces), int(work.part_indptr[-1])
        segments, sharers = len(work.segments), len(work.sharers)
        if spare:
            pieces = segments = PROGRAMS // shape.heads + 2 * max(shape.rows, segments)
            pieces = max(pieces, len(work.pieces))
            self.parts = sharers = pieces * min(shape.rows, ceil(self.tile_size, shape.per_row))

        def table(*sizes: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*sizes, dtype=dtype, device=shape.device)

        self.piece_count = pieces
        # Never empty, so that each has an address.
        self.pieces = table(pieces + 1, len(PieceField), dtype=torch.int32)
        self.sharers = table(sharers + 1, 2, dtype=torch.int32)
        self.part_indptr = table(shape.rows + 1, dtype=torch.int32)
        self.segments = table(segments + 1, len(work.layers), FIELD_COUNT + 1, dtype=torch.int64)
        self.keep_masks = table(sharers + 1, len(work.layers), dtype=torch.int64)
        self.write(work)

    def has_room_for(self, work: Work) -> bool:
        """Whether the same launches can do this work."""
        return (
            work.tile_size == self.tile_size
            and work.layers in ([], list(self.layers))
            and work.storages <= set(self.storages)
            and len(work.pieces) <= self.piece_count
            and work.part_indptr[-1] <= self.parts
            and len(work.segments) < len(self.segments)
            and len(work.sharers) < len(self.sharers)
        )

    @torch.inference_mode()
    def write(self, work: Work) -> None:
        """In place and in stream order, so launches that are under way still read the old."""
        pieces = np.pad(work.pieces, ((0, len(self.pieces) - len(work.pieces)), (0, 0)))
        for table, lines in (
            (self.pieces, pieces),
            (self.sharers, work.sharers),
            (self.part_indptr, work.part_indptr),
            (self.segments, work.segments),
            (self.keep_masks, work.keep_masks),
        ):
            if len(lines):
                table[: len(lines)].copy_(upload(lines, table.device, table.dtype))


def plan_for(reads: AttentionPlan, shape: Shape) -> Plan | None:
    """A plan for as long as `reads` lives. None if the kernel cannot read some segment."""
    plans = _plans.setdefault(reads, {})
    if shape not in plans:
        plans[shape] = Plan(share_out(reads, shape), shape) if is_readable(reads) else None
    return plans[shape]


def is_readable(reads: AttentionPlan) -> bool:
    return all(_table(stack) is not None for own in set(reads.stacks) for stack in own)


def ceil(count: int, size: int) -> int:
    return -(-count // size)


def _table(stack: SegmentStack) -> _StackTable | None:
    if stack not in _tables:
        _tables[stack] = None
        if (addresses := address_table(stack)) is not None:
            lines = addresses.numpy().swapaxes(0, 1)
            if is_aligned(lines):
                _tables[stack] = _StackTable(lines)
    return _tables[stack]


def share_out(reads: AttentionPlan, shape: Shape, least_tile_size: int = SMALL_TILE) -> Work:
    """The work on reads that are readable, in pieces of about equal size."""
    every = [read for own in reads.by_depth for read in own]
    tables = [[x for stack in read.stacks if (x := _table(stack))] for read in every]
    most_queries = shape.per_row * max((len(read.rows) for read in every), default=1)
    tile_size = shape.large_tile if most_queries > 2 * SMALL_TILE else least_tile_size
    tiles = [range(0, shape.per_row * len(read.rows), tile_size) for read in every]
    entries = sum(len(own) * sum(x[0].longest) for own, x in zip(tiles, tables, strict=True))
    split_size = max(SHORTEST_SPLIT, ceil(entries * shape.heads, PROGRAMS))

    pieces: list[tuple[int, ...]] = []
    sharers: list[tuple[int, int]] = []
    segments: list[np.ndarray] = []
    segment, used = 0, set[int]()
    parts = [0] * shape.rows  # of each row, so far
    for read, own_tiles, (table, *_) in zip(every, tiles, tables, strict=True):
        part = 0
        lines, own_storages = table.stored(reads.masked and read.is_masked)
        segments.append(lines)
        used |= own_storages
        for longest in table.longest:
            splits = ceil(longest, split_size)
            # The tiles of a split run side by side, so they share its entries in the GPU's cache.
            pieces += [
                (len(sharers), len(read.rows), first, segment, split, splits, part + split)
                for split in range(splits)
                for first in own_tiles
            ]
            segment, part = segment + 1, part + splits
        for row in read.rows:
            sharers.append((row, parts[row]))
            parts[row] += part

    part_indptr, layers = (
        [0, *accumulate(parts)],
        sorted(every[0].stacks[0].layers if every else []),
    )
    masks = [table.keep_masks for own in tables for table in own]
    return Work(
        np.array(pieces, np.int32).reshape(len(pieces), len(PieceField)),
        np.array([(row, part_indptr[row] + part) for row, part in sharers], np.int32),
        np.array(part_indptr, np.int32),
        np.concatenate(segments) if segments else np.zeros((0, 0, FIELD_COUNT + 1), np.int64),
        np.array(masks, np.int64),
        layers,
        tile_size,
        used,
    )


def _variant(needed: set[int], dtype: torch.dtype) -> tuple[int, ...]:
    """The storages to compile the kernel for. Plain entries alone always get a kernel of their own.

    Compiling takes seconds, and a sweep's rows bring storages in ever new mixtures. So a variant
    that has all of these is used again.
    """
    needed = needed | {plain_storage(dtype)}  # as any tail may become a plain segment
    known = [variant for variant in _variants if needed <= set(variant)]
    if known and len(needed) > 1:
        return min(known, key=len)
    variant = tuple(sorted(needed))
    if variant not in _variants:
        _variants.append(variant)
    return variant


# ---- What attention needs so that a step can be recorded as a CUDA graph, and replayed on new rows.


class GraphPlan:
    """Reads whose tables stay at the same addresses, so that a CUDA graph can be replayed on them.

    Give it to a step of `rows` rows as `AttentionInput.fixed`. The rows beyond those of `reads`
    read no segment. Run the step once, and record it if `recordable` is still true then. Before
    each replay, call `update`. It keeps no context alive.
    """

    def __init__(
        self, reads: AttentionPlan, rows: int, likely: AttentionPlan | None = None
    ) -> None:
        """The kernel is also compiled for the storages in `likely`, which later reads may have."""
        if len(reads.stacks) > rows:
            raise ValueError(f"{len(reads.stacks)} rows do not fit into a step of {rows}.")
        self.rows, self.recordable = rows, is_readable(reads)
        self._reads, self._likely = ref(reads), None if likely is None else ref(likely)
        self._plans: dict[Shape, Plan] = {}

    def plan(self, reads: AttentionPlan, shape: Shape) -> Plan | None:
        """Made when the step first runs, as layers may differ in their heads and devices."""
        if shape not in self._plans and is_readable(reads):
            later = set[int]()
            if self._likely and (likely := self._likely()) and is_readable(likely):
                later = share_out(likely, shape._replace(rows=len(likely.stacks))).storages
            self._plans[shape] = Plan(share_out(reads, shape), shape, True, later)
        return self._plans.get(shape)

    def update(self, reads: AttentionPlan) -> bool:
        """Point the recorded launches at `reads`, with no wait.

        If they cannot serve those, nothing changes and the answer is False. Record again then.
        """
        if reads is self._reads():
            return self.recordable
        if not (self.recordable and len(reads.stacks) <= self.rows and is_readable(reads)):
            return False
        changes = [(x, share_out(reads, x.shape, x.tile_size)) for x in self._plans.values()]
        if not all(plan.has_room_for(work) for plan, work in changes):
            return False
        for plan, work in changes:
            plan.write(work)
        self._reads = ref(reads)
        return True

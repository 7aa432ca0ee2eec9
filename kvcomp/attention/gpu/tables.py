"""A plan's tables on a GPU, as the Triton kernel reads them, and as a CUDA graph keeps them.

Each piece leaves a *part* for every row of its tile: that row's result over one split. The parts
of a row are neighbours, so that a second launch can join them.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.gpu import triton_launch
from kvcomp.attention.plan import (
    SHORTEST_SPLIT,
    AttentionPlan,
    Piece,
    SegmentTable,
    Shape,
    ceil_div,
    cut_into_pieces,
)
from kvcomp.cache.addresses import FIELD_COUNT, plain_storage
from kvcomp.cache.transfer import upload

PROGRAMS = 1024  # keys are split until a launch has about this many programs
SMALL_TILE = 16  # queries; the least that tensor cores take
PIECE_FIELDS = (*Piece._fields, "part")  # which is counted from each sharer's first

_variants: list[tuple[int, ...]] = []  # the sets of storages that the kernel has been asked for


def is_readable(plan: AttentionPlan) -> bool:
    """Whether the kernel can read all these segments in place."""
    return _readable_table(plan) is not None


def _readable_table(plan: AttentionPlan) -> SegmentTable | None:
    table = plan.table
    return table if table is not None and all(x.is_aligned for x in table.addresses) else None


def prepare(plan: AttentionPlan, shape: Shape) -> "DeviceTables | None":
    """For `AttentionPlan.prepared`. None if the plan is not readable."""
    if (table := _readable_table(plan)) is None:
        return None
    work = _share_out(table, shape)
    if not isinstance(plan, GraphPlan):
        return DeviceTables(work, shape)
    tables = DeviceTables(work, shape, spare=True, later_storages=plan.likely_storages)
    plan.tables.by_shape.append(tables)
    return tables


@dataclass(frozen=True)
class _Work:
    """A table's pieces, and where they leave their parts. It lies on the host."""

    table: SegmentTable
    tile_size: int
    pieces: np.ndarray  # [pieces, len(PIECE_FIELDS)]
    sharers: np.ndarray  # [sharers, 2]: the row, and its first part in this read
    part_indptr: np.ndarray  # [rows + 1]


def _share_out(table: SegmentTable, shape: Shape, least_tile_size: int = SMALL_TILE) -> _Work:
    """In pieces of about equal size."""
    segments, per_row = table.segments, shape.per_row
    most_queries = per_row * max((x.sharers for x in segments), default=1)
    tile_size = _large_tile(shape) if most_queries > 2 * SMALL_TILE else least_tile_size
    entries = sum(ceil_div(x.sharers * per_row, tile_size) * x.longest for x in segments)
    split_size = max(SHORTEST_SPLIT, ceil_div(entries * shape.heads, PROGRAMS))
    splits = [ceil_div(x.longest, split_size) for x in segments]

    first_parts = []  # of each segment, among those of its read
    parts_of_read: Counter[tuple[int, int]] = Counter()
    for (first_sharer, count, _, _), own_splits in zip(segments, splits, strict=True):
        first_parts.append(parts_of_read[first_sharer, count])
        parts_of_read[first_sharer, count] += own_splits
    pieces = [
        (*piece, first_parts[piece.segment] + piece.split)
        for piece in cut_into_pieces(segments, splits, per_row, tile_size)
    ]
    sharers, parts_of_row = [], [0] * shape.rows
    for (first_sharer, count), parts in parts_of_read.items():
        for row in table.rows[first_sharer : first_sharer + count]:
            sharers.append((row, parts_of_row[row]))
            parts_of_row[row] += parts
    part_indptr = [0, *accumulate(parts_of_row)]
    return _Work(
        table,
        tile_size,
        np.array(pieces, np.int32).reshape(len(pieces), len(PIECE_FIELDS)),
        np.array([(row, part_indptr[row] + part) for row, part in sharers], np.int32),
        np.array(part_indptr, np.int32),
    )


def _large_tile(shape: Shape) -> int:
    """The most queries for which a program spills no registers, which `make triton` checks."""
    widest = triton_launch.block_width(max(shape.key_channels, shape.value_channels))
    if widest == 128:
        return 64 if triton_launch.is_hopper(shape.device) else 32
    return 64 if widest < 128 else SMALL_TILE


class DeviceTables:
    """For layers of one shape. `spare` pieces have no sharers, and their programs end at once."""

    def __init__(
        self, work: _Work, shape: Shape, spare: bool = False, later_storages: Iterable[int] = ()
    ) -> None:
        table, layers = work.table, len(work.table.layers)
        self.shape, self.tile_size = shape, work.tile_size
        self.layers = {layer: place for place, layer in enumerate(table.layers)}
        self.storages = variant_for(table.storages.union(later_storages), shape.dtype)
        pieces, self.parts = len(work.pieces), int(work.part_indptr[-1])
        segments, sharers = len(table.segments), len(table.rows)
        if spare:
            pieces = segments = PROGRAMS // shape.heads + 2 * max(shape.rows, segments)
            pieces = max(pieces, len(work.pieces))
            self.parts = sharers = pieces * min(shape.rows, ceil_div(self.tile_size, shape.per_row))

        def empty(*sizes: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*sizes, dtype=dtype, device=shape.device)

        self.piece_count = pieces
        # Each has a line to spare, so that it has an address.
        self.pieces = empty(pieces + 1, len(PIECE_FIELDS), dtype=torch.int32)
        self.sharers = empty(sharers + 1, 2, dtype=torch.int32)
        self.part_indptr = empty(shape.rows + 1, dtype=torch.int32)
        self.segments = empty(segments + 1, layers, FIELD_COUNT, dtype=torch.int64)
        self.keep_masks = empty(sharers + 1, layers, dtype=torch.int64)
        self.write(work)

    def has_room_for(self, work: _Work) -> bool:
        """Whether the same launches can do this work."""
        return (
            work.tile_size == self.tile_size
            and work.table.layers in ([], list(self.layers))
            and work.table.storages <= set(self.storages)
            and len(work.pieces) <= self.piece_count
            and work.part_indptr[-1] <= self.parts
            and len(work.table.segments) < len(self.segments)
            and len(work.sharers) < len(self.sharers)
        )

    @torch.inference_mode()
    def write(self, work: _Work) -> None:
        """In place and in stream order, so launches that are under way still read the old."""
        pieces = np.pad(work.pieces, ((0, len(self.pieces) - len(work.pieces)), (0, 0)))
        for target, lines in (
            (self.pieces, pieces),
            (self.sharers, work.sharers),
            (self.part_indptr, work.part_indptr),
            (self.segments, work.table.lines),
            (self.keep_masks, work.table.keep_masks),
        ):
            if len(lines):
                target[: len(lines)].copy_(upload(lines, target.device, target.dtype))


def variant_for(needed: set[int], dtype: torch.dtype) -> tuple[int, ...]:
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


class GraphPlan(AttentionPlan):
    """The plan of a step that is to be recorded as a CUDA graph, and replayed on other rows.

    Run the step once, and record it if `recordable` is still true then. Keep only its `tables`.
    """

    def __init__(self, plan: AttentionPlan, rows: int, likely: AttentionPlan | None = None) -> None:
        """The step has `rows` rows, of which those beyond the `plan`'s read no segment.

        The kernel is also compiled for the storages in `likely`, which later plans may have.
        """
        if len(plan.stacks) > rows:
            raise ValueError(f"{len(plan.stacks)} rows do not fit into a step of {rows}.")
        super().__init__([*plan.stacks, *[()] * (rows - len(plan.stacks))])
        self.tables, self.recordable = GraphTables(plan, rows), is_readable(plan)
        later = None if likely is None else _readable_table(likely)
        self.likely_storages = set[int]() if later is None else later.storages


class GraphTables:
    """The tables that a recorded step reads. They keep their addresses, and no context alive."""

    def __init__(self, plan: AttentionPlan, rows: int) -> None:
        self.by_shape: list[DeviceTables] = []  # filled when the step first runs
        self._written, self._rows = ref(plan), rows

    def update(self, plan: AttentionPlan) -> bool:
        """Before each replay, point the recorded launches at a plan, with no wait.

        If they cannot serve it, nothing changes and the answer is False. Record again then.
        """
        if plan is self._written():
            return True
        if len(plan.stacks) > self._rows or (table := _readable_table(plan)) is None:
            return False
        changes = [(x, _share_out(table, x.shape, x.tile_size)) for x in self.by_shape]
        if not all(tables.has_room_for(work) for tables, work in changes):
            return False
        for tables, work in changes:
            tables.write(work)
        self._written = ref(plan)
        return True

"""What Python hands to the CPU kernel: records of int64 fields, most of them addresses.

Every stride is in bytes. An address of 0 means that there is no such thing.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.addresses import FLOAT_TYPES, Field, Format, SideField, address_table
from kvcomp.cache.codecs import levels, rotation
from kvcomp.cache.stack import SegmentStack

TILE = 64  # entries that are decoded together, and stay in the first-level cache
QUERY_BLOCK = 4  # queries that share each load of a key or a value
MOST_QUERIES = 64  # in one piece
SHORTEST_SPLIT = 256  # entries; a thread is not worth fewer
MOST_LEVELS = 256  # room for each number of bits in the table of levels
TAIL = -1  # in place of a segment's number

FLOAT, MIN_MAX, ROTATED = map(int, (Format.FLOAT, Format.MIN_MAX, Format.ROTATED))
FLOAT32, BFLOAT16 = map(FLOAT_TYPES.index, (torch.float32, torch.bfloat16))


def _record(names: str, **others: Any) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in names.split()), *others.items()])


# A line of a stack's address table.
_SIDE = _record(" ".join(x.name.lower() for x in SideField))
_FIELDS = " ".join(x.name.lower() for x in Field if x < Field.KEYS)
SEGMENT = _record(_FIELDS, keys=_SIDE, values=_SIDE)

# One row in one of its reads. The first sharers stand for the rows' tails, and have no table.
SHARER = _record("row table layer_stride")
# Some queries of neighbouring sharers, and one of `splits` ranges of a segment or a tail. They
# are counted by sharer, then token, then query head. Their results go to `slot` and onwards.
PIECE = _record("first_sharer first_query queries segment split splits slot")
# Of keys or of values. A line of float32 numbers takes `stride` bytes, in the workspace and in
# the matrix that rotates queries, or turns outputs back.
WIDTH = _record("channels stride rotation")

# Where things lie in one thread's part of the workspace.
SPACE = _record("key_columns lines logits queries askers positions bias by_channel scales codes")
# What a thread notes of each query: the positions that it sees, its row's keep mask, and what a
# mean key adds to its logits.
ASKER = _record("oldest newest keep_mask", shift=np.float64)

# What stays the same for all layers and steps in which no row changes.
PLAN = _record(
    "rows heads group tokens query_channels sharers pieces piece_count slots slot_size "
    "levels thread_size partials_at",
    key=WIDTH,
    value=WIDTH,
    at=SPACE,
)
# Tails are `[B, H, T, D]`, and queries `[B, H, G, Q, D]`.
_TAILS = _record("address row_stride head_stride stride")
CALL = _record(
    "plan layer workspace output dtype window chunked sinks tail_length tail_positions "
    "query_positions queries row_stride head_stride group_stride token_stride",
    tail_keys=_TAILS,
    tail_values=_TAILS,
    scale=np.float64,
    softcap=np.float64,
)


# ---- Cutting a batch's attention into pieces for the CPU kernel's threads.
#
# A plan serves all layers of one shape, and all steps in which no row changes.

_PIECES_PER_THREAD = 8  # threads finish within about one piece of each other
_VECTOR = 64  # bytes
_CPU = torch.device("cpu")


class Shape(NamedTuple):
    """All that a plan depends on, other than what the rows read."""

    rows: int
    heads: int
    group: int
    tokens: int
    query_channels: int  # more than a key's if they go on over the values, which are then latents
    key_channels: int
    value_channels: int
    tail_size: int  # roughly; it only decides how tails are split
    threads: int


@dataclass(frozen=True)
class CallTables:
    address: int  # of its record
    workspace_size: int  # in float32 numbers
    threads: int
    layers: dict[int, int]  # those that it serves, with their places in the address tables
    arrays: list[Any]  # what the record refers to, which must stay alive


class _Range(NamedTuple):
    """A segment or a tail, with the neighbouring sharers that read it."""

    first_sharer: int
    sharers: int
    segment: int
    entries: int  # of its longest head


class _Piece(NamedTuple):
    """`PIECE`, but for its slot."""

    first_sharer: int
    first_query: int
    queries: int
    segment: int
    split: int
    splits: int


# A plan does not refer to its `AttentionPlan`, so it goes when they do. They keep the segments alive.
_plans: WeakKeyDictionary[AttentionPlan, dict[Shape, CallTables | None]] = WeakKeyDictionary()
_layer_shapes: WeakKeyDictionary[SegmentStack, dict[Any, set[int]]] = WeakKeyDictionary()


def plan_for(reads: AttentionPlan, shape: Shape) -> CallTables | None:
    """None if some segment has no address table."""
    plans = _plans.get(reads) or _plans.setdefault(reads, {})
    if shape not in plans:
        plans[shape] = _build(reads, shape)
    return plans[shape]


def _build(reads: AttentionPlan, shape: Shape) -> CallTables | None:
    stacks: dict[SegmentStack, Any] = {x: address_table(x) for own in reads.stacks for x in own}
    if any(table is None for table in stacks.values()):
        return None
    tables = {x: np.from_dlpack(table).view(SEGMENT) for x, table in stacks.items()}
    sharers = [(row, 0, 0) for row in range(shape.rows)]
    ranges = [_Range(row, 1, TAIL, shape.tail_size) for row in range(shape.rows)]
    rotated_bits: set[int] = set()
    for read in (read for own in reads.by_depth for read in own):
        table = tables[read.stacks[0]]  # [layers, segments, 1]
        for segment, entries in enumerate(table["longest_head"].max(axis=(0, 2)).tolist()):
            ranges.append(_Range(len(sharers), len(read.rows), segment, entries))
        for row, stack in zip(read.rows, read.stacks, strict=True):
            sharers.append((row, tables[stack].ctypes.data, table.strides[0]))
        for side in (table["keys"], table["values"]):
            rotated_bits.update(side["bits"][side["format"] == ROTATED].tolist())

    record = np.zeros((), PLAN)
    pieces, record["slots"] = _with_slots(_pieces(ranges, shape))
    arrays = [np.array(sharers, np.int64), np.array(pieces, np.int64)]
    record["sharers"], record["pieces"] = (x.ctypes.data for x in arrays)
    record["piece_count"] = len(pieces)
    workspace_bytes = _lay_out(record, shape)
    if rotated_bits:
        record["levels"] = _levels(frozenset(rotated_bits)).ctypes.data
        record["key"]["rotation"] = _rotations(shape.key_channels)[0].ctypes.data
        record["value"]["rotation"] = _rotations(shape.value_channels)[1].ctypes.data
    return CallTables(
        record.ctypes.data,
        workspace_bytes // 4,
        shape.threads,
        _served_layers(list(stacks), shape),
        [record, *arrays, *tables.values()],
    )


def _served_layers(stacks: list[SegmentStack], shape: Shape) -> dict[int, int]:
    """The kernel checks no bounds, so it gets only layers that lie here and have this shape."""
    layers = stacks[0].slab_of.keys()
    served, wanted = set(layers), (_CPU, shape.heads, (shape.key_channels, shape.value_channels))
    for stack in stacks:
        if stack not in _layer_shapes:
            found: dict[Any, set[int]] = {}
            for slab in stack.layers.slabs:
                own = slab.segment.keys.device, slab.heads, slab.segment.sizes
                found.setdefault(own, set()).update(slab.layers)
            _layer_shapes[stack] = found
        served &= (
            _layer_shapes[stack].get(wanted, set()) if stack.slab_of.keys() == layers else set()
        )
    return {layer: place for place, layer in enumerate(sorted(layers)) if layer in served}


def _pieces(ranges: list[_Range], shape: Shape) -> dict[_Piece, int]:
    """Those of one head, with the work in each. A range is split by its share of all the work."""
    per_row = shape.group * shape.tokens
    all_work = sum(_ceil(x.sharers * per_row, QUERY_BLOCK) * x.entries for x in ranges)
    wanted = 1 if shape.threads == 1 else _ceil(_PIECES_PER_THREAD * shape.threads, shape.heads)
    pieces = {}
    for first_sharer, sharers, segment, entries in ranges:
        for first in range(0, sharers * per_row, MOST_QUERIES):
            queries = min(MOST_QUERIES, sharers * per_row - first)
            work = _ceil(queries, QUERY_BLOCK) * entries
            splits = min(_ceil(work * wanted, all_work), _ceil(entries, SHORTEST_SPLIT))
            for split in range(splits):
                pieces[_Piece(first_sharer, first, queries, segment, split, splits)] = (
                    work // splits
                )
    return pieces


def _with_slots(work: dict[_Piece, int]) -> tuple[list[tuple[int, ...]], int]:
    """The longest pieces first, each with the place of its partials; and the number of those."""
    # The kernel joins all partials into those of the tails' first splits, so these lie in front.
    pieces = sorted(work, key=lambda x: (x.segment, x.split) != (TAIL, 0))
    sizes = (_ceil(x.queries, QUERY_BLOCK) * QUERY_BLOCK for x in pieces)
    *slots, count = accumulate(sizes, initial=0)
    placed = sorted(zip(pieces, slots, strict=True), key=lambda x: -work[x[0]])
    return [(*piece, slot) for piece, slot in placed], count


def _lay_out(record: np.ndarray, shape: Shape) -> int:
    """Place each thread's space and then all partials in the workspace, and return its bytes."""
    key, value = _line_bytes(shape.query_channels), _line_bytes(shape.value_channels)
    line = max(key, value)
    sizes = {
        "key_columns": TILE * (key + _VECTOR),  # latents begin within a vector
        "lines": TILE * line,
        "logits": QUERY_BLOCK * TILE * 4,
        "queries": MOST_QUERIES * key,
        "askers": MOST_QUERIES * ASKER.itemsize,
        "positions": TILE * 4,
        "bias": TILE * 4,
        "by_channel": 2 * line,
        "scales": TILE * line // 32,  # at most two for 64 channels
        "codes": TILE * (line + _VECTOR),
    }
    *offsets, thread_size = accumulate((sizes[x] for x in SPACE.names or ()), initial=0)
    record["at"], record["thread_size"] = tuple(offsets), thread_size
    record["partials_at"], record["slot_size"] = shape.threads * thread_size, value + 2 * _VECTOR
    record["key"], record["value"] = (shape.key_channels, key, 0), (shape.value_channels, value, 0)
    for name in ("rows", "heads", "group", "tokens", "query_channels"):
        record[name] = getattr(shape, name)
    return int(record["partials_at"] + shape.heads * record["slots"] * record["slot_size"])


def _line_bytes(channels: int) -> int:
    """Of a key or a value in float32, with room for whole strips on any processor."""
    return 4 * 64 * _ceil(channels, 64)


@cache
def _levels(widths: frozenset[int]) -> np.ndarray:
    """`[bits, code]`, for these numbers of bits only, as each takes a while to work out."""
    table = np.zeros((9, MOST_LEVELS), np.float32)
    for bits in widths:
        table[bits, : 2**bits] = levels(bits, _CPU).numpy()
    return table


@cache
def _rotations(channels: int) -> np.ndarray:
    """The rotation and its inverse, in lines."""
    matrix = rotation(channels, _CPU).numpy()
    both = np.zeros((2, channels, _line_bytes(channels) // 4), np.float32)
    both[:, :, :channels] = matrix, matrix.T
    return both


def _ceil(count: int, size: int) -> int:
    return -(-count // size)

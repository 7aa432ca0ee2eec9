"""The CPU kernel, in numba. `records.py` shares out its work and `ragged.py` starts it.

Each thread takes the next piece of work until none is left. A piece is some queries of one KV
head, over a range of one segment or tail. Its entries are decoded a tile at a time, once for all
the queries, and weighed by a running softmax. Whoever finishes a head's last piece joins them.

For each query a piece leaves a partial result: see `partials.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcomp.attention.cpu import records
from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.codings import (
    asker_at,
    is_transformed,
    read_coded_lines,
    read_float_lines,
    read_floats,
    size_of,
    transform_back,
    transform_queries,
)
from kvcomp.attention.cpu.partials import (
    add_partial,
    add_weights,
    clear_partial,
    clear_partials,
    in_whole_blocks,
    write_average,
)
from kvcomp.attention.cpu.records import (
    FLOAT,
    FLOAT32,
    QUERY_BLOCK,
    TAIL,
    TILE,
)
from kvcomp.attention.cpu.vectors import LANES, STRIP, add_product, compiled, fill_zeros, tanh
from kvcomp.attention.plan import SHORTEST_SPLIT

call_at, plan_at, piece_at, segment_at = map(
    v.viewer, (records.CALL, records.PLAN, records.PIECE, records.SEGMENT)
)
_CALL, _PIECE = records.CALL.itemsize, records.PIECE.itemsize
_SEGMENT, _ASKER = records.SEGMENT.itemsize, records.ASKER.itemsize
_VECTOR = 4 * LANES  # bytes
_LAST_POSITION = 2**31 - 1


def entry_point(version: int) -> Callable[[int, int, int], None]:
    """What each thread runs. numba's cache notices changes in this file and in the function's
    closure, but none in the files that it calls. So `version` is a digest of them all.
    """

    def on_thread(thread: int, _: int, call: int) -> None:
        _in_closure = version
        _work(thread, call)

    return on_thread


@compiled
def _work(thread: int, address: int) -> None:
    """The call's record is followed by counters at 0: of pieces taken, and finished by head."""
    call, counters = call_at(address), address + _CALL
    plan = plan_at(call.plan)
    space = call.workspace + thread * plan.thread_size
    fill_zeros(space, plan.at.logits)  # spare lanes of a tile are multiplied too
    task = v.count_up(counters)
    while task < plan.heads * plan.piece_count:
        head = task // plan.piece_count
        partials = call.workspace + plan.partials_at + head * plan.slots * plan.slot_size
        piece = piece_at(plan.pieces + task % plan.piece_count * _PIECE)
        _attend(call, plan, piece, head, space, partials + piece.slot * plan.slot_size)
        if v.count_up(counters + 8 + 8 * head) == plan.piece_count - 1:
            _join(plan, partials)
            _write_output(call, plan, head, partials)
        task = v.count_up(counters)


@compiled
def _attend(call: Any, plan: Any, piece: Any, head: int, space: int, partials: int) -> None:
    """One piece. `space` is this thread's part of the workspace; see `records.SPACE`."""
    clear_partials(plan, partials, piece.queries)
    row, is_tail = _row_of(plan, piece, 0), piece.segment == TAIL
    # For a tail this points nowhere, and must not be read.
    segment = segment_at(plan.segments + (piece.segment * plan.layers + call.layer) * _SEGMENT)
    start, stop = 0, call.tail_length
    if not is_tail:
        if not segment.entries:  # perhaps a line of zeros, as other layers have more segments
            return
        bounds = segment.indptr + 4 * head
        start, stop = v.int32_at(bounds), v.int32_at(bounds + 4)
    tiles = (max(stop - start, 1) - 1) // (piece.splits * TILE) + 1
    size = max(SHORTEST_SPLIT, tiles * TILE)
    start += piece.split * size
    stop = min(stop, start + size)
    if start >= stop:
        return

    oldest, newest = _read_queries(call, plan, piece, head, space)
    if not is_tail and is_transformed(segment.keys):
        transform_queries(plan, segment.keys, head, space, piece.queries)
    fill_zeros(space + plan.at.bias, 4 * TILE)
    for first in range(start, stop, TILE):
        count = min(TILE, stop - first)
        if is_tail:
            positions, step = call.tail_positions + 8 * row * call.tail_length, 8
        else:  # without a window, every query sees all of a segment
            positions, step = segment.positions, segment.position_bytes if call.window else 0
        source = positions + first * step
        if _read_positions(space + plan.at.positions, source, step, count, oldest, newest):
            _attend_tile(call, plan, piece, segment, row, head, first, stop, space, partials)
    if not is_tail and is_transformed(segment.values):
        transform_back(plan, segment.values, head, space, partials, piece.queries)


@compiled
def _row_of(plan: Any, piece: Any, sharer: int) -> int:
    """The piece's sharers are counted from 0."""
    return v.int64_at(plan.sharer_rows + 8 * (piece.first_sharer + sharer))


@compiled
def _read_queries(call: Any, plan: Any, piece: Any, head: int, space: int) -> tuple[int, int]:
    """Scaled, with a note on each. Returns the oldest and newest position that any of them sees."""
    line, per_row = plan.key.stride, plan.tokens * plan.group
    fill_zeros(space + plan.at.queries, in_whole_blocks(piece.queries) * line)
    oldest, newest = _LAST_POSITION, -1
    for index in range(piece.queries):
        number = piece.first_query + index
        row = _row_of(plan, piece, number // per_row)
        token, member = number % per_row // plan.group, number % plan.group
        source = call.queries + row * call.row_stride + head * call.head_stride
        source += member * call.group_stride + token * call.token_stride
        target = space + plan.at.queries + index * line
        read_floats(target, source, call.dtype, plan.query_channels)
        for place in range(target, target + line, _VECTOR):
            v.store(place, v.load(place) * call.scale)

        asker = asker_at(space + plan.at.askers + index * _ASKER)
        asker.newest = v.int64_at(call.query_positions + 8 * (row * plan.tokens + token))
        asker.oldest = max(0, asker.newest - call.window + 1) if call.window else 0
        if call.window and call.chunked:
            asker.oldest = max(0, asker.newest) // call.window * call.window
        asker.keep_mask, asker.shift = 0, 0
        if piece.segment != TAIL:
            sharer = piece.first_sharer + number // per_row
            asker.keep_mask = v.int64_at(plan.keep_masks + 8 * (sharer * plan.layers + call.layer))
        if asker.newest >= 0:
            oldest, newest = min(oldest, asker.oldest), max(newest, asker.newest)
    return oldest, newest


@compiled
def _read_positions(
    target: int, source: int, step: int, count: int, oldest: int, newest: int
) -> bool:
    """As int32, with -1 beyond `count`, and 0 if there is no `step`. Is any within the range?"""
    for lane in range(0, TILE, LANES):
        present = v.lane_numbers() < count - lane
        v.store(target + 4 * lane, v.where(present, v.filled_ints(0), -1))
    if step == 0:
        return True
    seen = False
    for entry in range(count):
        if step == 2:
            position = np.int64(v.int16_at(source + 2 * entry))
        elif step == 4:
            position = np.int64(v.int32_at(source + 4 * entry))
        else:
            position = v.int64_at(source + 8 * entry)
        v.store(target + 4 * entry, np.int32(position))
        if oldest <= position <= newest:
            seen = True
    return seen


@compiled
def _attend_tile(
    call: Any,
    plan: Any,
    piece: Any,
    segment: Any,
    row: int,
    head: int,
    first: int,
    stop: int,
    space: int,
    partials: int,
) -> None:
    """Add the entries from `first` on to the partials. Keys are transposed, so that logits and
    weighted sums are the same kind of product, with no sum across the lanes of a vector.
    """
    count, key, value = min(TILE, stop - first), plan.key, plan.value
    coming = min(TILE, stop - first - count)  # entries to prefetch, during the first block
    columns, logits = space + plan.at.key_columns, space + plan.at.logits
    is_tail = piece.segment == TAIL
    if not is_tail and segment.bias:
        bias = segment.bias + first * size_of(segment.bias_float_type)
        read_floats(space + plan.at.bias, bias, segment.bias_float_type, count)

    keys, stride, next_keys, key_step = _lines(
        call, plan, key, call.tail_keys, segment.keys, is_tail, row, head, first, count, space
    )
    _transpose(columns, keys, stride, count, key.channels)
    values, stride, next_values, value_step = _lines(
        call, plan, value, call.tail_values, segment.values, is_tail, row, head, first, count, space
    )
    if plan.query_channels > key.channels:
        _transpose(columns + 4 * TILE * key.channels, values, stride, count, value.channels)

    for block in range(0, piece.queries, QUERY_BLOCK):
        queries = space + plan.at.queries + block * key.stride
        own = partials + block * plan.slot_size
        fill_zeros(logits, 4 * TILE * QUERY_BLOCK)
        add_product(
            logits, 4 * TILE, queries, key.stride, columns, 4 * TILE, plan.query_channels, count,
            next_keys, next_keys + coming * key_step,
        )  # fmt: skip
        for index in range(min(QUERY_BLOCK, piece.queries - block)):
            asker = asker_at(space + plan.at.askers + (block + index) * _ASKER)
            partial = own + index * plan.slot_size
            _weigh(call, plan, asker, space, logits + 4 * TILE * index, partial, first, count)
        add_product(
            own, plan.slot_size, logits, 4 * TILE, values, stride, count, value.channels,
            next_values, next_values + coming * value_step,
        )  # fmt: skip
        coming = 0


@compiled
def _transpose(columns: int, lines: int, stride: int, count: int, channels: int) -> None:
    for entry in range(0, count, LANES):
        for channel in range(0, channels, LANES):
            target = columns + 4 * (channel * TILE + entry)
            v.transpose_square(target, 4 * TILE, lines + entry * stride + 4 * channel, stride)


@compiled
def _lines(
    call: Any,
    plan: Any,
    width: Any,
    tails: Any,
    side: Any,
    is_tail: bool,
    row: int,
    head: int,
    first: int,
    count: int,
    space: int,
) -> tuple[int, int, int, int]:
    """The address and stride of a tile in float32, and those of the next tile as it is stored."""
    if is_tail:
        source = tails.address + row * tails.row_stride + head * tails.head_stride
        stride, coding, dtype = tails.stride, FLOAT, call.dtype
    else:
        source, stride, coding, dtype = side.data, side.line_bytes, side.format, side.float_type
    source += first * stride
    if coding != FLOAT:
        read_coded_lines(space, plan, width, side, head, first, count)
    elif dtype == FLOAT32 and count % LANES == 0 and width.channels % STRIP == 0:
        return source, stride, source + count * stride, stride  # no vector reaches past its end
    else:
        read_float_lines(space + plan.at.lines, width, source, stride, dtype, count)
    return space + plan.at.lines, width.stride, source + count * stride, stride


@compiled
def _weigh(
    call: Any, plan: Any, asker: Any, space: int, logits: int, partial: int, first: int, count: int
) -> None:
    """Turn one query's products with a tile into weights, relative to its largest logit so far."""
    bias, positions = space + plan.at.bias, space + plan.at.positions
    oldest, newest, keep_mask = asker.oldest, asker.newest, asker.keep_mask
    shift, softcap = np.float32(asker.shift), np.float32(call.softcap)
    tops = v.filled(-math.inf)
    for lane in range(0, count, LANES):
        logit, position = v.load(logits + 4 * lane) + shift, v.load_ints(positions + 4 * lane)
        if softcap:
            logit = tanh(logit / softcap) * softcap
        visible = (oldest <= position) & (position <= newest)
        if keep_mask:
            visible = visible & (v.load_8_bits(keep_mask + first + lane, count - lane) != 0)
        logit = v.where(visible, logit + v.load(bias + 4 * lane), -math.inf)
        v.store(logits + 4 * lane, logit)
        tops = v.where(tops < logit, logit, tops)
    add_weights(plan, partial, logits, count, v.largest(tops))


# Joining the partials of a head.


@compiled
def _join(plan: Any, partials: int) -> None:
    """Add each partial to that of the first split of its row's tail, in a fixed order."""
    per_row, slot_size = plan.tokens * plan.group, plan.slot_size
    for address in range(plan.pieces, plan.pieces + plan.piece_count * _PIECE, _PIECE):
        piece = piece_at(address)
        if piece.segment == TAIL and piece.split == 0:
            continue
        for index in range(piece.queries):
            number = piece.first_query + index
            row = _row_of(plan, piece, number // per_row)
            target = partials + (row * in_whole_blocks(per_row) + number % per_row) * slot_size
            add_partial(plan, target, partials + (piece.slot + index) * slot_size)


@compiled
def _write_output(call: Any, plan: Any, head: int, partials: int) -> None:
    """`[B, Q, H, G, D]` in float32. Padding gets zeros."""
    group, channels = plan.group, plan.value.channels
    for token in range(plan.rows * plan.tokens):
        row, place_in_row = divmod(token, plan.tokens)
        slot = row * in_whole_blocks(plan.tokens * group) + place_in_row * group
        for member in range(group):
            partial = partials + (slot + member) * plan.slot_size
            if v.int64_at(call.query_positions + 8 * token) < 0:
                clear_partial(plan, partial)
            target = call.output + 4 * channels * ((token * plan.heads + head) * group + member)
            write_average(plan, target, partial, call.sinks, head * group + member)

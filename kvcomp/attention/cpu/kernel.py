"""The CPU kernel, in numba. `records.py` shares out its work and `ragged.py` starts it.

Each thread takes the next piece of work until none is left. A piece is some queries of one KV
head, over a range of one segment or tail. Its entries are decoded a tile at a time, once for all
the queries, and weighed by a running softmax. Whoever finishes a head's last piece joins them.

For each query a piece leaves a *partial*, of float32 numbers: a line with the weighted sum of
values, a vector whose lanes add up to the sum of weights, and the largest logit.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kvcomp.attention.cpu import records
from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.codings import read_coded_lines, read_float_lines, read_floats, size_of
from kvcomp.attention.cpu.records import (
    BFLOAT16,
    FLOAT,
    FLOAT32,
    QUERY_BLOCK,
    ROTATED,
    TAIL,
    TILE,
)
from kvcomp.attention.cpu.vectors import LANES, STRIP, add_product, compiled, exp, fill_zeros, tanh
from kvcomp.attention.plan import SHORTEST_SPLIT

call_at, plan_at, piece_at, segment_at, asker_at = map(
    v.viewer, (records.CALL, records.PLAN, records.PIECE, records.SEGMENT, records.ASKER)
)
_CALL, _PIECE = records.CALL.itemsize, records.PIECE.itemsize
_SEGMENT, _ASKER = records.SEGMENT.itemsize, records.ASKER.itemsize
_VECTOR = 4 * LANES  # bytes
_LOWEST = float(np.finfo(np.float32).min)  # the largest logit so far, before any; -inf gives NaN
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
    slot_size, sums = plan.slot_size, plan.value.stride
    for slot in range(_in_whole_blocks(piece.queries)):
        fill_zeros(partials + slot * slot_size, sums + _VECTOR)
        v.store(partials + slot * slot_size + sums + _VECTOR, np.float32(_LOWEST))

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
    if not is_tail and _is_transformed(segment.keys):
        _transform_queries(plan, segment.keys, head, space, piece.queries)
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
    if not is_tail and _is_transformed(segment.values):
        _transform_back(plan, segment.values, head, space, partials, piece.queries)


@compiled
def _row_of(plan: Any, piece: Any, sharer: int) -> int:
    """The piece's sharers are counted from 0."""
    return v.int64_at(plan.sharer_rows + 8 * (piece.first_sharer + sharer))


@compiled
def _in_whole_blocks(queries: int) -> int:
    return (queries + QUERY_BLOCK - 1) // QUERY_BLOCK * QUERY_BLOCK


@compiled
def _read_queries(call: Any, plan: Any, piece: Any, head: int, space: int) -> tuple[int, int]:
    """Scaled, with a note on each. Returns the oldest and newest position that any of them sees."""
    line, per_row = plan.key.stride, plan.tokens * plan.group
    fill_zeros(space + plan.at.queries, _in_whole_blocks(piece.queries) * line)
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
    sums = partial + plan.value.stride
    oldest, newest, keep_mask = asker.oldest, asker.newest, asker.keep_mask
    shift, softcap = np.float32(asker.shift), np.float32(call.softcap)
    before = v.float_at(sums + _VECTOR)
    tops = v.filled(before)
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
    top = v.largest(tops)
    if top > before:
        shrink = exp(v.filled(before - top))
        for place in range(partial, sums + _VECTOR, _VECTOR):
            v.store(place, v.load(place) * shrink)
        v.store(sums + _VECTOR, top)
    total = v.load(sums)
    for place in range(logits, logits + 4 * count, _VECTOR):
        weights = exp(v.load(place) - top)
        v.store(place, weights)
        total = total + weights
    v.store(sums, total)


# A codec's rotation, balance and mean are applied to queries and outputs, and not to entries.


@compiled
def _is_transformed(side: Any) -> bool:
    return side.format == ROTATED or side.mean != 0


@compiled
def _transform_queries(plan: Any, side: Any, head: int, space: int, count: int) -> None:
    key, queries = plan.key, space + plan.at.queries
    mean, balance = _mean_and_balance(plan, key, side, head, space)
    for index in range(count):
        query, shift = queries + index * key.stride, v.filled(0)
        for place in range(0, key.stride, _VECTOR):
            shift = shift + v.load(query + place) * v.load(mean + place)
            v.store(query + place, v.load(query + place) / v.load(balance + place))
        asker_at(space + plan.at.askers + index * _ASKER).shift = v.total(shift)
    if side.format == ROTATED:
        _rotate(queries, key.stride, count, key, space + plan.at.lines)


@compiled
def _transform_back(plan: Any, side: Any, head: int, space: int, partials: int, count: int) -> None:
    value = plan.value
    mean, balance = _mean_and_balance(plan, value, side, head, space)
    if side.format == ROTATED:
        _rotate(partials, plan.slot_size, count, value, space + plan.at.lines)
    for partial in range(partials, partials + count * plan.slot_size, plan.slot_size):
        weight = v.total(v.load(partial + value.stride))
        for place in range(0, value.stride, _VECTOR):
            turned = v.load(partial + place) / v.load(balance + place)
            v.store(partial + place, turned + v.load(mean + place) * weight)


@compiled
def _mean_and_balance(plan: Any, width: Any, side: Any, head: int, space: int) -> tuple[int, int]:
    """Two lines of float32 numbers, with 0 and 1 where there is none."""
    mean, channels = space + plan.at.by_channel, width.channels
    balance = mean + width.stride
    fill_zeros(mean, width.stride)
    if side.mean:
        read_floats(mean, side.mean + 2 * head * channels, BFLOAT16, channels)
    if side.balance:
        read_floats(balance, side.balance + 2 * head * channels, BFLOAT16, channels)
    for lane in range(0, width.stride // 4, LANES):
        given = v.lane_numbers() < (channels - lane if side.balance else 0)
        v.store(balance + 4 * lane, v.where(given, v.load(balance + 4 * lane), 1))
    return mean, balance


@compiled
def _rotate(lines: int, stride: int, count: int, width: Any, spare: int) -> None:
    """`lines = lines @ width.rotation`."""
    size, channels = width.stride, width.channels
    for block in range(lines, lines + count * stride, QUERY_BLOCK * stride):
        fill_zeros(spare, QUERY_BLOCK * size)
        add_product(spare, size, block, stride, width.rotation, size, channels, channels, 0, 0)
        for index in range(QUERY_BLOCK):
            read_floats(block + index * stride, spare + index * size, FLOAT32, channels)


# Joining the partials of a head.


@compiled
def _join(plan: Any, partials: int) -> None:
    """Add each partial to that of the first split of its row's tail, in a fixed order."""
    per_row, sums, slot_size = plan.tokens * plan.group, plan.value.stride, plan.slot_size
    for address in range(plan.pieces, plan.pieces + plan.piece_count * _PIECE, _PIECE):
        piece = piece_at(address)
        if piece.segment == TAIL and piece.split == 0:
            continue
        for index in range(piece.queries):
            number = piece.first_query + index
            row = _row_of(plan, piece, number // per_row)
            target = partials + (row * _in_whole_blocks(per_row) + number % per_row) * slot_size
            source = partials + (piece.slot + index) * slot_size
            held, new = v.float_at(target + sums + _VECTOR), v.float_at(source + sums + _VECTOR)
            top = max(held, new)
            held_share, new_share = exp(v.filled(held - top)), exp(v.filled(new - top))
            for place in range(0, sums + _VECTOR, _VECTOR):
                joined = v.load(target + place) * held_share + v.load(source + place) * new_share
                v.store(target + place, joined)
            v.store(target + sums + _VECTOR, top)


@compiled
def _write_output(call: Any, plan: Any, head: int, partials: int) -> None:
    """`[B, Q, H, G, D]` in float32. Padding gets zeros."""
    group, sums, channels = plan.group, plan.value.stride, plan.value.channels
    whole = channels // LANES * LANES
    for token in range(plan.rows * plan.tokens):
        row, place_in_row = divmod(token, plan.tokens)
        slot = row * _in_whole_blocks(plan.tokens * group) + place_in_row * group
        for member in range(group):
            partial = partials + (slot + member) * plan.slot_size
            weight = v.total(v.load(partial + sums))
            if call.sinks:
                sink = v.float_at(call.sinks + 4 * (head * group + member))
                weight += np.float32(math.exp(sink - v.float_at(partial + sums + _VECTOR)))
            if v.int64_at(call.query_positions + 8 * token) < 0:
                fill_zeros(partial, sums)
                weight = np.float32(1)
            target = call.output + 4 * channels * ((token * plan.heads + head) * group + member)
            for place in range(0, 4 * whole, _VECTOR):
                v.store(target + place, v.load(partial + place) / weight)
            for place in range(4 * whole, 4 * channels, 4):
                v.store(target + place, v.float_at(partial + place) / weight)

"""The CPU kernel for selected entries, in numba. `selected.py` starts it.

Each thread takes the next task until none is left. A task is the queries that share one list of
pages, and no other thread has a part in their result. The list is read in three steps:

1. A *batch* of its entries is listed, with their places. A tail's columns count as places below 0.
2. For each segment and for the tail, those that lie there are picked out.
3. These are read a tile at a time by `scattered.py`, and weighed by a running softmax.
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
    read_floats,
    size_of,
    transform_back,
    transform_queries,
)
from kvcomp.attention.cpu.partials import (
    add_partial,
    add_weights,
    clear_partials,
    in_whole_blocks,
    write_average,
)
from kvcomp.attention.cpu.records import BATCH, COLUMN_BYTES, FLOAT, MOST_QUERIES, TILE
from kvcomp.attention.cpu.scattered import Lines, add_values, as_floats, gather, multiply_keys
from kvcomp.attention.cpu.vectors import LANES, compiled, fill_zeros, inlined, tanh

call_at, plan_at, space_at, task_at, segment_at = map(
    v.viewer,
    (records.SELECTED_CALL, records.PLAN, records.SELECTED_SPACE, records.TASK, records.SEGMENT),
)
_CALL, _SEGMENT = records.SELECTED_CALL.itemsize, records.SEGMENT.itemsize
_ASKER = records.ASKER.itemsize
_VECTOR = 4 * LANES  # bytes
_PLACE, _NUMBER, _SLOT, _ADDED, _END = range(0, 5 * COLUMN_BYTES, COLUMN_BYTES)  # of a batch


def entry_point(version: int) -> Callable[[int, int, int], None]:
    """As in `kernel.py`."""

    def on_thread(thread: int, _: int, call: int) -> None:
        _in_closure = version
        _work(thread, call)

    return on_thread


@compiled
def _work(thread: int, address: int) -> None:
    """The call's record is followed by a counter at 0, of the stints that were taken."""
    call = call_at(address)
    plan, at = plan_at(call.plan), space_at(call.at)
    space = call.workspace + thread * plan.thread_size
    task = task_at(space + at.task)
    task.space, lists = space, call.group * call.tokens // max(call.sharers, 1)
    parts = (call.sharers + MOST_QUERIES - 1) // MOST_QUERIES
    total = call.rows * call.heads * lists * parts
    first = call.stint * v.count_up(address + _CALL)
    while first < total:
        for number in range(first, first + call.stint):
            head, within = number // (lists * parts), number % (lists * parts)
            task.row, task.head = head // call.heads, head % call.heads
            skipped = within % parts * MOST_QUERIES
            task.first_query = within // parts * call.sharers + skipped
            task.queries = min(MOST_QUERIES, call.sharers - skipped)
            _do_task(call, plan, at, task)
        first = call.stint * v.count_up(address + _CALL)


@compiled
def _of_query(call: Any, task: Any, tensor: Any, index: int) -> int:
    """Where the line of one of the task's queries begins. A head's queries go token by token."""
    query = task.first_query + index
    start = tensor.address + task.row * tensor.row_stride + task.head * tensor.head_stride
    token = query // call.group
    return start + token * tensor.token_stride + (query - token * call.group) * tensor.group_stride


@inlined
def _do_task(call: Any, plan: Any, at: Any, task: Any) -> None:
    """First the pages, and then the recent entries."""
    stored = v.int64_at(call.counts + 8 * (task.row * call.heads + task.head))
    most, task.recent = min(call.width, stored + call.column_count), 0
    for index in range(task.queries):
        recent = v.int64_at(_of_query(call, task, call.recent, index))
        task.recent = max(task.recent, min(most, recent))
    task.next_page, task.start, task.stop, task.has_products = 0, 0, 0, call.products.address
    clear_partials(plan, task.space + at.partials, task.queries)
    for is_recent in range(1 if call.wants_logits else 2):
        if is_recent:
            seen = v.int64_at(_of_query(call, task, call.seen, np.int64(0)))
            task.start, task.stop = task.recent, min(most, seen)
            task.added, task.has_products = 0, 0
        listed = BATCH
        while listed >= BATCH:
            listed = _list_batch(call, task, task.space + at.listed, stored)
            _read_batch(call, plan, at, task, listed)
    if not call.wants_logits:
        _write_output(call, plan, task, task.space + at.partials)


@compiled
def _write_output(call: Any, plan: Any, task: Any, partials: int) -> None:
    """`[B, Q, H, G, D]` in float32."""
    for index in range(task.queries):
        token, member = divmod(task.first_query + index, call.group)
        query_head = task.head * call.group + member
        line = (task.row * call.tokens + token) * call.heads * call.group + query_head
        target = call.output + 4 * line * plan.value.channels
        write_average(plan, target, partials + index * plan.slot_size, call.sinks, query_head)


@compiled
def _list_batch(call: Any, task: Any, batch: int, stored: int) -> int:
    """Go on with the task's list, and return how many entries that gave.

    It is fewer than `BATCH` only at the end of the list.
    """
    size, page_count, step, recent = call.page_size, call.page_count, call.pages.stride, task.recent
    pages = _of_query(call, task, call.pages, np.int64(0))
    addends = _of_query(call, task, call.added, np.int64(0))
    places = call.places + 4 * call.width * (task.row * call.heads + task.head)
    columns = call.tail_columns + 8 * (task.row * call.column_count - stored)
    index, start, stop, slot, added = task.next_page, task.start, task.stop, task.slot, task.added
    limit, listed = (recent + size - 1) // size, 0
    while listed < BATCH:
        if start >= stop:
            while index < page_count and not 0 <= v.int64_at(pages + index * step) < limit:
                index += 1
            if index == page_count:
                break
            page, later = v.int64_at(pages + index * step), min(index + LANES, page_count - 1)
            v.prefetch_near(places + 4 * size * v.int64_at(pages + later * step))
            added = v.float_at(addends + index * call.added.stride) if addends else 0.0
            start, slot, index, page = page * size, index * size, index + 1, page + 1
            while not addends and index < page_count and v.int64_at(pages + index * step) == page:
                index, page = index + 1, page + 1  # neighbours are listed together
            stop = start if added == -math.inf else min(page * size, recent)
        line, count = batch + 4 * listed, min(LANES, stop - start)
        v.store(line + _PLACE, v.load_32_bits(places + 4 * start, call.width - start))
        v.store(line + _NUMBER, v.lane_numbers() + start)
        v.store(line + _SLOT, v.lane_numbers() + slot)
        v.store(line + _ADDED, v.filled(added))
        for number in range(max(start, stored), start + count):
            place = v.int64_at(columns + 8 * number) - call.tail_length
            v.store(line + _PLACE + 4 * (number - start), np.int32(place))
        listed, start, slot = listed + count, start + count, slot + count
    task.next_page, task.start, task.stop, task.slot, task.added = index, start, stop, slot, added
    return listed


@inlined
def _read_batch(call: Any, plan: Any, at: Any, task: Any, listed: int) -> None:
    """The tail is read first, as one more segment."""
    segments = call.segments + task.row * call.segment_count * _SEGMENT
    tail, start, left = (
        _tail_as_segment(call, task, task.space + at.tail),
        -call.tail_length,
        listed,
    )
    for index in range(-1, call.segment_count):
        segment = segment_at(tail if index < 0 else segments + index * _SEGMENT)
        if left and segment.entries:
            own, batch = task.space + at.own, task.space + at.listed
            count = _pick_out(own, batch, listed, start, segment.entries)
            if count:
                _read_segment(call, plan, at, task, segment, count)
            start, left = start + segment.entries, left - count


@compiled
def _tail_as_segment(call: Any, task: Any, address: int) -> int:
    fill_zeros(address, _SEGMENT)
    segment, row = segment_at(address), v.int64_at(call.tail_rows + 8 * task.row)
    segment.entries = call.tail_length
    for side, tails in ((segment.keys, call.tail_keys), (segment.values, call.tail_values)):
        side.data = tails.address + row * tails.row_stride + task.head * tails.head_stride
        side.format, side.float_type, side.line_bytes = FLOAT, call.dtype, tails.stride
    return address


@compiled
def _pick_out(target: int, batch: int, count: int, start: int, entries: int) -> int:
    """Copy the lines whose places are among so many from `start`, and count them from there."""
    line = target
    for first in range(0, count, LANES):
        source = batch + 4 * first
        places = v.load_ints(source + _PLACE) - start
        is_own = (v.lane_numbers() < count - first) & (places > -1) & (places < entries)
        own = v.total(v.where(is_own, v.filled(1), 0))
        if own == LANES:
            v.store(line + _PLACE, places)
            for column in range(_NUMBER, _END, COLUMN_BYTES):
                v.store(line + column, v.load_ints(source + column))
            line += _VECTOR
        elif own:
            for entry in range(source, source + 4 * min(LANES, count - first), 4):
                place = v.int32_at(entry + _PLACE) - start
                v.store(line + _PLACE, np.int32(place))
                for column in range(_NUMBER, _END, COLUMN_BYTES):
                    v.store(line + column, v.int32_at(entry + column))
                line += 4 if 0 <= place < entries else 0
    if line > target:  # lines are read four at a time, and the last tile has no next one
        for spare in range(line, line + 4 * (TILE + LANES), _VECTOR):
            v.store(spare + _PLACE, v.filled_ints(v.int32_at(line - 4 + _PLACE)))
    return (line - target) // 4


@inlined
def _read_segment(call: Any, plan: Any, at: Any, task: Any, segment: Any, total: int) -> None:
    """Its `total` entries in the batch. They have their own partials, as values may be rotated."""
    space, has_products = task.space, task.has_products
    own, partials = space + at.own, space + at.own_partials
    _read_queries(call, plan, task)
    if is_transformed(segment.keys) and not has_products:
        transform_queries(plan, segment.keys, task.head, space, task.queries)
    clear_partials(plan, partials, task.queries)
    for first in range(0, total, TILE):
        _read_tile(call, plan, at, task, segment, own + 4 * first, min(TILE, total - first))
    if call.wants_logits:
        return
    if is_transformed(segment.values):
        transform_back(plan, segment.values, task.head, space, partials, task.queries)
    for offset in range(0, task.queries * plan.slot_size, plan.slot_size):
        add_partial(plan, space + at.partials + offset, partials + offset)


@compiled
def _read_queries(call: Any, plan: Any, task: Any) -> None:
    queries, line = task.space + plan.at.queries, plan.key.stride
    fill_zeros(queries, in_whole_blocks(task.queries) * line)
    for index in range(task.queries):
        target, source = queries + index * line, _of_query(call, task, call.queries, index)
        read_floats(target, source, call.dtype, plan.key.channels)
        for place in range(target, target + line, _VECTOR):
            v.store(place, v.load(place) * call.scale)
        asker_at(task.space + plan.at.askers + index * _ASKER).shift = 0


@inlined
def _read_tile(
    call: Any, plan: Any, at: Any, task: Any, segment: Any, tile: int, count: int
) -> None:
    """Values are fetched while their keys are read, and the next keys while the values are."""
    space, places = task.space, tile + _PLACE
    if segment.bias:
        bias, gathered = space + plan.at.bias, space + at.gathered
        gather(gathered, segment.bias, size_of(segment.bias_float_type), places, count)
        read_floats(bias, gathered, segment.bias_float_type, count)
        for lane in range(0, 4 * count, _VECTOR):
            v.store(tile + _ADDED + lane, v.load(tile + _ADDED + lane) + v.load(bias + lane))

    first_side = segment.values if task.has_products else segment.keys
    next_tile = Lines(first_side.data, first_side.line_bytes, places + 4 * TILE)
    if task.has_products:
        _read_products(call, task, space + at.logits, tile, count)
    else:
        keys = as_floats(plan, at, task, plan.key, segment.keys, places, count)
        values = Lines(segment.values.data, segment.values.line_bytes, places)
        multiply_keys(plan, at, task, keys, count, next_tile if call.wants_logits else values)
    for index in range(task.queries):
        logits = space + at.logits + 4 * TILE * index
        shift = asker_at(space + plan.at.askers + index * _ASKER).shift
        top = _finish_logits(logits, tile, count, np.float32(shift), np.float32(call.softcap))
        if call.wants_logits:
            _write_logits(call, task, index, logits, tile, count)
        else:
            add_weights(plan, space + at.own_partials + index * plan.slot_size, logits, count, top)
    if not call.wants_logits:
        values = as_floats(plan, at, task, plan.value, segment.values, places, count)
        add_values(plan, at, task, values, count, next_tile)


@compiled
def _read_products(call: Any, task: Any, logits: int, tile: int, count: int) -> None:
    for index in range(task.queries):
        given = _of_query(call, task, call.products, index)
        for entry in range(0, 4 * count, 4):
            product = v.float_at(given + v.int32_at(tile + _SLOT + entry) * call.products.stride)
            v.store(logits + 4 * TILE * index + entry, product)


@compiled
def _finish_logits(logits: int, tile: int, count: int, shift: float, softcap: float) -> float:
    """From one query's products, with -inf up to a whole vector. Returns the largest."""
    tops = v.filled(-math.inf)
    for lane in range(0, count, LANES):
        logit = v.load(logits + 4 * lane) + shift
        if softcap:
            logit = tanh(logit / softcap) * softcap
        logit = logit + v.load(tile + _ADDED + 4 * lane)
        logit = v.where(v.lane_numbers() < count - lane, logit, -math.inf)
        v.store(logits + 4 * lane, logit)
        tops = v.where(tops < logit, logit, tops)
    return v.largest(tops)


@compiled
def _write_logits(call: Any, task: Any, index: int, logits: int, tile: int, count: int) -> None:
    """Into `[B, H, G, Q, K * page_size]`, which is -inf to begin with."""
    token, member = divmod(task.first_query + index, call.group)
    line = ((task.row * call.heads + task.head) * call.group + member) * call.tokens + token
    target = call.output + 4 * line * call.page_count * call.page_size
    recent = v.int64_at(_of_query(call, task, call.recent, index))
    for first in range(0, count, LANES):
        slots, lanes = tile + _SLOT + 4 * first, min(LANES, count - first)
        is_read = v.load_ints(tile + _NUMBER + 4 * first) < recent
        own = v.where(is_read, v.load(logits + 4 * first), -math.inf)
        if lanes == LANES and v.int32_at(slots + _VECTOR - 4) - v.int32_at(slots) == LANES - 1:
            v.store(target + 4 * v.int32_at(slots), own)  # slots rise, so these are neighbours
        else:
            v.store(logits, own)
            for lane in range(0, 4 * lanes, 4):
                v.store(target + 4 * v.int32_at(slots + lane), v.float_at(logits + lane))

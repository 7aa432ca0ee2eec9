"""Products with a tile of keys or values that lie anywhere in a segment, for `selected_kernel.py`.

Few queries read each entry, so nothing is transposed, and plain float32 is read in place. Each
product fetches the entries `ahead` into the cache, at the pace that it reads its own.
"""

from typing import Any, NamedTuple

import numpy as np

from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.codings import read_coded_lines, read_floats, size_of
from kvcomp.attention.cpu.records import FLOAT, FLOAT32, MIN_MAX, SIDE, TILE
from kvcomp.attention.cpu.vectors import LANES, STRIP, compiled, inlined

side_at = v.viewer(SIDE)
_SIDE, _VECTOR, _STRIP = SIDE.itemsize, 4 * LANES, 4 * STRIP  # bytes


class Lines(NamedTuple):
    """Some keys or values, each at `data + stride * place`."""

    data: int
    stride: int
    places: int  # the address of int32 numbers; the last is repeated past the end


@compiled
def _line(lines: Lines, entry: int) -> int:
    return lines.data + lines.stride * v.int32_at(lines.places + 4 * entry)


@compiled
def gather(target: int, source: int, size: int, places: int, count: int) -> None:
    """Copy the lines at these places, of `size` bytes each. Neighbours are copied together."""
    for entry in range(count):
        v.prefetch_near(source + size * v.int32_at(places + 4 * entry))
    first = 0
    while first < count:
        place, end = v.int32_at(places + 4 * first), first + 1
        while end < count and v.int32_at(places + 4 * end) == place + end - first:
            end += 1
        v.copy(target + first * size, source + place * size, (end - first) * size)
        first = end


@compiled
def as_floats(
    plan: Any, at: Any, task: Any, width: Any, side: Any, places: int, count: int
) -> Lines:
    """A tile in float32, with zeros up to a whole strip."""
    space, channels, stored = task.space, width.channels, Lines(side.data, side.line_bytes, places)
    if side.format == FLOAT and side.float_type == FLOAT32 and channels % STRIP == 0:
        return stored
    lines, stride = space + plan.at.lines, width.stride
    if side.format == FLOAT:
        for entry in range(count):
            read_floats(lines + entry * stride, _line(stored, entry), side.float_type, channels)
    else:
        own, scale_bytes = side_at(space + at.side), 1
        if side.format == MIN_MAX:
            scale_bytes = 2 * (channels // side.group_size) * size_of(side.float_type)
        v.copy(space + at.side, v.address_of(side), _SIDE)
        own.data, own.scales = space + at.gathered, space + at.gathered + TILE * stride
        gather(own.data, side.data, side.line_bytes, places, count)
        gather(own.scales, side.scales, scale_bytes, places, count)
        read_coded_lines(space, plan, width, own, task.head, np.int64(0), count)
    for lane in range(channels // LANES * LANES, (channels + STRIP - 1) // STRIP * STRIP, LANES):
        for entry in range(count):
            place = lines + entry * stride + 4 * lane
            v.store(place, v.where(v.lane_numbers() < channels - lane, v.load(place), 0))
    in_order = space + at.in_order
    for lane in range(0, TILE, LANES):
        numbers = v.lane_numbers() + lane
        v.store(in_order + 4 * lane, v.where(numbers < count, numbers, count - 1))
    return Lines(lines, stride, in_order)


@compiled
def multiply_keys(plan: Any, at: Any, task: Any, keys: Lines, count: int, ahead: Lines) -> None:
    """The products of each of the task's queries, in its line of `logits`."""
    lanes, size, quarter = task.space + at.lanes, 4 * plan.key.channels, (count + 3) // 4
    queries, query_stride = task.space + plan.at.queries, plan.key.stride
    logits, sharers = task.space + at.logits, task.queries
    for index in range(sharers):
        query, turn = queries + index * query_stride, index
        for entry in range(quarter):
            if entry == turn:  # the queries take turns to fetch
                _fetch(ahead, entry, quarter, size)
                turn += sharers
            a, b, c, d = _four_lines(keys, entry, quarter)
            first = second = third = fourth = v.filled(0)
            strip = 0
            while strip < size:
                for offset in range(0, _STRIP, _VECTOR):
                    place = strip + offset
                    factor = v.load(query + place)
                    first = first + factor * v.load(a + place)
                    second = second + factor * v.load(b + place)
                    third = third + factor * v.load(c + place)
                    fourth = fourth + factor * v.load(d + place)
                strip += _STRIP
            v.store(lanes + entry * _VECTOR, first)
            v.store(lanes + (entry + quarter) * _VECTOR, second)
            v.store(lanes + (entry + 2 * quarter) * _VECTOR, third)
            v.store(lanes + (entry + 3 * quarter) * _VECTOR, fourth)
        for entry in range(0, count, LANES):
            v.store(logits + 4 * (TILE * index + entry), v.totals(lanes + entry * _VECTOR))


@compiled
def add_values(plan: Any, at: Any, task: Any, values: Lines, count: int, ahead: Lines) -> None:
    """To each query's own partial, with the weights in its line of `logits`."""
    quarter, size, sharers = (count + 3) // 4, 4 * plan.key.channels, task.queries
    for index in range(sharers):
        partial = task.space + at.own_partials + index * plan.slot_size
        weights, turn = task.space + at.logits + 4 * TILE * index, index
        for strip in range(0, 4 * plan.value.channels, _STRIP):
            total = v.load_strip(partial + strip)
            for entry in range(quarter):
                if entry == turn:
                    _fetch(ahead, entry, quarter, size)
                    turn += sharers
                a, b, c, d = _four_lines(values, entry, quarter)
                weight, step = weights + 4 * entry, 4 * quarter
                part = v.load_strip(a + strip) * v.float_at(weight)
                part = part + v.load_strip(b + strip) * v.float_at(weight + step)
                part = part + v.load_strip(c + strip) * v.float_at(weight + 2 * step)
                total = total + (part + v.load_strip(d + strip) * v.float_at(weight + 3 * step))
            v.store(partial + strip, total)


@compiled
def _four_lines(lines: Lines, entry: int, quarter: int) -> tuple[int, int, int, int]:
    """One from each quarter of a tile. Memory serves four distant runs sooner than one by one."""
    first, second = _line(lines, entry), _line(lines, entry + quarter)
    return first, second, _line(lines, entry + 2 * quarter), _line(lines, entry + 3 * quarter)


@inlined
def _fetch(lines: Lines, entry: int, quarter: int, most_bytes: int) -> None:
    a, b, c, d = _four_lines(lines, entry, quarter)
    place, size = 0, min(most_bytes, lines.stride)
    while place < size:
        v.prefetch_near(a + place)
        v.prefetch_near(b + place)
        v.prefetch_near(c + place)
        v.prefetch_near(d + place)
        place += _VECTOR

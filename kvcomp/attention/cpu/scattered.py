"""Products with a tile of keys or values that lie anywhere in a segment, for `selected_kernel.py`.

Few queries read each entry, so nothing is transposed, and plain float32 is read in place. Each
product fetches the entries `ahead` into the cache, at the pace that it reads its own.
"""

from typing import Any, NamedTuple

import numpy as np

from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.codings import read_coded_lines, read_floats, size_of
from kvcomp.attention.cpu.records import FLOAT, FLOAT32, MIN_MAX, SIDE, TILE
from kvcomp.attention.cpu.vectors import LANES, STRIP, compiled

side_at = v.viewer(SIDE)
_SIDE, _VECTOR = SIDE.itemsize, 4 * LANES  # bytes


class Lines(NamedTuple):
    """Some keys or values, each at `data + stride * place`."""

    data: int
    stride: int
    places: int  # the address of int32 numbers


@compiled
def _line(lines: Lines, entry: int) -> int:
    return lines.data + lines.stride * v.int32_at(lines.places + 4 * entry)


@compiled
def gather(target: int, source: int, size: int, places: int, count: int) -> None:
    """Copy the lines at these places, of `size` bytes each. Neighbours are copied together."""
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
    """A tile in float32, with zeros up to a whole vector."""
    space, channels, stored = task.space, width.channels, Lines(side.data, side.line_bytes, places)
    if side.format == FLOAT and side.float_type == FLOAT32 and channels % STRIP == 0:
        return stored
    lines = space + plan.at.lines
    if side.format == FLOAT:
        for entry in range(count):
            read_floats(
                lines + entry * width.stride, _line(stored, entry), side.float_type, channels
            )
        return Lines(lines, width.stride, space + at.in_order)

    own = side_at(space + at.side)
    v.copy(space + at.side, v.address_of(side), _SIDE)
    own.data, own.scales = space + at.gathered, space + at.gathered + TILE * width.stride
    scales = (
        2 * (channels // side.group_size) * size_of(side.float_type)
        if side.format == MIN_MAX
        else 1
    )
    gather(own.data, side.data, side.line_bytes, places, count)
    gather(own.scales, side.scales, scales, places, count)
    read_coded_lines(space, plan, width, own, task.head, np.int64(0), count)
    whole = channels // LANES * LANES
    if whole < channels:
        for entry in range(count):
            last = lines + entry * width.stride + 4 * whole
            v.store(last, v.where(v.lane_numbers() < channels - whole, v.load(last), 0))
    return Lines(lines, width.stride, space + at.in_order)


@compiled
def multiply_keys(plan: Any, at: Any, task: Any, keys: Lines, count: int, ahead: Lines) -> None:
    """The products of each of the task's queries, in its line of `logits`.

    Both kinds of lines must have places up to a multiple of four.
    """
    lanes, size, fetched = task.space + at.lanes, 4 * plan.key.channels, ahead.stride
    for index in range(task.queries):
        query = task.space + plan.at.queries + index * plan.key.stride
        for entry in range(0, count, 4):
            a, b = _line(keys, entry), _line(keys, entry + 1)
            c, d = _line(keys, entry + 2), _line(keys, entry + 3)
            for later in range(entry, entry + 4):
                _fetch(_line(ahead, later), min(size, fetched))
            first = second = third = fourth = v.filled(0)
            for place in range(0, size, _VECTOR):
                factor = v.load(query + place)
                first = first + factor * v.load(a + place)
                second = second + factor * v.load(b + place)
                third = third + factor * v.load(c + place)
                fourth = fourth + factor * v.load(d + place)
            v.store(lanes + entry * _VECTOR, first)
            v.store(lanes + (entry + 1) * _VECTOR, second)
            v.store(lanes + (entry + 2) * _VECTOR, third)
            v.store(lanes + (entry + 3) * _VECTOR, fourth)
        logits, fetched = task.space + at.logits + 4 * TILE * index, 0
        for entry in range(0, count, LANES):
            v.store(logits + 4 * entry, v.totals(lanes + entry * _VECTOR))


@compiled
def _fetch(line: int, size: int) -> None:
    for place in range(line, line + size, _VECTOR):
        v.prefetch(place)


@compiled
def add_values(plan: Any, at: Any, task: Any, values: Lines, count: int, ahead: Lines) -> None:
    """To each query's own partial, with the weights in its line of `logits`."""
    fetched = ahead.stride
    for index in range(task.queries):
        partial = task.space + at.own_partials + index * plan.slot_size
        weights = task.space + at.logits + 4 * TILE * index
        for place in range(0, 4 * plan.value.channels, 4 * STRIP):
            total = v.load_strip(partial + place)
            for entry in range(count):
                if place < fetched:
                    _fetch(_line(ahead, entry) + place, min(4 * STRIP, fetched - place))
                weight = v.float_at(weights + 4 * entry)
                total = total + v.load_strip(_line(values, entry) + place) * weight
            v.store(partial + place, total)
        fetched = 0

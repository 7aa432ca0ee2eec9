"""How the CPU kernels read a tile of stored keys or values, as lines of float32 numbers.

A line is filled up to a whole vector. What stands beyond its last channel is never used.
"""

import math
from typing import Any

import numpy as np

from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.records import (
    ASKER,
    BFLOAT16,
    FLOAT32,
    MIN_MAX,
    MOST_LEVELS,
    QUERY_BLOCK,
    ROTATED,
)
from kvcomp.attention.cpu.vectors import LANES, add_product, compiled, exp, fill_zeros

asker_at = v.viewer(ASKER)
_ASKER, _VECTOR = ASKER.itemsize, 4 * LANES  # bytes


@compiled
def size_of(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


@compiled
def read_floats(target: int, source: int, dtype: int, count: int) -> None:
    for first in range(0, count, LANES):
        if dtype == FLOAT32:
            bits = v.load_32_bits(source + 4 * first, count - first)
        else:
            half = v.load_16_bits(source + 2 * first, count - first)
            bits = half << 16 if dtype == BFLOAT16 else _widened_float16(half)
        v.store(target + 4 * first, bits)


@compiled
def _widened_float16(half: Any) -> Any:
    """By hand, as LLVM's own conversion calls a missing library on processors without one."""
    size = half & 0x7FFF
    normal = (size << 13) + (112 << 23)
    subnormal = v.bits_of(v.to_floats(size) * 2.0**-24)
    bits = v.where(size < 0x7C00, v.where(size < 0x400, subnormal, normal), normal | 0x7F800000)
    return bits | ((half & 0x8000) << 16)


@compiled
def read_float_lines(
    target: int, width: Any, source: int, stride: int, dtype: int, count: int
) -> None:
    channels, line = width.channels, width.stride
    if stride == channels * size_of(dtype) and line == 4 * channels:
        read_floats(target, source, dtype, count * channels)
        return
    for entry in range(count):
        read_floats(target + entry * line, source + entry * stride, dtype, channels)


@compiled
def read_coded_lines(
    space: int, plan: Any, width: Any, side: Any, head: int, first: int, count: int
) -> None:
    """Into the thread's `lines`. Rotated entries stay rotated."""
    lines, codes, scales = space + plan.at.lines, space + plan.at.codes, space + plan.at.scales
    _unpack(codes, width, side.data + first * side.line_bytes, side.line_bytes, side.bits, count)
    if side.format == MIN_MAX:
        each = 2 * (width.channels // side.group_size)
        source = side.scales + first * each * size_of(side.float_type)
        read_floats(scales, source, side.float_type, count * each)
        _scale_min_max(lines, codes, scales, width, side.group_size, side.bits, count)
    else:
        gain_range = side.gain_range + 8 * head
        low, step = v.float_at(gain_range), v.float_at(gain_range + 4)
        for entry in range(0, count, LANES):
            steps = v.to_floats(v.load_8_bits(side.scales + first + entry, count - entry))
            v.store(scales + 4 * entry, exp((low + steps * step) * math.log(2)))
        levels = plan.levels + 4 * MOST_LEVELS * side.bits
        _scale_levels(lines, codes, scales, width, levels, side.bits, count)


@compiled
def _unpack(target: int, width: Any, source: int, stride: int, bits: int, count: int) -> None:
    """Join the bit planes into an int32 code for each channel. A line has a vector to spare."""
    channels, line, end = width.channels, width.stride + 4 * LANES, source + count * stride
    joined = 0  # bits so far
    for plane_bits in (8, 4, 2, 1):
        if not bits & plane_bits:
            continue
        size, mask = (channels * plane_bits + 7) // 8, (1 << plane_bits) - 1
        for start in range(0, channels, size):  # the channels that lie at one shift
            shift, here = start // size * plane_bits, min(size, channels - start)
            for byte in range(0, here, LANES):
                masks = v.where(v.lane_numbers() < here - byte, v.filled_ints(mask), 0)
                read, place = source + byte, target + 4 * (start + byte)
                for _ in range(count):
                    codes = (v.load_8_bits(read, end - read) >> shift) & masks
                    v.store(place, (codes << joined) | v.load_ints(place) if joined else codes)
                    read, place = read + stride, place + line
        source, joined = source + size, joined + plane_bits


@compiled
def _scale_min_max(
    target: int, codes: int, scales: int, width: Any, group: int, bits: int, count: int
) -> None:
    channels, line, per_code = width.channels, width.stride, np.float32(1 / ((1 << bits) - 1))
    for _ in range(count):
        for start in range(0, channels, group):
            low = v.float_at(scales)
            step = (v.float_at(scales + 4) - low) * per_code
            for place in range(4 * start, 4 * (start + group), 4 * LANES):
                v.store(target + place, low + v.to_floats(v.load_ints(codes + place)) * step)
            scales += 8
        target, codes = target + line, codes + line + 4 * LANES


@compiled
def _scale_levels(
    target: int, codes: int, gains: int, width: Any, levels: int, bits: int, count: int
) -> None:
    channels, line, first_levels = width.channels, width.stride, v.load(levels)
    for entry in range(count):
        gain = v.float_at(gains + 4 * entry)
        for place in range(0, 4 * channels, 4 * LANES):
            own = v.load_ints(codes + place)  # masked below, as lanes past the end hold anything
            if 1 << bits <= LANES:
                v.store(target + place, v.pick(first_levels, own & (LANES - 1)) * gain)
            else:
                v.store(target + place, v.look_up(levels, own & (MOST_LEVELS - 1)) * gain)
        target, codes = target + line, codes + line + 4 * LANES


# A codec's rotation, balance and mean are applied to queries and outputs, and not to entries.


@compiled
def is_transformed(side: Any) -> bool:
    return side.format == ROTATED or side.mean != 0


@compiled
def transform_queries(plan: Any, side: Any, head: int, space: int, count: int) -> None:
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
def transform_back(plan: Any, side: Any, head: int, space: int, partials: int, count: int) -> None:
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

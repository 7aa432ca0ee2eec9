"""The arithmetic of the CPU kernel, on float32 vectors. A NaN that goes in comes out."""

import math
from typing import Any

from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.vectors import STRIP, compiled

# Adding this leaves a number's nearest integer, plus the exponent's bias, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_2_HIGH = 0.693359375  # few bits, so that multiples of it are exact
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH


@compiled
def exp(x: Any) -> Any:
    """Within 3e-7 of the result, up to x = 88. It is 0 before subnormals, which are slow."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    halvings = _ROUNDER - rounded
    rest = x + halvings * _LOG_2_HIGH + halvings * _LOG_2_LOW
    series = rest * (1 / 720) + 1 / 120
    series = (((series * rest + 1 / 24) * rest + 1 / 6) * rest + 0.5) * rest + 1
    return v.where(x < -87, 0, (series * rest + 1) * v.from_bits(v.bits_of(rounded) << 23))


@compiled
def tanh(x: Any) -> Any:
    size, square = v.where(x < 0, 0 - x, x), x * x
    decay = exp(size * -2)
    far = (1 - decay) / (1 + decay)
    near = x * (1 + square * (square * (2 / 15) - 1 / 3))  # where `1 - decay` loses its digits
    return v.where(size < 0.1, near, v.where(x < 0, 0 - far, far))


@compiled
def fill_zeros(target: int, size: int) -> None:
    for place in range(target, target + size, 4 * v.LANES):
        v.store(place, v.filled(0))


@compiled
def add_product(
    target: int,
    target_stride: int,
    left: int,
    left_stride: int,
    right: int,
    right_stride: int,
    depth: int,
    columns: int,
    ahead: int,
    ahead_end: int,
) -> None:
    """`target[4, columns] += left[4, depth] @ right[depth, columns]`, in whole strips of columns.

    Meanwhile the bytes from `ahead` to `ahead_end` are fetched, at the pace that `right` is read.
    """
    for place in range(0, 4 * columns, 4 * STRIP):
        own, line = target + place, right + place
        first, second = v.load_strip(own), v.load_strip(own + target_stride)
        third, fourth = v.load_strip(own + 2 * target_stride), v.load_strip(own + 3 * target_stride)
        for factor in range(left, left + 4 * depth, 4):
            if ahead < ahead_end:
                for offset in range(0, 4 * STRIP, 64):
                    v.prefetch(ahead + offset)
                ahead += 4 * STRIP
            strip = v.load_strip(line)
            first = first + strip * v.float_at(factor)
            second = second + strip * v.float_at(factor + left_stride)
            third = third + strip * v.float_at(factor + 2 * left_stride)
            fourth = fourth + strip * v.float_at(factor + 3 * left_stride)
            line += right_stride
        v.store(own, first)
        v.store(own + target_stride, second)
        v.store(own + 2 * target_stride, third)
        v.store(own + 3 * target_stride, fourth)

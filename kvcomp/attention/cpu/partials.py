"""The running softmax of the CPU kernels.

A query's *partial* is its result over some entries, in float32 numbers: a line with the weighted
sum of values, a vector whose lanes add up to the sum of weights, and the largest logit.
"""

import math
from typing import Any

import numpy as np

from kvcomp.attention.cpu import vectors as v
from kvcomp.attention.cpu.records import QUERY_BLOCK
from kvcomp.attention.cpu.vectors import LANES, compiled, exp, fill_zeros

_VECTOR = 4 * LANES  # bytes
_LOWEST = float(np.finfo(np.float32).min)  # the largest logit so far, before any; -inf gives NaN


@compiled
def in_whole_blocks(queries: int) -> int:
    return (queries + QUERY_BLOCK - 1) // QUERY_BLOCK * QUERY_BLOCK


@compiled
def clear_partial(plan: Any, partial: int) -> None:
    fill_zeros(partial, plan.value.stride + _VECTOR)
    v.store(partial + plan.value.stride + _VECTOR, np.float32(_LOWEST))


@compiled
def clear_partials(plan: Any, partials: int, queries: int) -> None:
    for slot in range(in_whole_blocks(queries)):
        clear_partial(plan, partials + slot * plan.slot_size)


@compiled
def add_weights(plan: Any, partial: int, logits: int, count: int, top: float) -> None:
    """Turn whole vectors of logits, the largest of which is `top`, into weights in place.

    The caller then adds the values to the partial, with these weights.
    """
    sums = partial + plan.value.stride
    before = v.float_at(sums + _VECTOR)
    if top > before:
        shrink = exp(v.filled(before - top))
        for place in range(partial, sums + _VECTOR, _VECTOR):
            v.store(place, v.load(place) * shrink)
        v.store(sums + _VECTOR, top)
    total, top = v.load(sums), v.float_at(sums + _VECTOR)
    for place in range(logits, logits + 4 * count, _VECTOR):
        weights = exp(v.load(place) - top)
        v.store(place, weights)
        total = total + weights
    v.store(sums, total)


@compiled
def add_partial(plan: Any, target: int, source: int) -> None:
    sums = plan.value.stride
    held, new = v.float_at(target + sums + _VECTOR), v.float_at(source + sums + _VECTOR)
    top = max(held, new)
    held_share, new_share = exp(v.filled(held - top)), exp(v.filled(new - top))
    for place in range(0, sums + _VECTOR, _VECTOR):
        joined = v.load(target + place) * held_share + v.load(source + place) * new_share
        v.store(target + place, joined)
    v.store(target + sums + _VECTOR, top)


@compiled
def write_average(plan: Any, target: int, partial: int, sinks: int, query_head: int) -> None:
    """The query's output, or zeros if it has read nothing."""
    sums, channels = partial + plan.value.stride, plan.value.channels
    weight, whole = v.total(v.load(sums)), channels // LANES * LANES
    if sinks:
        sink = v.float_at(sinks + 4 * query_head)
        weight += np.float32(math.exp(sink - v.float_at(sums + _VECTOR)))
    if weight == 0:
        weight = np.float32(1)
    for place in range(0, 4 * whole, _VECTOR):
        v.store(target + place, v.load(partial + place) / weight)
    for place in range(4 * whole, 4 * channels, 4):
        v.store(target + place, v.float_at(partial + place) / weight)

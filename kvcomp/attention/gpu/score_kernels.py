"""The Triton kernels behind `fused_scores.py`.

There are `count` queries in each query head, the first at `first_position`, and `length` slots in
each KV head. `bias`, `sinks`, `query_weights`, `softcap` and `window` may be None. A `CHUNKED`
window is a part of the sliding one of its size, so the same tiles can be skipped.
"""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import triton
import triton.language as tl

# Triton would otherwise compile again whenever one of these is 1, or a multiple of 16.
_SIZES = ["position_head_stride", "count", "length", "first_position"]


@triton.jit
def _vectors(starts, present, SIZE: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr):
    """The vectors that begin at the addresses `starts`, padded with zeros to `WIDTH`."""
    channel = tl.arange(0, WIDTH)[None, :]
    vectors = tl.load(starts[:, None] + channel, present[:, None] & (channel < SIZE), 0)
    if UPCAST:
        vectors = vectors.to(tl.float32)
    return vectors


@triton.jit
def _logits(left, right, scale, softcap):
    logits = tl.dot(left, tl.trans(right)) * scale
    if softcap is not None:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # softcap * tanh
    return logits


@triton.jit
def _visible(asking, held, window, CHUNKED: tl.constexpr):
    visible = (held >= 0) & (held <= asking)
    if window is not None:
        visible &= held >= asking - (asking % window if CHUNKED else window - 1)
    return visible


@triton.jit
def _first_slot_from(position, positions, low, high):
    """The first slot from `low` on that holds this position or a later one, or else `high`."""
    while low < high:
        middle = (low + high) // 2
        earlier = tl.load(positions + middle) < position
        low, high = tl.where(earlier, middle + 1, low), tl.where(earlier, high, middle)
    return low


@triton.jit(do_not_specialize=[*_SIZES, "split_size"])
def query_lse(
    queries, keys, positions, bias, sinks, lses, split_size,
    query_head_stride, query_group_stride, query_stride, key_head_stride, key_stride,
    position_head_stride, count, length, first_position, scale, softcap, window,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CHUNKED: tl.constexpr,
):  # fmt: skip
    """`lses` `[splits, H, G, Q]`, for a tile of one KV head's queries and a split of keys."""
    head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    number = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    live = number < count * GROUP
    token, member = tl.minimum(number // GROUP, count - 1), number % GROUP
    asking = first_position + token
    queries += head * query_head_stride + member.to(tl.int64) * query_group_stride
    query = _vectors(queries + token.to(tl.int64) * query_stride, live, SIZE, WIDTH, UPCAST)
    keys += head * key_head_stride
    positions += head * position_head_stride

    # Only the slots that some query of the tile sees are read.
    start = split * split_size
    stop = tl.minimum(start + split_size, length)
    stop = _first_slot_from(tl.max(asking) + 1, positions, start, stop)
    if window is not None:
        start = _first_slot_from(tl.min(asking) - window + 1, positions, start, stop)

    # `top` is each query's highest logit so far, and `total` its sum of weights relative to that.
    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(start, stop, KEYS):
        slot = first + tl.arange(0, KEYS)
        inside = slot < stop
        held = tl.load(positions + slot, inside, -1).to(tl.int32)
        key = _vectors(keys + slot.to(tl.int64) * key_stride, inside, SIZE, WIDTH, UPCAST)
        logits = _logits(query, key, scale, softcap)
        if bias is not None:
            logits += tl.load(bias + head * length + slot, inside, 0)[None, :]
        visible = _visible(asking[:, None], held[None, :], window, CHUNKED)
        logits = tl.where(visible, logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top[:, None]), 1)
        top = new_top

    query_head = head * GROUP + member
    if sinks is not None:  # one more logit, which the first split counts
        sink = tl.where(split == 0, tl.load(sinks + query_head), float("-inf"))
        new_top = tl.maximum(top, sink)
        top, total = new_top, total * tl.exp(top - new_top) + tl.exp(sink - new_top)
    place = (split * tl.num_programs(1) * GROUP + query_head) * count + token
    tl.store(lses + place, top + tl.log(total), live)


@triton.jit(do_not_specialize=_SIZES)
def key_scores(
    queries, keys, positions, bias, lses, query_weights, result,
    query_head_stride, query_group_stride, query_stride, key_head_stride, key_stride,
    position_head_stride, count, length, first_position, scale, softcap, window,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CHUNKED: tl.constexpr, PEAKS: tl.constexpr,
):  # fmt: skip
    """`result` `[H, G, T]`, for a tile of keys and one query head, from `lses` `[H, G, Q]`."""
    # The programs of one tile of keys are neighbours, so that they find it in the GPU's cache.
    tile, member = tl.program_id(0) // GROUP, (tl.program_id(0) % GROUP).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    slot = tile * KEYS + tl.arange(0, KEYS)
    inside = slot < length
    held = tl.load(positions + head * position_head_stride + slot, inside, -1).to(tl.int32)
    keys += head * key_head_stride
    key = _vectors(keys + slot.to(tl.int64) * key_stride, inside, SIZE, WIDTH, UPCAST)
    if bias is not None:
        own_bias = tl.load(bias + head * length + slot, inside, 0)
    queries += head * query_head_stride + member * query_group_stride
    lses += (head * GROUP + member) * count

    # Only the queries that see some key of the tile are read.
    start = tl.maximum(tl.min(tl.where(held >= 0, held - first_position, count)), 0)
    stop = count
    if window is not None:
        stop = tl.minimum(tl.max(held) + window - first_position, count)

    score = tl.zeros([KEYS], tl.float32)
    for first in range(start, stop, QUERIES):
        token = first + tl.arange(0, QUERIES)
        live = token < stop
        query = _vectors(queries + token.to(tl.int64) * query_stride, live, SIZE, WIDTH, UPCAST)
        lse = tl.load(lses + token, live, float("-inf"))[None, :]
        logits = _logits(key, query, scale, softcap)
        if bias is not None:
            logits += own_bias[:, None]
        visible = _visible(first_position + token[None, :], held[:, None], window, CHUNKED)
        weights = tl.where(visible & (lse > float("-inf")), tl.exp(logits - lse), 0)
        if query_weights is not None:
            weights *= tl.load(query_weights + token, live, 0)[None, :]
        if PEAKS:
            score = tl.maximum(score, tl.max(weights, 1))
        else:
            score += tl.sum(weights, 1)
    tl.store(result + (head * GROUP + member) * length + slot, score, inside)

"""The Triton kernels behind `gather.py`.

A program serves one KV head and a tile of queries. It walks over keys with a running softmax:
`top` is each query's highest logit so far, `total` its sum of weights relative to that, and
`weighted` its sum of weighted values. Queries and the output are `[B, Q, H, G, D]`.
"""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import triton
import triton.language as tl


@triton.jit
def _add_keys(
    query, keys, values, visible, top, total, weighted, scale, softcap, CAPPED: tl.constexpr
):
    logits = tl.dot(query, tl.trans(keys)) * scale
    if CAPPED:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # softcap * tanh
    logits = tl.where(visible, logits, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits, 1))
    fading, weights = tl.exp(top - new_top), tl.exp(logits - new_top[:, None])
    weighted = weighted * fading[:, None] + tl.dot(weights.to(values.dtype), values)
    return new_top, total * fading + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["layer", "layers", "splits", "split_size", "count", "parts"])
def over_segments(
    queries, query_positions, tiles, reader_rows, addresses, partials, log_sums,
    layer, layers, splits, split_size, count, parts, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
    WINDOWED: tl.constexpr, CAPPED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """One split of one head of a segment, for a tile of the queries of all rows that read it."""
    tile, head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_reader, readers = tl.load(tile), tl.load(tile + 1)
    segment = addresses + (first_reader * layers + layer) * 5
    indptr = tl.load(segment + 3).to(tl.pointer_type(tl.int32))
    start = tl.load(indptr + head) + split * split_size
    stop = tl.minimum(start + split_size, tl.load(indptr + head + 1))
    if start < stop:
        keys = tl.multiple_of(tl.load(segment).to(tl.pointer_type(queries.dtype.element_ty)), 16)
        values = tl.load(segment + 1).to(tl.pointer_type(queries.dtype.element_ty))
        values = tl.multiple_of(values, 16)
        positions = tl.load(segment + 2).to(tl.pointer_type(tl.int32))

        number = tl.load(tile + 2) + tl.arange(0, QUERIES)
        live = number < readers * count * GROUP
        reader = first_reader + number // (count * GROUP)
        token = tl.load(reader_rows + reader, live, 0) * count + number // GROUP % count
        slot = (token * HEADS + head) * GROUP + number % GROUP
        channel = tl.arange(0, WIDTH)[None, :]
        query = tl.load(
            queries + slot[:, None] * SIZE + channel, live[:, None] & (channel < SIZE), 0
        )
        if WINDOWED:
            oldest = tl.load(query_positions + token) - window + 1
        if MASKED:
            mask_address = tl.load(addresses + (reader * layers + layer) * 5 + 4, live, 0)
            keep_mask = mask_address.to(tl.pointer_type(tl.int8))

        top = tl.full([QUERIES], -1e30, tl.float32)
        total, weighted = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
        for first in range(start, stop, KEYS):
            entry = first + tl.arange(0, KEYS)
            inside = entry < stop
            place = entry[:, None].to(tl.int64) * SIZE + channel
            present = inside[:, None] & (channel < SIZE)
            visible = live[:, None] & inside[None, :]
            if WINDOWED:
                visible &= tl.load(positions + entry, inside, 0)[None, :] >= oldest[:, None]
            if MASKED:
                has_mask = visible & (mask_address != 0)[:, None]
                visible &= tl.load(keep_mask[:, None] + entry[None, :], has_mask, 1) != 0
            top, total, weighted = _add_keys(
                query, tl.load(keys + place, present, 0), tl.load(values + place, present, 0),
                visible, top, total, weighted, scale, softcap, CAPPED,
            )  # fmt: skip

        part = slot * parts + tl.load(tile + 3) * splits + split
        tl.store(log_sums + part, top + tl.log(total), live)
        result = weighted / tl.maximum(total, 1e-30)[:, None]
        tl.store(
            partials + part[:, None] * SIZE + channel, result, live[:, None] & (channel < SIZE)
        )


@triton.jit(do_not_specialize=["tail_length", "count", "parts"])
def over_tails_and_merge(
    queries, query_positions, keys, values, tail_positions, partials, log_sums, sinks, output,
    tail_length, key_row, key_head, key_token, value_row, value_head, value_token,
    count, parts, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WINDOWED: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """A tile of one row's queries over its tail, joined with its segments' results and sinks."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    number = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    live = number < count * GROUP
    token = row * count + number // GROUP
    slot = (token * HEADS + head) * GROUP + number % GROUP
    channel = tl.arange(0, WIDTH)[None, :]
    own = live[:, None] & (channel < SIZE)
    query = tl.load(queries + slot[:, None] * SIZE + channel, own, 0)
    asking = tl.load(query_positions + token, live, -1)[:, None]
    keys += row * key_row + head * key_head
    values += row * value_row + head * value_head

    top = tl.full([QUERIES], -1e30, tl.float32)
    total, weighted = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    for first in range(0, tail_length, KEYS):
        column = first + tl.arange(0, KEYS)
        held = tl.load(tail_positions + row * tail_length + column, column < tail_length, -1)
        present = (held >= 0)[:, None] & (channel < SIZE)
        visible = (held[None, :] >= 0) & (held[None, :] <= asking)
        if WINDOWED:
            visible &= held[None, :] > asking - window
        top, total, weighted = _add_keys(
            query,
            tl.load(keys + column[:, None].to(tl.int64) * key_token + channel, present, 0),
            tl.load(values + column[:, None].to(tl.int64) * value_token + channel, present, 0),
            visible, top, total, weighted, scale, softcap, CAPPED,
        )  # fmt: skip

    # A segment's result counts as one more key, whose logit is its log-sum.
    for part in range(parts):
        place = slot * parts + part
        log_sum = tl.load(log_sums + place, live, float("-inf"))
        written = own & (log_sum != float("-inf"))[:, None]
        partial = tl.load(partials + place[:, None] * SIZE + channel, written, 0)
        new_top = tl.maximum(top, log_sum)
        fading, weight = tl.exp(top - new_top), tl.exp(log_sum - new_top)
        weighted = weighted * fading[:, None] + partial * weight[:, None]
        top, total = new_top, total * fading + weight
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head * GROUP + number % GROUP).to(tl.float32) - top)
    result = weighted / tl.maximum(total, 1e-30)[:, None]
    tl.store(output + slot[:, None] * SIZE + channel, result.to(output.dtype.element_ty), own)

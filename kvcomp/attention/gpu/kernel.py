"""The Triton kernels behind `ragged.py`. `tables.py` makes the tables that they read.

`read_pieces` attends over one piece of a segment or a tail in each program, and `merge_parts`
joins the results. A program walks over keys with a running softmax: `top` is each query's highest
logit so far, `total` its sum of weights relative to that, and `weighted` its sum of weighted
values. Queries and the output are `[B, Q, H, G, D]`. What depends on how a segment's keys and
values are stored is in `codings.py`.
"""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import math

import triton
import triton.language as tl

from kvcomp.attention import plan
from kvcomp.attention.gpu import tables
from kvcomp.attention.gpu.codings import (
    add_values,
    load_entries,
    locate,
    no_values,
    prepare_queries,
    products,
    store_output,
)
from kvcomp.attention.gpu.primitives import (
    constants,
    dot,
    float_pointer,
    load_lines,
    pointer,
    store_lines,
)
from kvcomp.cache import addresses
from kvcomp.cache.addresses import FIELD_COUNT, Field

ENTRIES, INDPTR, KEYS, VALUES, BIAS = constants(Field, "ENTRIES INDPTR KEYS VALUES BIAS")
POSITIONS, POSITION_BYTES, STORAGE = constants(Field, "POSITIONS POSITION_BYTES STORAGE")
FIELDS, PIECE_FIELDS = tl.constexpr(int(FIELD_COUNT)), tl.constexpr(len(tables.PIECE_FIELDS))
_PIECE = {name: place for place, name in enumerate(tables.PIECE_FIELDS)}
FIRST_SHARER, SHARERS, FIRST_QUERY = constants(_PIECE, "first_sharer sharers first_query")
SEGMENT, SPLIT, SPLITS, PART = constants(_PIECE, "segment split splits part")
SHORTEST_SPLIT = tl.constexpr(plan.SHORTEST_SPLIT)
HIDDEN = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(math.log2(math.e))

# These read the digits of a storage while the kernel is compiled.
key_coding = triton.constexpr_function(addresses.key_coding)
value_coding = triton.constexpr_function(addresses.value_coding)
bias_type = triton.constexpr_function(addresses.bias_type)
is_masked = triton.constexpr_function(addresses.is_masked)


@triton.jit(
    do_not_specialize=[
        "layer", "layers", "rows", "count", "tail_length", "tail_lead", "tail_splits", "window",
    ],
    do_not_specialize_on_alignment=["query_positions", "tail_positions"],
)  # fmt: skip
def read_pieces(
    queries, query_positions, tail_keys, tail_values, tail_positions, partials, lses,
    pieces, sharers, segments, keep_masks, levels, key_rotation, value_rotation,
    key_row, key_head, key_token, value_row, value_head, value_token,
    layer, layers, rows, count, tail_length, tail_lead, tail_splits, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
    WINDOWED: tl.constexpr, CHUNKED: tl.constexpr, CAPPED: tl.constexpr, ABSORBED: tl.constexpr,
    UPCAST: tl.constexpr, STORAGES: tl.constexpr, SEGMENT_STEPS: tl.constexpr,
):  # fmt: skip
    """The first programs take the splits of the tails, and the others the plan's pieces.

    A width is a size rounded up to a power of two, and `STEP` keys of a tail are read at once.
    `SEGMENT_STEPS` has that number for each of the `STORAGES`. An `ABSORBED` query is as long as a
    key and a value together, and is multiplied with both.
    """
    program, head = tl.program_id(0), tl.program_id(1)
    per_row = count * GROUP
    tail_tiles = tl.cdiv(per_row, QUERIES)
    tail_programs = rows * tail_splits * tail_tiles
    if program < tail_programs:
        tail_part = program // tail_tiles
        _over_tail(
            queries, query_positions, tail_positions, partials, lses,
            tail_keys + (tail_part // tail_splits).to(tl.int64) * key_row
            + head.to(tl.int64) * key_head,
            tail_values + (tail_part // tail_splits).to(tl.int64) * value_row
            + head.to(tl.int64) * value_head,
            key_token, value_token, tail_part, program % tail_tiles * QUERIES, head, count,
            tail_length, tail_lead, tail_splits, scale, softcap, window,
            HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, QUERIES, STEP,
            WINDOWED, CHUNKED, CAPPED, ABSORBED, UPCAST,
        )  # fmt: skip
    elif tl.load(pieces + (program - tail_programs) * PIECE_FIELDS + SHARERS) > 0:  # else spare
        piece = pieces + (program - tail_programs) * PIECE_FIELDS
        number = tl.load(piece + FIRST_QUERY) + tl.arange(0, QUERIES)
        live = number < tl.load(piece + SHARERS) * per_row
        sharer = tl.load(piece + FIRST_SHARER) + number // per_row
        row = tl.load(sharers + 2 * sharer, live, 0)
        part = rows * tail_splits + tl.load(sharers + 2 * sharer + 1, live, 0)
        place = _place(part + tl.load(piece + PART), number % per_row, head, count, HEADS, GROUP)

        segment = segments + (tl.load(piece + SEGMENT) * layers + layer) * FIELDS
        exists = tl.load(segment + ENTRIES) > 0  # other layers may have more segments than this
        indptr = pointer(segment + INDPTR, tl.int32) + head
        start, stop = _split(
            tl.load(indptr, exists, 0), tl.load(indptr + 1, exists, 0),
            tl.load(piece + SPLIT), tl.load(piece + SPLITS),
        )  # fmt: skip
        if start < stop:
            storage = tl.load(segment + STORAGE)
            for i in tl.static_range(len(STORAGES)):
                if storage == STORAGES[i]:
                    _over_segment(
                        queries, query_positions, partials, lses, segment,
                        keep_masks + sharer * layers + layer, levels, key_rotation, value_rotation,
                        row, number % per_row, live, place, head, start, stop,
                        count, scale, softcap, window,
                        HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, QUERIES,
                        SEGMENT_STEPS[i], WINDOWED, CHUNKED, CAPPED, ABSORBED, UPCAST, STORAGES[i],
                    )  # fmt: skip
        else:
            tl.store(lses + place, HIDDEN, live)


@triton.jit(do_not_specialize=["rows", "count", "tail_splits"])
def merge_parts(
    output, partials, lses, part_indptr, sinks, rows, count, tail_splits,
    QUERY_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """One query's output. Each of its parts counts as a key, whose logit is the part's LSE.

    A row has `tail_splits` parts, and then those that `part_indptr` gives it, unless that is None.
    """
    slot = tl.program_id(0).to(tl.int64)
    per_row = count * QUERY_HEADS
    row = slot // per_row
    first_part, parts = 0, tail_splits
    if part_indptr is not None:
        first_part = tl.load(part_indptr + row)
        parts += tl.load(part_indptr + row + 1) - first_part
    channel = tl.arange(0, WIDTH)

    top, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    weighted = tl.zeros([WIDTH], tl.float32)
    for first in range(0, parts, PARTS):
        own = first + tl.arange(0, PARTS)
        of_tail = row * tail_splits + own
        part = tl.where(own < tail_splits, of_tail, (rows - 1) * tail_splits + first_part + own)
        place = part * per_row + slot % per_row
        lse = tl.load(lses + place, own < parts, HIDDEN)
        written = (lse != HIDDEN)[:, None] & (channel < SIZE)[None, :]
        partial = tl.load(partials + place[:, None] * SIZE + channel[None, :], written, 0)
        new_top = tl.maximum(top, tl.max(lse, 0))
        fading, weights = tl.exp(top - new_top), tl.exp(lse - new_top)
        weighted = weighted * fading + tl.sum(partial * weights[:, None], 0)
        top, total = new_top, total * fading + tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + slot % QUERY_HEADS).to(tl.float32) - top, 80))
    result = weighted / tl.maximum(total, 1e-30)
    tl.store(output + slot * SIZE + channel, result.to(output.dtype.element_ty), channel < SIZE)


@triton.jit
def _over_tail(
    queries, query_positions, tail_positions, partials, lses, keys, values,
    key_token, value_token, part, first_query, head, count,
    length, lead, splits, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
    WINDOWED: tl.constexpr, CHUNKED: tl.constexpr, CAPPED: tl.constexpr, ABSORBED: tl.constexpr,
    UPCAST: tl.constexpr,
):  # fmt: skip
    """A tile of one row's queries over one split of its tail.

    `lead` keys come before the first query's own. It is -1 if only the positions can tell.
    """
    row, number = part // splits, first_query + tl.arange(0, QUERIES)
    live = number < count * GROUP
    slot = _place(row, number, head, count, HEADS, GROUP)
    query_lines = queries + slot * (KEY_SIZE + ABSORBED * VALUE_SIZE)
    query = load_lines(query_lines, live, KEY_SIZE, KEY_WIDTH)
    if ABSORBED:
        latent_query = load_lines(query_lines + KEY_SIZE, live, VALUE_SIZE, VALUE_WIDTH)
    asking = tl.load(query_positions + row * count + number // GROUP, live, -1)
    asking = asking.to(tl.int32)
    if WINDOWED:
        oldest = _oldest_visible(asking, window, CHUNKED)[:, None]
    asking = asking[:, None]

    start, stop = tl.zeros([], tl.int32), length
    if lead >= 0:
        stop = tl.minimum(length, lead + (first_query + QUERIES - 1) // GROUP + 1)
        if WINDOWED:
            start = tl.maximum(0, lead + first_query // GROUP - window + 1)
    start, stop = _split(start, stop, part % splits, splits)

    top = tl.full([QUERIES], -1e30, tl.float32)
    total, weighted = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    for first in range(start, stop, STEP):
        column = tl.cast(first, tl.int64) + tl.arange(0, STEP)
        inside = tl.arange(0, STEP) < stop - first
        held = tl.load(tail_positions + row.to(tl.int64) * length + column, inside, -1).to(tl.int32)
        visible = (held[None, :] >= 0) & (held[None, :] <= asking)
        if WINDOWED:
            visible &= held[None, :] >= oldest
        key = load_lines(keys + column * key_token, held >= 0, KEY_SIZE, KEY_WIDTH)
        logits = dot(query, tl.trans(key), None, UPCAST)
        value = load_lines(values + column * value_token, held >= 0, VALUE_SIZE, VALUE_WIDTH)
        if ABSORBED:
            logits = dot(latent_query, tl.trans(value), logits, UPCAST)
        logits = capped(logits * scale, softcap, CAPPED)
        top, total, fading, weights = weigh(logits, visible, top, total)
        weighted = dot(weights.to(value.dtype), value, weighted * fading[:, None], UPCAST)

    place = _place(part, number, head, count, HEADS, GROUP)
    total = finish(lses + place, live, top, total)
    store_lines(partials + place * VALUE_SIZE, weighted / total[:, None], live, 0, VALUE_SIZE)


@triton.jit
def _over_segment(
    queries, query_positions, partials, lses, segment, mask_addresses,
    levels, key_rotation, value_rotation, row, number, live, place, head, start, stop,
    count, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
    WINDOWED: tl.constexpr, CHUNKED: tl.constexpr, CAPPED: tl.constexpr, ABSORBED: tl.constexpr,
    UPCAST: tl.constexpr, STORED_AS: tl.constexpr,
):  # fmt: skip
    """A tile of the queries of all rows that read a segment, over one split of one head."""
    KEY_CODING: tl.constexpr = key_coding(STORED_AS)
    VALUE_CODING: tl.constexpr = value_coding(STORED_AS)
    dtype: tl.constexpr = queries.dtype.element_ty
    slot = _place(row, number, head, count, HEADS, GROUP)
    query_lines = queries + slot * (KEY_SIZE + ABSORBED * VALUE_SIZE)
    query = prepare_queries(
        query_lines, live, segment + KEYS, head, key_rotation,
        KEY_CODING, KEY_SIZE, KEY_WIDTH, UPCAST,
    )  # fmt: skip
    if ABSORBED:
        latent_query = prepare_queries(
            query_lines + KEY_SIZE, live, segment + VALUES, head, value_rotation,
            VALUE_CODING, VALUE_SIZE, VALUE_WIDTH, UPCAST,
        )  # fmt: skip
    keys = locate(segment + KEYS, head, start, levels, KEY_CODING, KEY_SIZE)
    values = locate(segment + VALUES, head, start, levels, VALUE_CODING, VALUE_SIZE)
    if WINDOWED:
        asking = tl.load(query_positions + row * count + number // GROUP).to(tl.int32)
        oldest = _oldest_visible(asking, window, CHUNKED)
        positions = tl.load(segment + POSITIONS)
        narrow = tl.load(segment + POSITION_BYTES) == 2
    if bias_type(STORED_AS) >= 0:
        bias = float_pointer(segment + BIAS, bias_type(STORED_AS))
    if is_masked(STORED_AS):
        mask_address = tl.load(mask_addresses, live, 0)
        keep_mask = mask_address.to(tl.pointer_type(tl.int8))

    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    weighted = no_values(QUERIES, VALUE_CODING, VALUE_SIZE, VALUE_WIDTH)
    for first in range(start, stop, STEP):
        step = tl.arange(0, STEP)
        entry = tl.cast(first, tl.int64) + step
        inside = step < stop - first
        key = load_entries(
            keys, first, step, inside, QUERIES, KEY_CODING, KEY_SIZE, KEY_WIDTH, dtype
        )
        logits = products(query, key, KEY_CODING, UPCAST)
        if ABSORBED:
            value = load_entries(
                values, first, step, inside, QUERIES, VALUE_CODING, VALUE_SIZE, VALUE_WIDTH, dtype
            )
            logits += products(latent_query, value, VALUE_CODING, UPCAST)
        logits = capped(logits * scale, softcap, CAPPED)
        if bias_type(STORED_AS) >= 0:
            logits += tl.load(bias + entry, inside, 0).to(tl.float32)[None, :]
        visible = inside[None, :]
        if WINDOWED:
            short = tl.load(positions.to(tl.pointer_type(tl.int16)) + entry, inside & narrow, 0)
            wide = tl.load(positions.to(tl.pointer_type(tl.int32)) + entry, inside & ~narrow, 0)
            visible &= (wide + short)[None, :] >= oldest[:, None]
        if is_masked(STORED_AS):
            has_mask = inside[None, :] & (mask_address != 0)[:, None]
            visible &= tl.load(keep_mask[:, None] + entry[None, :], has_mask, 1) != 0
        if not ABSORBED:  # as late as possible, which spares registers
            value = load_entries(
                values, first, step, inside, QUERIES, VALUE_CODING, VALUE_SIZE, VALUE_WIDTH, dtype
            )
        top, total, fading, weights = weigh(logits, visible, top, total)
        weighted = add_values(weighted, fading, weights, value, UPCAST)

    total = finish(lses + place, live, top, total)
    store_output(
        partials + place * VALUE_SIZE, live, weighted, total, segment + VALUES, head,
        value_rotation, VALUE_CODING, VALUE_SIZE, UPCAST,
    )  # fmt: skip


# The running softmax, which `selected_kernel.py` shares.


@triton.jit
def _oldest_visible(asking, window, CHUNKED: tl.constexpr):
    return asking - (asking % window if CHUNKED else window - 1)


@triton.jit
def capped(logits, softcap, CAPPED: tl.constexpr):
    if CAPPED:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # softcap * tanh
    return logits


@triton.jit
def weigh(logits, visible, top, total):
    """The new `top` and `total`, the factor by which earlier weights fade, and the new weights.

    `top` is in base 2, as a power of two is one instruction.
    """
    logits = tl.where(visible, logits * LOG2_E, HIDDEN)
    new_top = tl.maximum(top, tl.max(logits, 1))
    fading, weights = tl.exp2(top - new_top), tl.exp2(logits - new_top[:, None])
    return new_top, total * fading + tl.sum(weights, 1), fading, weights


@triton.jit
def finish(lses, live, top, total):
    """Store the LSEs, and return a total that is safe to divide by."""
    safe_total = tl.maximum(total, 1e-30)
    tl.store(lses, tl.where(total == 0, HIDDEN, top / LOG2_E + tl.log(safe_total)), live)
    return safe_total


# Addresses.


@triton.jit
def _place(row, number, head, count, HEADS: tl.constexpr, GROUP: tl.constexpr):
    """In `[rows, Q, H, G]`, from the number of a query among the `Q * G` of one row and head."""
    token = row.to(tl.int64) * count + number // GROUP
    return (token * HEADS + head) * GROUP + number % GROUP


@triton.jit
def _split(start, stop, split, splits):
    size = tl.maximum(SHORTEST_SPLIT, tl.cdiv(stop - start, 64 * splits) * 64)
    return start + split * size, tl.minimum(start + (split + 1) * size, stop)

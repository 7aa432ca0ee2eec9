"""The Triton kernels behind `gather.py`. `gather_plan.py` describes the tables that they read.

`read_pieces` attends over one piece of a segment or a tail in each program, and `merge_parts`
joins the results. A program walks over keys with a running softmax: `top` is each query's highest
logit so far, `total` its sum of weights relative to that, and `weighted` its sum of weighted
values. Queries and the output are `[B, Q, H, G, D]`.
"""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import triton
import triton.language as tl

from kvcomp.attention.addresses import FIELD_COUNT, Field, Format, SideField
from kvcomp.attention.gpu import gather_plan, gather_storage
from kvcomp.attention.gpu.gather_plan import PieceField


def _constants(numbers, names):
    """A kernel can read no global but a `constexpr`."""
    return [tl.constexpr(int(numbers[name])) for name in names.split()]


FLOAT, MIN_MAX, ROTATED = _constants(Format, "FLOAT MIN_MAX ROTATED")
DATA, SCALES, GAIN_RANGE = _constants(SideField, "DATA SCALES GAIN_RANGE")
MEAN, BALANCE = _constants(SideField, "MEAN BALANCE")
ENTRIES, INDPTR, KEYS, VALUES, BIAS = _constants(Field, "ENTRIES INDPTR KEYS VALUES BIAS")
POSITIONS, POSITION_BYTES = _constants(Field, "POSITIONS POSITION_BYTES")
STORAGE, FIELDS = tl.constexpr(int(FIELD_COUNT)), tl.constexpr(int(FIELD_COUNT) + 1)
FIRST_READER, READERS, FIRST_QUERY = _constants(PieceField, "FIRST_READER READERS FIRST_QUERY")
SEGMENT, SPLIT, SPLITS, PART = _constants(PieceField, "SEGMENT SPLIT SPLITS PART")
PIECE_FIELDS = tl.constexpr(len(PieceField))
SHORTEST_SPLIT = tl.constexpr(gather_plan.SHORTEST_SPLIT)
CHANNELS = tl.constexpr(16)  # a rotation is applied to this many at once, to bound shared memory
HIDDEN = tl.constexpr(float("-inf"))

# These read the digits of a storage or a coding while the kernel is compiled.
key_coding = triton.constexpr_function(gather_storage.key_coding)
value_coding = triton.constexpr_function(gather_storage.value_coding)
bias_type = triton.constexpr_function(gather_storage.bias_type)
is_masked = triton.constexpr_function(gather_storage.is_masked)
format_of = triton.constexpr_function(gather_storage.format_of)
float_type = triton.constexpr_function(gather_storage.float_type)
bits_of = triton.constexpr_function(gather_storage.bits_of)
alignment = triton.constexpr_function(gather_storage.alignment)


@triton.jit(
    do_not_specialize=[
        "layer", "layers", "rows", "count", "tail_length", "tail_lead", "tail_splits", "window",
    ],
    do_not_specialize_on_alignment=["query_positions", "tail_positions"],
)  # fmt: skip
def read_pieces(
    queries, query_positions, tail_keys, tail_values, tail_positions, partials, log_sums,
    pieces, readers, segments, keep_masks, levels, key_rotation, value_rotation,
    key_row, key_head, key_token, value_row, value_head, value_token,
    layer, layers, rows, count, tail_length, tail_lead, tail_splits, scale, softcap, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
    WINDOWED: tl.constexpr, CHUNKED: tl.constexpr, CAPPED: tl.constexpr, ABSORBED: tl.constexpr,
    UPCAST: tl.constexpr, STORAGES: tl.constexpr,
):  # fmt: skip
    """The first programs take the splits of the tails, and the others the plan's pieces.

    A width is a size rounded up to a power of two, and `STEP` keys are read at once. An
    `ABSORBED` query is as long as a key and a value together, and is multiplied with both.
    """
    program, head = tl.program_id(0), tl.program_id(1)
    per_row = count * GROUP
    tail_tiles = tl.cdiv(per_row, QUERIES)
    tail_programs = rows * tail_splits * tail_tiles
    if program < tail_programs:
        tail_part = program // tail_tiles
        _over_tail(
            queries, query_positions, tail_positions, partials, log_sums,
            tail_keys + (tail_part // tail_splits).to(tl.int64) * key_row
            + head.to(tl.int64) * key_head,
            tail_values + (tail_part // tail_splits).to(tl.int64) * value_row
            + head.to(tl.int64) * value_head,
            key_token, value_token, tail_part, program % tail_tiles * QUERIES, head, count,
            tail_length, tail_lead, tail_splits, scale, softcap, window,
            HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, QUERIES, STEP,
            WINDOWED, CHUNKED, CAPPED, ABSORBED, UPCAST,
        )  # fmt: skip
    elif tl.load(pieces + (program - tail_programs) * PIECE_FIELDS + READERS) > 0:  # else spare
        piece = pieces + (program - tail_programs) * PIECE_FIELDS
        number = tl.load(piece + FIRST_QUERY) + tl.arange(0, QUERIES)
        live = number < tl.load(piece + READERS) * per_row
        reader = tl.load(piece + FIRST_READER) + number // per_row
        row = tl.load(readers + 2 * reader, live, 0)
        part = rows * tail_splits + tl.load(readers + 2 * reader + 1, live, 0)
        place = _place(part + tl.load(piece + PART), number % per_row, head, count, HEADS, GROUP)

        segment = segments + (tl.load(piece + SEGMENT) * layers + layer) * FIELDS
        exists = tl.load(segment + ENTRIES) > 0  # other layers may have more segments than this
        indptr = _pointer(segment + INDPTR, tl.int32) + head
        start, stop = _split(
            tl.load(indptr, exists, 0), tl.load(indptr + 1, exists, 0),
            tl.load(piece + SPLIT), tl.load(piece + SPLITS),
        )  # fmt: skip
        if start < stop:
            storage = tl.load(segment + STORAGE)
            for i in tl.static_range(len(STORAGES)):
                if storage == STORAGES[i]:
                    _over_segment(
                        queries, query_positions, partials, log_sums, segment,
                        keep_masks + reader * layers + layer, levels, key_rotation, value_rotation,
                        row, number % per_row, live, place, head, start, stop,
                        count, scale, softcap, window,
                        HEADS, GROUP, KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, QUERIES, STEP,
                        WINDOWED, CHUNKED, CAPPED, ABSORBED, UPCAST, STORAGES[i],
                    )  # fmt: skip
        else:
            tl.store(log_sums + place, HIDDEN, live)


@triton.jit(do_not_specialize=["rows", "count", "tail_splits"])
def merge_parts(
    output, partials, log_sums, part_indptr, sinks, rows, count, tail_splits,
    QUERY_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """One query's output. Each of its parts counts as a key, whose logit is the part's log-sum."""
    slot = tl.program_id(0).to(tl.int64)
    per_row = count * QUERY_HEADS
    row = slot // per_row
    first_part = tl.load(part_indptr + row)
    parts = tail_splits + tl.load(part_indptr + row + 1) - first_part
    channel = tl.arange(0, WIDTH)

    top, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    weighted = tl.zeros([WIDTH], tl.float32)
    for first in range(0, parts, PARTS):
        own = first + tl.arange(0, PARTS)
        of_tail = row * tail_splits + own
        part = tl.where(own < tail_splits, of_tail, (rows - 1) * tail_splits + first_part + own)
        place = part * per_row + slot % per_row
        log_sum = tl.load(log_sums + place, own < parts, HIDDEN)
        written = (log_sum != HIDDEN)[:, None] & (channel < SIZE)[None, :]
        partial = tl.load(partials + place[:, None] * SIZE + channel[None, :], written, 0)
        new_top = tl.maximum(top, tl.max(log_sum, 0))
        fading, weights = tl.exp(top - new_top), tl.exp(log_sum - new_top)
        weighted = weighted * fading + tl.sum(partial * weights[:, None], 0)
        top, total = new_top, total * fading + tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + slot % QUERY_HEADS).to(tl.float32) - top, 80))
    result = weighted / tl.maximum(total, 1e-30)
    tl.store(output + slot * SIZE + channel, result.to(output.dtype.element_ty), channel < SIZE)


@triton.jit
def _over_tail(
    queries, query_positions, tail_positions, partials, log_sums, keys, values,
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
    query = _lines(query_lines, live, KEY_SIZE, KEY_WIDTH)
    if ABSORBED:
        latent_query = _lines(query_lines + KEY_SIZE, live, VALUE_SIZE, VALUE_WIDTH)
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
        key = _lines(keys + column * key_token, held >= 0, KEY_SIZE, KEY_WIDTH)
        logits = _dot(query, tl.trans(key), UPCAST)
        value = _lines(values + column * value_token, held >= 0, VALUE_SIZE, VALUE_WIDTH)
        if ABSORBED:
            logits += _dot(latent_query, tl.trans(value), UPCAST)
        logits = _capped(logits * scale, softcap, CAPPED)
        top, total, weighted = _add(logits, visible, value, top, total, weighted, UPCAST)

    place = _place(part, number, head, count, HEADS, GROUP)
    result = _finish(log_sums + place, live, top, total, weighted)
    _store_lines(partials + place * VALUE_SIZE, result, live, 0, VALUE_SIZE)


@triton.jit
def _over_segment(
    queries, query_positions, partials, log_sums, segment, mask_addresses,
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
    if ABSORBED:
        latent_query = _lines(query_lines + KEY_SIZE, live, VALUE_SIZE, VALUE_WIDTH)
    if format_of(KEY_CODING) == ROTATED:
        query, shift = _rotated_query(
            query_lines, live, segment + KEYS, head, key_rotation,
            KEY_SIZE, KEY_WIDTH, QUERIES, UPCAST,
        )  # fmt: skip
    else:
        query = _lines(query_lines, live, KEY_SIZE, KEY_WIDTH)
    key_codes, key_scales, key_low, key_step = _side(segment + KEYS, head, KEY_CODING, KEY_SIZE)
    value_codes, value_scales, value_low, value_step = _side(
        segment + VALUES, head, VALUE_CODING, VALUE_SIZE
    )
    if WINDOWED:
        asking = tl.load(query_positions + row * count + number // GROUP).to(tl.int32)
        oldest = _oldest_visible(asking, window, CHUNKED)
        positions = tl.load(segment + POSITIONS)
        narrow = tl.load(segment + POSITION_BYTES) == 2
    if bias_type(STORED_AS) >= 0:
        bias = _floats(segment + BIAS, bias_type(STORED_AS))
    if is_masked(STORED_AS):
        mask_address = tl.load(mask_addresses, live, 0)
        keep_mask = mask_address.to(tl.pointer_type(tl.int8))

    top = tl.full([QUERIES], -1e30, tl.float32)
    total, weighted = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    for first in range(start, stop, STEP):
        # One wide offset and narrow constants take fewer registers than a wide offset for each.
        entry = tl.cast(first, tl.int64) + tl.arange(0, STEP)
        inside = tl.arange(0, STEP) < stop - first
        key = _decoded(
            key_codes, key_scales, key_low, key_step, levels, entry, inside,
            KEY_CODING, KEY_SIZE, KEY_WIDTH,
        )  # fmt: skip
        logits = _dot(query, tl.trans(key.to(dtype)), UPCAST)
        if format_of(KEY_CODING) == ROTATED:
            logits += shift[:, None]
        if ABSORBED:
            value = _decoded(
                value_codes, value_scales, value_low, value_step, levels, entry, inside,
                VALUE_CODING, VALUE_SIZE, VALUE_WIDTH,
            )  # fmt: skip
            logits += _dot(latent_query, tl.trans(value.to(dtype)), UPCAST)
        logits = _capped(logits * scale, softcap, CAPPED)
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
            value = _decoded(
                value_codes, value_scales, value_low, value_step, levels, entry, inside,
                VALUE_CODING, VALUE_SIZE, VALUE_WIDTH,
            )  # fmt: skip
        top, total, weighted = _add(logits, visible, value.to(dtype), top, total, weighted, UPCAST)

    result = _finish(log_sums + place, live, top, total, weighted)
    if format_of(VALUE_CODING) == ROTATED:
        _store_turned_back(
            partials + place * VALUE_SIZE, result.to(dtype), live, segment + VALUES, head,
            value_rotation, VALUE_SIZE, VALUE_WIDTH, UPCAST,
        )  # fmt: skip
    else:
        _store_lines(partials + place * VALUE_SIZE, result, live, 0, VALUE_SIZE)


# The running softmax.


@triton.jit
def _dot(left, right, UPCAST: tl.constexpr):
    if UPCAST:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")  # the precision concerns only float32


@triton.jit
def _oldest_visible(asking, window, CHUNKED: tl.constexpr):
    return asking - (asking % window if CHUNKED else window - 1)


@triton.jit
def _capped(logits, softcap, CAPPED: tl.constexpr):
    if CAPPED:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # softcap * tanh
    return logits


@triton.jit
def _add(logits, visible, values, top, total, weighted, UPCAST: tl.constexpr):
    logits = tl.where(visible, logits, HIDDEN)
    new_top = tl.maximum(top, tl.max(logits, 1))
    fading, weights = tl.exp(top - new_top), tl.exp(logits - new_top[:, None])
    weighted = weighted * fading[:, None] + _dot(weights.to(values.dtype), values, UPCAST)
    return new_top, total * fading + tl.sum(weights, 1), weighted


@triton.jit
def _finish(log_sums, live, top, total, weighted):
    """Store the log-sums, and return the outputs."""
    safe_total = tl.maximum(total, 1e-30)
    tl.store(log_sums, tl.where(total == 0, HIDDEN, top + tl.log(safe_total)), live)
    return weighted / safe_total[:, None]


# Codings.


@triton.jit
def _side(side, head, CODING: tl.constexpr, SIZE: tl.constexpr):
    """Where keys or values and their scales lie, and the head's range of gains if it has one."""
    FLOAT_BYTES: tl.constexpr = 4 if float_type(CODING) == 0 else 2
    GROUPS: tl.constexpr = SIZE // 64 if SIZE % 64 == 0 else 1
    low, step = 0.0, 0.0
    if format_of(CODING) == FLOAT:
        codes = _floats(side + DATA, float_type(CODING), alignment(SIZE * FLOAT_BYTES))
    else:
        codes = _pointer(side + DATA, tl.uint8, alignment(_plane_bytes(bits_of(CODING), SIZE)))
    if format_of(CODING) == ROTATED:
        scales = _pointer(side + SCALES, tl.uint8)
        gain_range = _pointer(side + GAIN_RANGE, tl.float32) + 2 * head
        low, step = tl.load(gain_range), tl.load(gain_range + 1)
    else:
        scales = _floats(side + SCALES, float_type(CODING), alignment(2 * GROUPS * FLOAT_BYTES))
    return codes, scales, low, step


@triton.jit
def _decoded(
    codes, scales, gain_low, gain_step, levels, entry, inside,
    CODING: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`[STEP, WIDTH]`. Rotated entries stay rotated, and lack their mean and balance."""
    BITS: tl.constexpr = bits_of(CODING)
    STEP: tl.constexpr = entry.shape[0]
    if format_of(CODING) == FLOAT:
        decoded = _lines(codes + entry * SIZE, inside, SIZE, WIDTH)
    elif format_of(CODING) == MIN_MAX:
        GROUPS: tl.constexpr = SIZE // 64 if SIZE % 64 == 0 else 1
        SLOTS: tl.constexpr = WIDTH // 64 if SIZE % 64 == 0 else 1  # as a power of two
        ends = _lines(scales + entry * (2 * GROUPS), inside, 2 * GROUPS, 2 * SLOTS)
        low, high = tl.split(tl.reshape(ends.to(tl.float32), [STEP, SLOTS, 2]))
        step = (high - low) * (1 / ((1 << BITS) - 1))
        code = _unpacked(codes, entry, inside, BITS, SIZE, WIDTH).to(tl.float32)
        code = tl.reshape(code, [STEP, SLOTS, WIDTH // SLOTS])
        decoded = tl.reshape(low[:, :, None] + code * step[:, :, None], [STEP, WIDTH])
    else:
        gain = tl.exp2(gain_low + tl.load(scales + entry, inside, 0).to(tl.float32) * gain_step)
        level = tl.load(levels + (1 << BITS) + _unpacked(codes, entry, inside, BITS, SIZE, WIDTH))
        decoded = level.to(tl.float32) * gain[:, None]
    return decoded


@triton.jit
def _unpacked(codes, entry, inside, BITS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The codes `[STEP, WIDTH]`, put together from their bit planes."""
    lines = codes + entry[:, None] * _plane_bytes(BITS, SIZE)
    channel = tl.arange(0, WIDTH)[None, :]
    code = tl.zeros([entry.shape[0], WIDTH], tl.int32)
    for power in tl.static_range(4):
        if BITS & (1 << power):
            code |= _plane(lines, inside, channel, BITS, 1 << power, SIZE)
    return code


@triton.jit
def _plane(lines, inside, channel, BITS: tl.constexpr, PLANE: tl.constexpr, SIZE: tl.constexpr):
    """The bits of the codes that the plane of width `PLANE` holds, in their places."""
    WIDER: tl.constexpr = BITS // (2 * PLANE) * (2 * PLANE)  # the bits of the planes before it
    BYTES: tl.constexpr = _plane_bytes(PLANE, SIZE)
    byte = tl.load(lines + _plane_bytes(WIDER, SIZE) + channel % BYTES, inside[:, None], 0)
    shift = tl.minimum(channel // BYTES * PLANE, 7)  # channels beyond SIZE are never used
    return (byte.to(tl.int32) >> shift & (1 << PLANE) - 1) << WIDER


@triton.constexpr_function
def _plane_bytes(bits, size):
    return sum(-(-size * plane // 8) for plane in (8, 4, 2, 1) if bits & plane)


@triton.jit
def _rotated_query(
    lines, live, side, head, rotation,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """`(query / balance) @ rotation`, and `query . mean`."""
    dtype: tl.constexpr = rotation.dtype.element_ty
    rotated, shift = tl.zeros([QUERIES, WIDTH], tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        real = channel < SIZE
        query = tl.load(lines[:, None] + channel[None, :], live[:, None] & real[None, :], 0)
        query = query.to(tl.float32)
        shift += tl.sum(query * _of_head(side + MEAN, head, channel, 0.0, SIZE), 1)
        balanced = query / _of_head(side + BALANCE, head, channel, 1.0, SIZE)
        turn = _lines(rotation + channel * SIZE, real, SIZE, WIDTH)
        rotated += _dot(balanced.to(dtype), turn, UPCAST)
    return rotated.to(dtype), shift


@triton.jit
def _store_turned_back(
    lines, result, live, side, head, rotation,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """Store `mean + (result @ rotation.T) / balance`."""
    for first in range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        turn = _lines(rotation + channel * SIZE, channel < SIZE, SIZE, WIDTH)
        turned = _dot(result, tl.trans(turn), UPCAST)
        turned /= _of_head(side + BALANCE, head, channel, 1.0, SIZE)
        turned += _of_head(side + MEAN, head, channel, 0.0, SIZE)
        _store_lines(lines, turned, live, first, SIZE)


@triton.jit
def _of_head(field, head, channel, default, SIZE: tl.constexpr):
    """`[1, channels]` of a head's mean or balance, or `default` if the segment has none."""
    given = (tl.load(field) != 0) & (channel < SIZE)
    stored = tl.load(_pointer(field, tl.bfloat16) + head * SIZE + channel, given)
    return tl.where(given, stored.to(tl.float32), default)[None, :]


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


@triton.jit
def _lines(lines, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """`[lines, WIDTH]`, with zeros beyond `SIZE` and for lines that are not present."""
    channel = tl.arange(0, WIDTH)[None, :]
    return tl.load(lines[:, None] + channel, present[:, None] & (channel < SIZE), 0)


@triton.jit
def _store_lines(lines, block, live, first, SIZE: tl.constexpr):
    channel = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(lines[:, None] + channel, block, live[:, None] & (channel < SIZE))


@triton.jit
def _pointer(field, TYPE: tl.constexpr, MULTIPLE_OF: tl.constexpr = 1):
    # The hint is lost unless it is given in the very function that makes the pointer.
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), MULTIPLE_OF)


@triton.jit
def _floats(field, TYPE: tl.constexpr, MULTIPLE_OF: tl.constexpr = 1):
    """`TYPE` is an index into `FLOAT_TYPES`."""
    if TYPE == 1:
        pointer = _pointer(field, tl.float16, MULTIPLE_OF)
    elif TYPE == 2:
        pointer = _pointer(field, tl.bfloat16, MULTIPLE_OF)
    else:
        pointer = _pointer(field, tl.float32, MULTIPLE_OF)
    return pointer

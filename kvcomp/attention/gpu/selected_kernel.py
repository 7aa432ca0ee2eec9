"""The Triton kernel behind `gpu/selected.py`.

A *reader* is the query heads of one token that read the same entries, 16 at most. Its *slots* are
the entries of its pages in the order of the list, and then its recent entries. They are dealt to
its splits in blocks, so the splits get equal work even if most of the list is padding:

    slot     0 .. 63 | 64 .. 127 | 128 .. 191 | 192 ..        with two splits
    split       0          1            0          1

A program takes one split of one reader, and visits each *source* in turn: the row's segments, and
then its tail. It looks up the entries of a *run* of its slots at once, and skips the run if none
lies in that source. Otherwise it walks over them as `kernel.py` walks over a segment. It leaves one
part for `merge_parts`, however many sources there are.
"""

# mypy: disallow-untyped-defs=False, disable-error-code="assignment"
# Triton reads annotations as types of its own, so only its constants have one.

from collections import namedtuple

import triton
import triton.language as tl

from kvcomp.attention.gpu.codings import (
    SMALL_TILE,
    add_values,
    load_entries,
    locate,
    no_values,
    prepare_queries,
    products,
    store_output,
)
from kvcomp.attention.gpu.kernel import (
    BIAS,
    ENTRIES,
    FIELDS,
    KEYS,
    STORAGE,
    VALUES,
    bias_type,
    capped,
    finish,
    key_coding,
    value_coding,
    weigh,
)
from kvcomp.attention.gpu.primitives import float_pointer, load_lines

RUN = tl.constexpr(512)  # slots of a split
ANY_SIZE = tl.constexpr(2**31 - 1)
PLAIN = tl.constexpr(0)  # the storage that a tail counts as; its pointers know their own type

Slots = namedtuple("Slots", "pages page_stride page_size listed recent seen split splits")
# The entry with a number from `first` up to `stop` is at `table[number] - lowest`, if that is one
# of the `size` that the source has.
Source = namedtuple("Source", "table first stop lowest size")

_AXES = ("row", "head", "member", "token", "slot")
_STRIDES = [
    *(f"{name}_{axis}" for name in ("seen", "recent") for axis in ("row", "head", "token")),
    *(f"{name}_{axis}" for name in ("pages", "added", "given") for axis in _AXES),
]


@triton.jit(
    do_not_specialize=[
        *_STRIDES, "count", "numbers", "segments", "tail_length", "listed", "page_size",
    ],
    do_not_specialize_on_alignment=[
        "counts", "places", "lines", "tail_rows", "tail_columns",
        "seen", "recent", "pages", "added", "given",
    ],
)  # fmt: skip
def read_selected(
    queries, partials, lses, found, counts, places, lines, levels, key_rotation, value_rotation,
    tail_keys, key_row, key_head, key_token, tail_values, value_row, value_head, value_token,
    tail_rows, tail_columns,
    seen, seen_row, seen_head, seen_token, recent, recent_row, recent_head, recent_token,
    pages, pages_row, pages_head, pages_member, pages_token, pages_slot,
    added, added_row, added_head, added_member, added_token, added_slot,
    given, given_row, given_head, given_member, given_token, given_slot,
    count, numbers, segments, tail_length, listed, page_size, scale, softcap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, MEMBERS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr, UPCAST: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr, STORAGES: tl.constexpr, SEGMENT_STEPS: tl.constexpr,
):  # fmt: skip
    """It stores the logits of the pages in `found`, or a part if `found` is None.

    Queries are `[B, Q, H, G, D]`, and parts `[B, splits, Q, H, G, D]`. `given` is the input's
    `products`. A reader has `MEMBERS` query heads. The other constants are as in `read_pieces`.
    """
    READERS: tl.constexpr = (GROUP + MEMBERS - 1) // MEMBERS  # of one token and KV head
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    reader, token = (program % READERS).to(tl.int64), (program // READERS % count).to(tl.int64)
    row_and_head = (program // READERS // count).to(tl.int64)
    row, head = row_and_head // HEADS, row_and_head % HEADS
    member = reader * MEMBERS  # the first; pointers for each would take many registers
    members = tl.minimum(GROUP - member, MEMBERS).to(tl.int32)
    queries += (((row * count + token) * HEADS + head) * GROUP + member) * KEY_SIZE
    place = (((row * splits + split) * count + token) * HEADS + head) * GROUP + member

    own_list = reader if MEMBERS == 1 else 0
    pages += row * pages_row + head * pages_head + own_list * pages_member + token * pages_token
    recent = tl.load(recent + row * recent_row + head * recent_head + token * recent_token)
    if added is not None:
        added += row * added_row + head * added_head + own_list * added_member + token * added_token
    if given is not None:
        given += row * given_row + head * given_head + member * given_member + token * given_token
    if found is None:
        partials += place * VALUE_SIZE
        seen = tl.load(seen + row * seen_row + head * seen_head + token * seen_token)
    else:
        found += ((row_and_head * GROUP + member) * count + token) * listed
        seen = recent
    slots = Slots(
        pages, pages_slot, page_size, listed, recent.to(tl.int32), seen.to(tl.int32), split, splits
    )

    top, total = tl.full([SMALL_TILE], -1e30, tl.float32), tl.zeros([SMALL_TILE], tl.float32)
    stored, lowest = tl.load(counts + row_and_head).to(tl.int32), 0
    # What the compiler would hoist out of this loop takes more registers than there are.
    for segment in tl.range(segments, disable_licm=True):
        line = lines + (row * segments + segment) * FIELDS
        size, storage = tl.load(line + ENTRIES).to(tl.int32), tl.load(line + STORAGE)
        source = Source(places + row_and_head * numbers, 0, stored, lowest, size)
        for i in tl.static_range(len(STORAGES)):
            if (size > 0) & (storage == STORAGES[i]):
                top, total = _over_source(
                    top, total, slots, source, line, None, queries, members, head,
                    partials, found, count, added, added_slot, given, given_member, given_slot,
                    levels, key_rotation, value_rotation, scale, softcap,
                    KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, CAPPED, UPCAST, BLOCK,
                    SEGMENT_STEPS[i], STORAGES[i],
                )  # fmt: skip
        lowest += size

    tail_row = tl.load(tail_rows + row)
    tail = (
        tail_keys + tail_row * key_row + head * key_head, key_token,
        tail_values + tail_row * value_row + head * value_head, value_token,
    )  # fmt: skip
    columns = tail_columns + row * tail_length - stored
    top, total = _over_source(
        top, total, slots, Source(columns, stored, stored + tail_length, 0, ANY_SIZE), lines, tail,
        queries, members, head,
        partials, found, count, added, added_slot, given, given_member, given_slot,
        levels, key_rotation, value_rotation, scale, softcap,
        KEY_SIZE, VALUE_SIZE, KEY_WIDTH, VALUE_WIDTH, CAPPED, UPCAST, BLOCK, STEP, PLAIN,
    )  # fmt: skip
    if found is None:
        own = tl.arange(0, SMALL_TILE)
        finish(lses + place + own, own < members, top, total)


@triton.jit
def _over_source(
    top, total, slots, source, line, tail, queries, members, head,
    partials, found, count, added, added_slot, given, given_member, given_slot,
    levels, key_rotation, value_rotation, scale, softcap,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr, UPCAST: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr, STORED_AS: tl.constexpr,
):  # fmt: skip
    """The new `top` and `total`, after the `tail`, or after the segment of `line` if that is None.

    Each coding has its own form of the weighted values, so they are added up in the part itself.
    """
    KEY_CODING: tl.constexpr = key_coding(STORED_AS)
    VALUE_CODING: tl.constexpr = value_coding(STORED_AS)
    dtype: tl.constexpr = queries.dtype.element_ty
    position, entries, start, stop = _next_run(slots, source, 0, BLOCK)
    if start < stop:
        member = tl.arange(0, SMALL_TILE)
        live = member < members
        query = prepare_queries(
            queries + member * KEY_SIZE, live, line + KEYS, head, key_rotation,
            KEY_CODING, KEY_SIZE, KEY_WIDTH, UPCAST,
        )  # fmt: skip
        if tail is None:
            keys = locate(line + KEYS, head, 0, levels, KEY_CODING, KEY_SIZE)
            values = locate(line + VALUES, head, 0, levels, VALUE_CODING, VALUE_SIZE)
        else:
            keys, key_token, values, value_token = tail
        if bias_type(STORED_AS) >= 0:
            bias = float_pointer(line + BIAS, bias_type(STORED_AS))

        earlier_top, own_total = top, tl.zeros_like(total)
        weighted = no_values(SMALL_TILE, VALUE_CODING, VALUE_SIZE, VALUE_WIDTH)
        while start < stop:
            for first in range(start, stop, STEP):
                place = first + tl.arange(0, STEP)
                entry = tl.gather(entries, place % RUN, 0)
                inside = (place < stop) & (entry >= 0)
                slot = _slots_of_split(slots, position + place, BLOCK)
                is_listed = slot < slots.listed
                has_key = inside if given is None else inside & ~is_listed
                if tail is None:
                    key = load_entries(
                        keys, 0, entry, has_key, SMALL_TILE, KEY_CODING, KEY_SIZE, KEY_WIDTH, dtype
                    )
                else:
                    key = _of_tail(keys, key_token, entry, has_key, KEY_SIZE, KEY_WIDTH, dtype)
                logits = products(query, key, KEY_CODING, UPCAST) * scale
                is_read = live[:, None] & (inside & is_listed)[None, :]
                if given is not None:
                    own = _tile(given, given_member, slot.to(tl.int64) * given_slot)
                    logits = tl.where(is_listed[None, :], tl.load(own, is_read, 0), logits)
                logits = capped(logits, softcap, CAPPED)
                if bias_type(STORED_AS) >= 0:
                    logits += tl.load(bias + entry, inside, 0).to(tl.float32)[None, :]
                if added is not None:
                    in_list = (slot // slots.page_size).to(tl.int64)
                    logits += tl.load(added + in_list * added_slot, is_listed, 0)[None, :]

                if found is not None:
                    tl.store(_tile(found, count.to(tl.int64) * slots.listed, slot), logits, is_read)
                else:
                    if tail is None:
                        value = load_entries(
                            values, 0, entry, inside, SMALL_TILE,
                            VALUE_CODING, VALUE_SIZE, VALUE_WIDTH, dtype,
                        )  # fmt: skip
                    else:
                        value = _of_tail(
                            values, value_token, entry, inside, VALUE_SIZE, VALUE_WIDTH, dtype
                        )
                    top, own_total, fading, weights = weigh(logits, inside[None, :], top, own_total)
                    weighted = add_values(weighted, fading, weights, value, UPCAST)
            position, entries, start, stop = _next_run(slots, source, position + RUN, BLOCK)

        if found is None:
            earlier_total = total * tl.exp2(earlier_top - top)
            total = earlier_total + own_total
            store_output(
                partials + member * VALUE_SIZE, live, weighted, tl.maximum(own_total, 1e-30),
                line + VALUES, head, value_rotation, VALUE_CODING, VALUE_SIZE, UPCAST,
                earlier_total / tl.maximum(total, 1e-30),
            )  # fmt: skip
            tl.debug_barrier()  # for the next source, other threads may load what these stored
    return top, total


@triton.jit
def _tile(first, member_stride, offsets):
    """Pointers `[members, slots]`."""
    return first + tl.arange(0, SMALL_TILE).to(tl.int64)[:, None] * member_stride + offsets[None, :]


@triton.jit
def _of_tail(
    vectors, stride, column, inside, SIZE: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr
):
    """In the form that `load_entries` gives."""
    lines = vectors + column.to(tl.int64) * stride
    return ((load_lines(lines, inside, SIZE, WIDTH).to(TYPE),),), (), ()


@triton.jit
def _slots_of_split(slots, own, BLOCK: tl.constexpr):
    """The reader's slots, for those that one split counts as its `own` from 0 on."""
    return (own // BLOCK * slots.splits + slots.split) * BLOCK + own % BLOCK


@triton.jit
def _entries(slots, source, slot):
    """Where the slots' entries lie in the source, or -1 for one that is not read from it."""
    is_listed, in_list = slot < slots.listed, slot // slots.page_size
    page = tl.load(slots.pages + in_list.to(tl.int64) * slots.page_stride, is_listed, -1)
    # A page that is out of range, however far, becomes the first that has only recent entries.
    beyond = tl.cdiv(slots.recent, slots.page_size)
    page = tl.where((page >= 0) & (page < beyond), page, beyond).to(tl.int32)
    number = tl.where(is_listed, (page - in_list) * slots.page_size, slots.recent - slots.listed)
    number += slot
    is_read = number < tl.where(is_listed, slots.recent, slots.seen)
    is_read &= (number >= source.first) & (number < source.stop)
    entry = tl.load(source.table + number, is_read, -1).to(tl.int32) - source.lowest
    return tl.where((entry >= 0) & (entry < source.size), entry, -1)


@triton.jit
def _next_run(slots, source, position, BLOCK: tl.constexpr):
    """The split's first run from `position` on that reads the source.

    It gives the run's position, its entries, and the range of them outside which all are -1. That
    range is empty if no run is left.
    """
    length = tl.cdiv(slots.listed + slots.seen - slots.recent, BLOCK * slots.splits) * BLOCK
    position, place = tl.cast(position, tl.int32) - RUN, tl.arange(0, RUN)
    entries, stop = tl.full([RUN], -1, tl.int32), tl.zeros([], tl.int32)
    while (stop == 0) & (position + RUN < length):
        position += RUN
        entries = _entries(slots, source, _slots_of_split(slots, position + place, BLOCK))
        stop = tl.max(tl.where(entries >= 0, place + 1, 0))
    return position, entries, tl.min(tl.where(entries >= 0, place, RUN)), stop

"""How the Triton kernels multiply with keys and values, in each of their codings.

A vector is read in *blocks* of channels. A coded block stands for `centre + gain * numbers`, with
one centre and one gain for each entry.

| Format | Numbers | Gain | Centre |
|---|---|---|---|
| `FLOAT` | The vector, as one block | | |
| `MIN_MAX` | `code - 2^(bits - 1)` | The group's step | What the code `2^(bits - 1)` stands for |
| `ROTATED` | The codes' levels | The entry's gain | |

A block is a tuple of *operands*, each of which has its own matrix product. For a small tile of
queries, a coded block has two: the numbers of its even and of its odd channels, just as they come
out of the words. Gains and centres are then applied to the logits and the weights. A large tile has
about as many logits as the block has numbers, so there it is multiplied out into one operand.

Entries stay rotated, balanced and without their head's mean. Those are applied to the queries
before the walk, and to the output after it.
"""

# mypy: disallow-untyped-defs=False, disable-error-code="assignment"
# Triton reads annotations as types of its own, so only its constants have one. It has no lists,
# so tuples grow.

import triton
import triton.language as tl

from kvcomp.attention.gpu import tables
from kvcomp.attention.gpu.primitives import (
    MOST_LEVEL_BITS,
    centred,
    constants,
    dot,
    float_pointer,
    insert_bits,
    load_lines,
    looked_up,
    pointer,
    store_lines,
)
from kvcomp.cache import addresses, codecs
from kvcomp.cache.addresses import Format, SideField

FLOAT, MIN_MAX, ROTATED = constants(Format, "FLOAT MIN_MAX ROTATED")
DATA, SCALES, GAIN_RANGE = constants(SideField, "DATA SCALES GAIN_RANGE")
MEAN, BALANCE = constants(SideField, "MEAN BALANCE")
GROUP_SIZE = tl.constexpr(codecs.GROUP_SIZE)
SMALL_TILE = tl.constexpr(tables.SMALL_TILE)
CHANNELS = tl.constexpr(16)  # a rotation is applied to this many at once, to bound shared memory

# These read the digits of a coding while the kernel is compiled.
format_of = triton.constexpr_function(addresses.format_of)
float_type = triton.constexpr_function(addresses.float_type)
bits_of = triton.constexpr_function(addresses.bits_of)
alignment = triton.constexpr_function(addresses.alignment)


@triton.constexpr_function
def _block_count(coding, size):
    """Several blocks are as wide as a min-max group. A single one is as wide as it must be."""
    return 1 if format_of(coding) == FLOAT or size % GROUP_SIZE.value else size // GROUP_SIZE.value


@triton.constexpr_function
def _block_width(coding, size, width):
    if format_of(coding) == FLOAT:
        return width
    return max(32, width) if _block_count(coding, size) == 1 else GROUP_SIZE.value  # 16 to a half


@triton.constexpr_function
def _in_halves(coding, queries):
    return format_of(coding) != FLOAT and queries <= SMALL_TILE.value


# Before the walk.


@triton.jit
def locate(side, head, start, levels, CODING: tl.constexpr, SIZE: tl.constexpr):
    """What `load_entries` needs to read a head's keys or values, from the entry `start` on."""
    BITS: tl.constexpr = bits_of(CODING)
    FLOAT_BYTES: tl.constexpr = 4 if float_type(CODING) == 0 else 2
    if format_of(CODING) == FLOAT:
        source = float_pointer(side + DATA, float_type(CODING), alignment(SIZE * FLOAT_BYTES))
    else:
        codes = pointer(side + DATA, tl.uint8, alignment(_plane_bytes(BITS, SIZE)))
        if format_of(CODING) == MIN_MAX:
            END_BYTES: tl.constexpr = 2 * _block_count(CODING, SIZE) * FLOAT_BYTES
            scales = pointer(side + SCALES, tl.uint32, alignment(END_BYTES))
        else:
            gain_range = pointer(side + GAIN_RANGE, tl.float32) + 2 * head
            address = tl.load(side + SCALES)
            skew = (address + start).to(tl.uint32) % 4  # of each step, as 4 divides its length
            scales = address, skew, tl.load(gain_range), tl.load(gain_range + 1)
        source = codes, scales, levels + (1 << BITS)
    return source


@triton.jit
def prepare_queries(
    lines, live, side, head, rotation,
    CODING: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """For each block, the queries' operands `[QUERIES, channels]` and the sums of their channels.

    Then comes their product with the head's mean, `[QUERIES]`.
    """
    BLOCK: tl.constexpr = _block_width(CODING, SIZE, WIDTH)
    blocks, sums, shift = (), (), tl.zeros([live.shape[0]], tl.float32)
    for first in tl.static_range(0, SIZE, BLOCK):
        if format_of(CODING) == ROTATED:
            block, shift = _turned(lines, live, side, head, rotation, first, SIZE, BLOCK, UPCAST)
        else:
            block = load_lines(lines + first, live, SIZE - first, BLOCK)
            if format_of(CODING) == MIN_MAX:  # its balance is a power of two, so this is exact
                channel, wide = first + tl.arange(0, BLOCK), block.to(tl.float32)
                shift += tl.sum(wide * _of_head(side + MEAN, head, channel, 0.0, SIZE), 1)
                block = (wide / _of_head(side + BALANCE, head, channel, 1.0, SIZE)).to(block.dtype)
        if _in_halves(CODING, live.shape[0]):
            even, odd = tl.split(tl.reshape(block, [live.shape[0], BLOCK // 2, 2]))
            blocks += ((even, odd),)
        else:
            blocks += ((block,),)
        sums += (tl.sum(block.to(tl.float32), 1),)
    return blocks, sums, shift


@triton.jit
def _turned(
    lines, live, side, head, rotation,
    FIRST: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, UPCAST: tl.constexpr,
):  # fmt: skip
    """The block of `(query / balance) @ rotation` from `FIRST` on, and `query . mean`."""
    dtype: tl.constexpr = rotation.dtype.element_ty
    QUERIES: tl.constexpr = live.shape[0]
    turned, shift = tl.zeros([QUERIES, BLOCK], tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        real = channel < SIZE
        query = tl.load(lines[:, None] + channel[None, :], live[:, None] & real[None, :], 0)
        query = query.to(tl.float32)
        shift += tl.sum(query * _of_head(side + MEAN, head, channel, 0.0, SIZE), 1)
        balanced = query / _of_head(side + BALANCE, head, channel, 1.0, SIZE)
        turn = load_lines(rotation + channel * SIZE + FIRST, real, SIZE - FIRST, BLOCK)
        turned = dot(balanced.to(dtype), turn, turned, UPCAST)
    return turned.to(dtype), shift


@triton.jit
def _of_head(field, head, channel, default, SIZE: tl.constexpr):
    """`[1, channels]` of a head's mean or balance, or `default` if the segment has none."""
    given = (tl.load(field) != 0) & (channel < SIZE)
    stored = tl.load(pointer(field, tl.bfloat16) + head * SIZE + channel, given)
    return tl.where(given, stored.to(tl.float32), default)[None, :]


@triton.jit
def no_values(QUERIES: tl.constexpr, CODING: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """An empty sum of weighted values, for `add_values`.

    For each block it has the weighted operands and centres. Then comes their unit in float16.
    """
    BLOCK: tl.constexpr = _block_width(CODING, SIZE, WIDTH)
    numbers, centres = (), ()
    for _ in tl.static_range(_block_count(CODING, SIZE)):
        if _in_halves(CODING, QUERIES):
            half = tl.zeros([QUERIES, BLOCK // 2], tl.float32)
            numbers += ((half, half),)
        else:
            numbers += ((tl.zeros([QUERIES, BLOCK], tl.float32),),)
        centres += (tl.zeros([QUERIES], tl.float32),)
    return numbers, centres, tl.full([], 1e-30, tl.float32)


# One step of the walk.


@triton.jit
def load_entries(
    source, first, offsets, inside, QUERIES: tl.constexpr,
    CODING: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """For each block: its operands `[STEP, channels]`, and the gains and centres still to apply.

    The entries are `first + offsets`. `first` is where `locate` started, or some steps on.
    """
    BLOCK: tl.constexpr = _block_width(CODING, SIZE, WIDTH)
    # One wide offset and narrow constants take fewer registers than a wide offset for each.
    entry = tl.cast(first, tl.int64) + offsets
    if format_of(CODING) == FLOAT:
        entries = ((load_lines(source + entry * SIZE, inside, SIZE, WIDTH).to(TYPE),),), (), ()
    else:
        codes, scales, levels = source
        lines = codes + entry * _plane_bytes(bits_of(CODING), SIZE)
        numbers, gains, centres = (), (), ()
        for i in tl.static_range(_block_count(CODING, SIZE)):
            numbers += (_numbers(levels, lines, inside, i * BLOCK, CODING, SIZE, BLOCK, TYPE),)
            if format_of(CODING) == MIN_MAX:
                group = entry * _block_count(CODING, SIZE) + i
                low, high = _ends(scales, group, inside, float_type(CODING))
                step = (high - low) * (1 / ((1 << bits_of(CODING)) - 1))
                gains += (step,)
                centres += (low + step * (1 << bits_of(CODING) - 1),)
            else:
                gains += (_rotated_gains(scales, first, offsets, inside),)
        if _in_halves(CODING, QUERIES):
            entries = numbers, gains, centres
        else:
            entries = _multiplied_out(numbers, gains, centres), (), ()
    return entries


@triton.jit
def _multiplied_out(numbers, gains, centres):
    blocks = ()
    for i in tl.static_range(len(numbers)):
        even, odd = numbers[i]
        block = tl.interleave(even, odd).to(tl.float32) * gains[i][:, None]
        if len(centres) > 0:
            block += centres[i][:, None]
        blocks += ((block.to(even.dtype),),)
    return blocks


@triton.jit
def products(queries, entries, CODING: tl.constexpr, UPCAST: tl.constexpr):
    """`[QUERIES, STEP]`, from what `prepare_queries` and `load_entries` return."""
    blocks, sums, shift = queries
    numbers, gains, centres = entries
    zero = tl.zeros([sums[0].shape[0], numbers[0][0].shape[0]], tl.float32)
    result = zero
    for i in tl.static_range(len(blocks)):
        own = zero if len(centres) > 0 else result
        for operand in tl.static_range(len(blocks[i])):
            own = dot(blocks[i][operand], tl.trans(numbers[i][operand]), own, UPCAST)
        if len(centres) > 0:
            own = result + own * gains[i][None, :] + sums[i][:, None] * centres[i][None, :]
        result = own
    if format_of(CODING) == ROTATED and len(gains) > 0:  # its blocks have one gain
        result *= gains[0][None, :]
    if format_of(CODING) != FLOAT:
        result += shift[:, None]
    return result


@triton.jit
def add_values(so_far, fading, weights, entries, UPCAST: tl.constexpr):
    """`so_far * fading + weights @ values`."""
    old_numbers, old_centres, unit = so_far
    numbers, gains, centres = entries
    dtype: tl.constexpr = numbers[0][0].dtype
    scaled, number_fading = weights, fading
    if len(gains) > 0 and dtype == tl.float16:
        # Here a small weight times a small gain would vanish, and a large gain would overflow.
        # So gains are measured in a unit that makes the largest so far 2^15.
        largest = gains[0]
        for i in tl.static_range(1, len(gains)):
            largest = tl.maximum(largest, gains[i])
        new_unit = tl.maximum(unit, tl.max(largest, 0) * 2**-15)
        scaled, number_fading = weights * (1 / new_unit), fading * (unit / new_unit)
        unit = new_unit

    new_numbers, new_centres = (), ()
    for i in tl.static_range(len(numbers)):
        own, centre, operands = scaled, old_centres[i], ()
        if len(gains) > 0:
            own *= gains[i][None, :]
        if len(centres) > 0:
            centre = centre * fading + tl.sum(weights * centres[i][None, :], 1)
        for operand in tl.static_range(len(numbers[i])):
            faded = old_numbers[i][operand] * number_fading[:, None]
            operands += (dot(own.to(dtype), numbers[i][operand], faded, UPCAST),)
        new_numbers += (operands,)
        new_centres += (centre,)
    return new_numbers, new_centres, unit


@triton.jit
def _rotated_gains(scales, first, offsets, inside):
    """Triton fetches no less than four bytes ahead, so a gain is cut from the aligned four."""
    address, skew, lowest, step = scales
    words = (address - skew + first).to(tl.pointer_type(tl.uint32))
    place = skew + offsets
    code = tl.load(words + place // 4, inside, 0) >> 8 * (place % 4) & 255
    return tl.exp2(lowest + code.to(tl.float32) * step)


@triton.jit
def _ends(words, group, inside, TYPE: tl.constexpr):
    """The lowest and the highest number of each group, in float32."""
    if TYPE == 0:
        low = tl.load(words + 2 * group, inside, 0).to(tl.float32, bitcast=True)
        high = tl.load(words + 2 * group + 1, inside, 0).to(tl.float32, bitcast=True)
    else:
        half: tl.constexpr = tl.float16 if TYPE == 1 else tl.bfloat16
        word = tl.load(words + group, inside, 0)
        low = word.to(tl.uint16).to(half, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.uint16).to(half, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _numbers(
    levels, lines, inside, FIRST: tl.constexpr,
    CODING: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """Of the even and of the odd channels from `FIRST` on. Beyond `SIZE` they are merely finite."""
    BITS: tl.constexpr = bits_of(CODING)
    # In each plane, channel c + SIZE / 2 lies four bits above channel c. So two blocks of narrow
    # codes are put together at once, in the two halves of each byte. The compiler keeps one copy.
    PAIRED: tl.constexpr = BITS <= 4 and SIZE % (2 * BLOCK) == 0
    SHIFT: tl.constexpr = 4 if PAIRED and 2 * FIRST >= SIZE else 0
    codes = tl.zeros([lines.shape[0], BLOCK // 2], tl.uint16)
    for power in tl.static_range(3, -1, -1):
        if BITS & (1 << power):
            codes = _with_plane(
                codes, lines, inside, FIRST - SIZE * SHIFT // 8, BITS, 1 << power, SIZE, PAIRED
            )

    return _half(levels, codes, SHIFT, CODING, TYPE), _half(levels, codes, SHIFT + 8, CODING, TYPE)


@triton.jit
def _half(levels, codes, SHIFT: tl.constexpr, CODING: tl.constexpr, TYPE: tl.constexpr):
    """The numbers of the codes that begin at bit `SHIFT` of each word."""
    BITS: tl.constexpr = bits_of(CODING)
    if TYPE.primitive_bitwidth == 16 and format_of(CODING) == MIN_MAX:
        numbers = centred(codes, BITS, SHIFT, TYPE)
    elif TYPE.primitive_bitwidth == 16 and BITS <= MOST_LEVEL_BITS:
        numbers = looked_up(codes, BITS, SHIFT, TYPE)
    else:
        code = codes.to(tl.int32) >> SHIFT & (1 << BITS) - 1
        if format_of(CODING) == MIN_MAX:
            numbers = (code - (1 << BITS - 1)).to(TYPE)
        else:
            numbers = tl.load(levels + code)
    return numbers


@triton.jit
def _with_plane(
    codes, lines, inside, FIRST: tl.constexpr,
    BITS: tl.constexpr, PLANE: tl.constexpr, SIZE: tl.constexpr, PAIRED: tl.constexpr,
):  # fmt: skip
    """`codes`, with the bits that the plane of width `PLANE` holds. See `pack_bits`."""
    WIDER: tl.constexpr = BITS // (2 * PLANE) * (2 * PLANE)  # the bits of the planes before it
    BYTES: tl.constexpr = _plane_bytes(PLANE, SIZE)
    WORDS: tl.constexpr = codes.shape[1]
    plane, present = lines[:, None] + _plane_bytes(WIDER, SIZE), inside[:, None]
    word = tl.arange(0, WORDS)[None, :]
    even = FIRST % BYTES + 2 * word
    if SIZE % 16 == 0:  # every plane is whole words
        plane = plane.to(tl.pointer_type(tl.uint16))
        words = tl.load(plane + (FIRST % BYTES // 2 + word) % (BYTES // 2), present, 0)
    else:
        words = tl.load(plane + even % BYTES, present, 0).to(tl.uint16)
        words |= tl.load(plane + (even + 1) % BYTES, present, 0).to(tl.uint16) << 8

    # A block that is longer than the plane wraps around, and its later channels lie higher up.
    HIGHEST: tl.constexpr = (FIRST % BYTES + min(2 * WORDS, SIZE) - 1) // BYTES * PLANE
    for power in tl.static_range(3):
        if (1 << power) >= PLANE and (1 << power) <= HIGHEST:
            moves = (even // BYTES * PLANE >> power & 1) * 0x00FF
            moves |= ((even + 1) // BYTES * PLANE >> power & 1) * 0xFF00
            words = insert_bits(words, words, moves.to(tl.uint16), 1 << power)
    MASK: tl.constexpr = ((1 << PLANE) - 1 << WIDER) * (0x1111 if PAIRED else 0x0101)
    if MASK != 0xFFFF:
        mask = tl.full([], MASK, tl.uint16)
        words = insert_bits(codes, words, mask, FIRST // BYTES * PLANE - WIDER)
    return words


@triton.constexpr_function
def _plane_bytes(bits, size):
    return sum(-(-size * plane // 8) for plane in (8, 4, 2, 1) if bits & plane)


# After the walk.


@triton.jit
def store_output(
    lines, live, weighted, total, side, head, rotation,
    CODING: tl.constexpr, SIZE: tl.constexpr, UPCAST: tl.constexpr, earlier_share=None,
):  # fmt: skip
    """Store the sum that `add_values` made, divided by the `total` of the weights.

    What the lines hold already keeps its `earlier_share` `[QUERIES]`, if that is given.
    """
    numbers, centres, unit = weighted
    dtype: tl.constexpr = rotation.dtype.element_ty
    BLOCK: tl.constexpr = len(numbers[0]) * numbers[0][0].shape[1]
    blocks = ()
    for i in tl.static_range(len(numbers)):
        block = numbers[i][0]
        if len(numbers[i]) == 2:
            block = tl.interleave(block, numbers[i][1])
            block = (block * unit if dtype == tl.float16 else block) + centres[i][:, None]
        blocks += (block / total[:, None],)

    if format_of(CODING) == ROTATED:  # mean + (output @ rotation.T) / balance
        for first in range(0, SIZE, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            turned = tl.zeros([live.shape[0], CHANNELS], tl.float32)
            for i in tl.static_range(len(blocks)):
                turn = rotation + channel * SIZE + i * BLOCK
                turn = load_lines(turn, channel < SIZE, SIZE - i * BLOCK, BLOCK)
                turned = dot(blocks[i].to(dtype), tl.trans(turn), turned, UPCAST)
            turned /= _of_head(side + BALANCE, head, channel, 1.0, SIZE)
            turned += _of_head(side + MEAN, head, channel, 0.0, SIZE)
            _store_mixed(lines, turned, live, first, earlier_share, SIZE)
    else:
        for i in tl.static_range(len(blocks)):
            block = blocks[i]
            if format_of(CODING) == MIN_MAX:
                channel = i * BLOCK + tl.arange(0, BLOCK)
                block /= _of_head(side + BALANCE, head, channel, 1.0, SIZE)
                block += _of_head(side + MEAN, head, channel, 0.0, SIZE)
            _store_mixed(lines, block, live, i * BLOCK, earlier_share, SIZE)


@triton.jit
def _store_mixed(lines, block, live, first, earlier_share, SIZE: tl.constexpr):
    if earlier_share is not None:
        channel, share = first + tl.arange(0, block.shape[1])[None, :], earlier_share[:, None]
        earlier = tl.load(
            lines[:, None] + channel, live[:, None] & (share > 0) & (channel < SIZE), 0
        )
        block = earlier * share + block * (1 - share)
    store_lines(lines, block, live, first, SIZE)

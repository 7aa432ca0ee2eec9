"""Where a stack's segments lie in memory, and in which format, as one table of numbers.

A kernel that is given such tables reads any number of segments in one call, wherever they were
allocated. The addresses hold for as long as the stack is alive.
"""

from enum import IntEnum
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvcomp.cache.codecs.half import HalfCodec
from kvcomp.cache.codecs.min_max import MinMaxCodec, group_size
from kvcomp.cache.codecs.rotated import RotatedCodec
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.cache.stack import SegmentStack


class Format(IntEnum):
    FLOAT = 0
    MIN_MAX = 1
    ROTATED = 2


class SideField(IntEnum):
    """Of the keys, from `Field.KEYS` on, and of the values, from `Field.VALUES` on."""

    FORMAT = 0
    DATA = 1  # the address of the vectors, or of their codes
    FLOAT_TYPE = 2  # of FLOAT's vectors, or of MIN_MAX's ends: an index into FLOAT_TYPES
    BITS = 3
    LINE_BYTES = 4  # from one entry's data to the next
    SCALES = 5  # the address of MIN_MAX's ends [N, groups, 2], or of ROTATED's gains [N] uint8
    GROUP_SIZE = 6  # the channels that share two ends
    GAIN_RANGE = 7  # the address of [H, 2] float32
    MEAN = 8  # the address of [H, D] bfloat16, or 0
    BALANCE = 9  # likewise


class Field(IntEnum):
    """A segment's line of the table. A layer with fewer segments than others has lines of 0."""

    ENTRIES = 0
    LONGEST_HEAD = 1
    INDPTR = 2  # an address
    POSITIONS = 3  # an address
    POSITION_BYTES = 4  # 2 or 4
    BIAS = 5  # an address, or 0
    BIAS_FLOAT_TYPE = 6
    KEEP_MASK = 7  # an address, or 0
    KEYS = 8
    VALUES = KEYS + len(SideField)


FIELD_COUNT = Field.VALUES + len(SideField)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# Addresses are kept outside the objects, so that a deep copy of a cache does not inherit them.
_tables: WeakKeyDictionary[SegmentStack, Tensor | None] = WeakKeyDictionary()


def address_table(stack: SegmentStack) -> Tensor | None:
    """`[layers, segments, FIELD_COUNT]` int64 on the host, with the layers in rising order.

    It is None if a segment has narrowed keys, float64 numbers or a press's own codec.
    """
    if stack not in _tables:
        _tables[stack] = _table(stack)
    return _tables[stack]


def _table(stack: SegmentStack) -> Tensor | None:
    most, layers = max(map(len, stack.layers.values())), []
    for layer, segments in sorted(stack.layers.items()):
        keep_mask = None if stack.keep_masks is None else stack.keep_masks[layer]
        lines = [_line(segment, keep_mask) for segment in segments]
        if None in lines:
            return None
        layers.append(lines + [[0] * FIELD_COUNT] * (most - len(lines)))
    return torch.tensor(layers, dtype=torch.long, device="cpu")


def _line(segment: Segment, keep_mask: Tensor | None) -> list[int] | None:
    keys, values = (_side(segment, side) for side in SIDES)
    if keys is None or values is None:
        return None
    bias = segment.bias
    return [
        len(segment.keys),
        max(segment.lengths),
        _address(segment.indptr),
        _address(segment.positions),
        segment.positions.element_size(),
        _address(bias),
        0 if bias is None else FLOAT_TYPES.index(bias.dtype),
        _address(keep_mask),
        *keys,
        *values,
    ]


def _side(segment: Segment, side: str) -> list[int] | None:
    data, scales, coding = segment.columns[side], segment.scales(side), segment.codings.get(side)
    if segment.dtype not in FLOAT_TYPES or (coding is not None and coding.channels is not None):
        return None
    codec = None if coding is None else coding.codec
    fields = {SideField.DATA: _address(data), SideField.SCALES: _address(scales)}
    # A subclass may decode in another way, so only these very classes are read in place.
    if coding is None or type(codec) is HalfCodec:
        fields[SideField.FLOAT_TYPE] = FLOAT_TYPES.index(data.dtype)
    elif type(codec) is MinMaxCodec and scales is not None:
        fields[SideField.FORMAT], fields[SideField.BITS] = Format.MIN_MAX, codec.bits
        fields[SideField.FLOAT_TYPE] = FLOAT_TYPES.index(scales.dtype)
        fields[SideField.GROUP_SIZE] = group_size(coding.size)
    elif type(codec) is RotatedCodec:
        fields[SideField.FORMAT], fields[SideField.BITS] = Format.ROTATED, codec.bits
        fields[SideField.GAIN_RANGE] = _address(coding.tables["gain_range"])
        fields[SideField.MEAN] = _address(coding.tables.get("mean"))
        fields[SideField.BALANCE] = _address(coding.tables.get("balance"))
    else:
        return None
    fields[SideField.LINE_BYTES] = data.shape[1] * data.element_size()
    return [int(fields.get(field, 0)) for field in SideField]


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_contiguous(), "A segment's tensors are packed."
    return tensor.data_ptr()

"""Where a stack's segments lie in memory, and in which format, as one table of numbers.

A kernel that is given such tables reads any number of segments in one call, wherever they were
allocated. The addresses hold for as long as the stack is alive.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.codecs import (
    BalancedMinMaxCodec,
    HalfCodec,
    MinMaxCodec,
    RotatedCodec,
    group_size,
)
from kvcomp.cache.layers import Slab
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


class _Firsts(NamedTuple):
    """The first entry and the first head of each layer of a slab."""

    entries: np.ndarray
    heads: np.ndarray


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
    """It goes slab by slab, so that the host's work does not grow with the layers."""
    slabs, indices = stack.layers.slabs, np.array(sorted(stack.slab_of))
    places = [indices.searchsorted(slab.layers) for slab in slabs]
    most = np.bincount(np.concatenate(places)).max()
    table, filled = np.zeros((len(indices), most, FIELD_COUNT), np.int64), np.zeros_like(indices)
    for slab, own in zip(slabs, places, strict=True):
        if (lines := _lines(slab, stack.keep_masks)) is None:
            return None
        table[own, filled[own]] = lines
        filled[own] += 1
    return torch.from_numpy(table)


def _lines(slab: Slab, keep_masks: dict[int, Tensor] | None) -> np.ndarray | None:
    """`[layers, FIELD_COUNT]`."""
    segment, count = slab.segment, len(slab.layers)
    lengths = np.reshape(segment.lengths, (count, -1))
    entries = lengths.sum(1)
    firsts = _Firsts(entries.cumsum() - entries, np.arange(count) * slab.heads)
    lines = np.zeros((FIELD_COUNT, count), np.int64)
    for side, start in zip(SIDES, (Field.KEYS, Field.VALUES), strict=True):
        if (fields := _side(segment, side, firsts)) is None:
            return None
        for field, value in fields.items():
            lines[start + field] = value
    lines[Field.ENTRIES], lines[Field.LONGEST_HEAD] = entries, lengths.max(1)
    lines[Field.INDPTR] = _addresses(segment.indptr, np.arange(count))
    lines[Field.POSITIONS] = _addresses(segment.positions, firsts.entries)
    lines[Field.POSITION_BYTES] = segment.positions.element_size()
    if segment.bias is not None:
        lines[Field.BIAS] = _addresses(segment.bias, firsts.entries)
        lines[Field.BIAS_FLOAT_TYPE] = FLOAT_TYPES.index(segment.bias.dtype)
    if keep_masks is not None:
        lines[Field.KEEP_MASK] = [_addresses(keep_masks[layer], 0) for layer in slab.layers]
    return lines.T


def _side(segment: Segment, side: str, firsts: _Firsts) -> dict[SideField, Any] | None:
    data, scales, coding = segment.columns[side], segment.scales(side), segment.codings.get(side)
    if segment.dtype not in FLOAT_TYPES or (coding is not None and coding.channels is not None):
        return None
    codec = None if coding is None else coding.codec
    fields = {SideField.DATA: _addresses(data, firsts.entries)}
    # A subclass may decode in another way, so only these very classes are read in place.
    if coding is None or type(codec) is HalfCodec:
        fields[SideField.FLOAT_TYPE] = FLOAT_TYPES.index(data.dtype)
    elif (type(codec) is MinMaxCodec or type(codec) is BalancedMinMaxCodec) and scales is not None:
        fields[SideField.FORMAT], fields[SideField.BITS] = Format.MIN_MAX, codec.bits
        fields[SideField.FLOAT_TYPE] = FLOAT_TYPES.index(scales.dtype)
        fields[SideField.GROUP_SIZE] = group_size(coding.size)
    elif type(codec) is RotatedCodec:
        fields[SideField.FORMAT], fields[SideField.BITS] = Format.ROTATED, codec.bits
    else:
        return None
    for name, table in () if coding is None else coding.tables.items():
        fields[SideField[name.upper()]] = _addresses(table, firsts.heads)
    if scales is not None:
        fields[SideField.SCALES] = _addresses(scales, firsts.entries)
    fields[SideField.LINE_BYTES] = data.shape[1] * data.element_size()
    return fields


def _addresses(tensor: Tensor, lines: Any) -> Any:
    """Of a line of the tensor, or of an array of lines."""
    assert tensor.is_contiguous(), "A segment's tensors are packed."
    return tensor.data_ptr() + lines * math.prod(tensor.shape[1:]) * tensor.element_size()


# ---- How a segment is stored, as one number. The Triton read kernel is compiled for a set of them.
#
# A *coding* is three digits: the `Format`, the index into `FLOAT_TYPES`, and the bits. A *storage*
# is eight: the coding of the keys, that of the values, 1 + the float type of the bias or else 0,
# and 1 if a keep mask applies. So 12412400 is 4-bit min-max with ends in bfloat16, on both sides.

GROUP_SIZE = 64  # the channels that share two ends, if a min-max vector has several groups
_WIDEST_LOAD = 16  # bytes
_FLOAT_BYTES = np.array([dtype.itemsize for dtype in FLOAT_TYPES])


def alignment(line_bytes: int) -> int:
    """The kernel is promised that a column with such lines begins at a multiple of so many bytes.

    That holds for any run of whole lines in a buffer that torch allocated.
    """
    return math.gcd(_WIDEST_LOAD, line_bytes)


def is_aligned(lines: np.ndarray) -> bool:
    """Whether the vectors, codes and ends of an address table all keep that promise."""
    sides = lines[..., Field.KEYS :].reshape(-1, len(SideField))
    ends = sides[sides[:, SideField.FORMAT] == Format.MIN_MAX]
    groups = np.where(
        ends[:, SideField.GROUP_SIZE] == GROUP_SIZE,
        8 * ends[:, SideField.LINE_BYTES] // (GROUP_SIZE * ends[:, SideField.BITS]),
        1,
    )
    columns = (
        (sides[:, SideField.DATA], sides[:, SideField.LINE_BYTES]),
        (ends[:, SideField.SCALES], 2 * groups * _FLOAT_BYTES[ends[:, SideField.FLOAT_TYPE]]),
    )
    return not any((start % np.gcd(_WIDEST_LOAD, line)).any() for start, line in columns)


def storages(lines: np.ndarray, masked: np.ndarray) -> np.ndarray:
    """Of each line of an address table."""
    keys, values = (
        100 * lines[..., side + SideField.FORMAT]
        + 10 * lines[..., side + SideField.FLOAT_TYPE]
        + lines[..., side + SideField.BITS]
        for side in (Field.KEYS, Field.VALUES)
    )
    bias = (lines[..., Field.BIAS] != 0) * (1 + lines[..., Field.BIAS_FLOAT_TYPE])
    return 100_000 * keys + 100 * values + 10 * bias + masked


def plain_storage(dtype: torch.dtype) -> int:
    return 1_001_000 * FLOAT_TYPES.index(dtype)


def key_coding(storage: int) -> int:
    return storage // 100_000


def value_coding(storage: int) -> int:
    return storage // 100 % 1000


def bias_type(storage: int) -> int:
    """An index into `FLOAT_TYPES`, or -1 if there is no bias."""
    return storage // 10 % 10 - 1


def is_masked(storage: int) -> bool:
    return storage % 10 == 1


def format_of(coding: int) -> int:
    return coding // 100


def float_type(coding: int) -> int:
    return coding // 10 % 10


def bits_of(coding: int) -> int:
    return coding % 10

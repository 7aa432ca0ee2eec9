"""Where a stack's segments lie in memory, and how they are stored, as one table of numbers.

A kernel that is given such tables reads any number of segments in one call, wherever they were
allocated. The addresses hold for as long as the stack is alive.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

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

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_WIDEST_LOAD = 16  # bytes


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
    STORAGE = 1  # see `_storage`
    INDPTR = 2  # an address
    POSITIONS = 3  # an address
    POSITION_BYTES = 4  # 2 or 4
    BIAS = 5  # an address, or 0
    BIAS_FLOAT_TYPE = 6
    KEYS = 7
    VALUES = KEYS + len(SideField)


FIELD_COUNT = Field.VALUES + len(SideField)


class AddressTable(NamedTuple):
    lines: np.ndarray  # [segments, layers, FIELD_COUNT] int64
    layers: list[int]  # rising, as in `lines`
    longest: list[int]  # for each segment, the entries of its longest head in any layer
    storages: set[int]  # of the lines that have entries
    is_aligned: bool  # whether all vectors, codes and scales begin as `alignment` says
    # By the device, the number of heads, and the sizes of a key and a value.
    layers_by_shape: dict[tuple[torch.device, int, tuple[int, int]], set[int]]


def address_table(slabs: Sequence[Slab]) -> AddressTable | None:
    """None if a segment has narrowed keys, float64 numbers or a press's own codec.

    It goes slab by slab, so that the host's work does not grow with the layers.
    """
    layers = np.array(sorted({layer for slab in slabs for layer in slab.layers}))
    places = [layers.searchsorted(slab.layers) for slab in slabs]
    most = np.bincount(np.concatenate(places)).max()
    lines = np.zeros((most, len(layers), FIELD_COUNT), np.int64)
    longest, filled = np.zeros((most, len(layers)), np.int64), np.zeros_like(layers)
    by_shape: dict[Any, set[int]] = {}
    for slab, own in zip(slabs, places, strict=True):
        segment = slab.segment
        lengths = np.reshape(segment.lengths, (len(own), -1))
        if (own_lines := _lines(segment, lengths)) is None:
            return None
        lines[filled[own], own], longest[filled[own], own] = own_lines, lengths.max(1)
        filled[own] += 1
        shape = segment.keys.device, slab.heads, segment.sizes
        by_shape.setdefault(shape, set()).update(slab.layers)
    storages = set(lines[..., Field.STORAGE][longest > 0].tolist())
    aligned = all(_is_aligned(slab.segment) for slab in slabs)
    return AddressTable(
        lines, layers.tolist(), longest.max(1).tolist(), storages, aligned, by_shape
    )


def _lines(segment: Segment, lengths: np.ndarray) -> np.ndarray | None:
    """`[layers, FIELD_COUNT]`, of a slab whose heads have the `lengths` `[layers, H]`."""
    entries, numbers = lengths.sum(1), np.arange(len(lengths))
    first_entries, first_heads = entries.cumsum() - entries, numbers * lengths.shape[1]
    keys, values = (_side(segment, side, first_entries, first_heads) for side in SIDES)
    if keys is None or values is None:
        return None
    lines = np.zeros((FIELD_COUNT, len(lengths)), np.int64)
    for start, fields in ((Field.KEYS, keys), (Field.VALUES, values)):
        for field, value in fields.items():
            lines[start + field] = value
    lines[Field.ENTRIES], lines[Field.STORAGE] = entries, _storage(keys, values, segment.bias)
    lines[Field.INDPTR] = address_of(segment.indptr, numbers)
    lines[Field.POSITIONS] = address_of(segment.positions, first_entries)
    lines[Field.POSITION_BYTES] = segment.positions.element_size()
    if segment.bias is not None:
        lines[Field.BIAS] = address_of(segment.bias, first_entries)
        lines[Field.BIAS_FLOAT_TYPE] = FLOAT_TYPES.index(segment.bias.dtype)
    return lines.T


def _side(
    segment: Segment, side: str, first_entries: np.ndarray, first_heads: np.ndarray
) -> dict[SideField, Any] | None:
    """The fields of the keys or the values, for layers that begin at these entries and heads."""
    data, scales, coding = segment.columns[side], segment.scales(side), segment.codings.get(side)
    if segment.dtype not in FLOAT_TYPES or (coding is not None and coding.channels is not None):
        return None
    codec = None if coding is None else coding.codec
    fields = {SideField.DATA: address_of(data, first_entries)}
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
        fields[SideField[name.upper()]] = address_of(table, first_heads)
    if scales is not None:
        fields[SideField.SCALES] = address_of(scales, first_entries)
    fields[SideField.LINE_BYTES] = _line_bytes(data)
    return fields


def address_of(tensor: Tensor, lines: Any = 0) -> Any:
    """Of a line of the tensor, or of an array of lines."""
    assert tensor.is_contiguous(), "A segment's tensors are packed."
    return tensor.data_ptr() + lines * _line_bytes(tensor)


def alignment(line_bytes: int) -> int:
    """The Triton kernel needs a column with such lines to begin at a multiple of so many bytes.

    That holds for any run of whole lines in a buffer that torch allocated.
    """
    return math.gcd(_WIDEST_LOAD, line_bytes)


def _is_aligned(segment: Segment) -> bool:
    columns = (segment.keys, segment.values, *map(segment.scales, SIDES))
    return not any(x.data_ptr() % alignment(_line_bytes(x)) for x in columns if x is not None)


def _line_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def _storage(keys: dict[SideField, Any], values: dict[SideField, Any], bias: Tensor | None) -> int:
    """How a segment is stored, as one number. The Triton kernel is compiled for a set of them.

    A *coding* is three digits: the `Format`, the index into `FLOAT_TYPES`, and the bits. A
    *storage* is eight: the coding of the keys, that of the values, 1 + the float type of the bias
    or else 0, and 1 if a keep mask applies. So 12412400 is 4-bit min-max with ends in bfloat16, on
    both sides. The functions below read those digits.
    """
    names = SideField.FORMAT, SideField.FLOAT_TYPE, SideField.BITS
    digits = [side.get(name, 0) for side in (keys, values) for name in names]
    digits += [0 if bias is None else 1 + FLOAT_TYPES.index(bias.dtype), 0]
    return sum(digit * 10**place for place, digit in enumerate(reversed(digits)))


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

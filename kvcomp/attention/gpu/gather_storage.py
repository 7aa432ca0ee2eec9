"""How a segment is stored, as one number. The Triton read kernel is compiled for a set of them.

A *coding* is three digits: the `Format`, the index into `FLOAT_TYPES`, and the bits. A *storage*
is eight: the coding of the keys, that of the values, 1 + the float type of the bias or else 0,
and 1 if a keep mask applies. So 12412400 is 4-bit min-max with ends in bfloat16, on both sides.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention.addresses import FLOAT_TYPES, Field, Format, SideField
from kvcomp.cache.codecs.base import Codec
from kvcomp.cache.codecs.min_max import BalancedMinMaxCodec
from kvcomp.cache.codecs.rotated import RotatedCodec
from kvcomp.cache.coding import encode
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.cache.stack import SegmentStack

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


def random_stack(
    storage: int, heads: int, tokens: int, sizes: tuple[int, int], generator: torch.Generator
) -> SegmentStack:
    """Layer 0 in this storage, on the CPU. Its heads have evicted different entries."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(heads, *shape, generator=generator, device="cpu")

    codings = key_coding(storage), value_coding(storage)
    keys, values = (
        (normal(tokens, size) + normal(1, size)).to(FLOAT_TYPES[float_type(coding)])
        for coding, size in zip(codings, sizes, strict=True)
    )
    positions = torch.arange(tokens, device="cpu").expand(heads, -1)
    bias = normal(tokens).to(FLOAT_TYPES[bias_type(storage)]) if bias_type(storage) >= 0 else None
    segment = Segment.pack(keys, values, positions, bias=bias)
    for side, coding, vectors in zip(SIDES, codings, (keys, values), strict=True):
        if (codec := _codec(coding, balance=(normal(vectors.shape[2]) / 4).exp())) is not None:
            stored_as, encoded = encode(codec, vectors, positions)
            assert encoded.scales is not None
            if format_of(coding) == Format.MIN_MAX:
                mean, octaves = normal(2, vectors.shape[2]).bfloat16().unbind(1)
                tables = {"mean": mean.contiguous(), "balance": (octaves / 2).round().exp2()}
                stored_as = replace(stored_as, tables=tables)
            codes, scales = encoded.codes.flatten(0, 1), encoded.scales.flatten(0, 1)
            segment = segment.with_codes(side, stored_as, codes, scales)
    segment = segment.select(normal(tokens).flatten() > -1.5)
    keep_mask = normal(tokens).flatten()[: len(segment.keys)] > 0
    return SegmentStack({0: (segment,)}, {0: keep_mask} if is_masked(storage) else None)


def _codec(coding: int, balance: Tensor) -> Codec | None:
    if format_of(coding) == Format.MIN_MAX:
        return BalancedMinMaxCodec(bits_of(coding), exact_ends=True)
    if format_of(coding) == Format.ROTATED:
        return RotatedCodec(bits_of(coding), balance=balance)
    return None

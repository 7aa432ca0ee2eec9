"""Rounding to an even grid between a vector's extremes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.codecs.base import Codec, Encoded, check_code_width
from kvcomp.cache.codecs.bit_planes import pack_bits, unpack_bits
from kvcomp.cache.codecs.half import in_16_bits

_GROUP = 64


@dataclass(frozen=True)
class MinMaxCodec(Codec):
    """Round each group of 64 channels to even steps between its lowest and its highest value.

    If 64 does not divide the size of a vector, the whole vector is one group. The two ends of a
    group are stored in 16 bits, which is exact for a model in half precision.

    Args:
        bits: The bits for each channel, from 2 to 8.
        exact_ends: Whether a float32 model keeps the two ends in float32.
    """

    bits: int
    exact_ends: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_code_width(self, self.bits)

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        groups = vectors.unflatten(-1, (-1, group_size(vectors.shape[-1])))
        ends = torch.stack([groups.amin(-1), groups.amax(-1)], dim=-1)  # [H, T, groups, 2]
        ends = ends if self.exact_ends else in_16_bits(ends)
        low, step = self._grid(ends)
        steps = (groups - low) / step.clamp(min=torch.finfo(step.dtype).tiny)
        codes = steps.round_().clamp_(0, 2**self.bits - 1).to(torch.uint8)
        return Encoded(pack_bits(codes.flatten(-2), self.bits), ends)

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        assert encoded.scales is not None
        low, step = self._grid(encoded.scales)
        codes = unpack_bits(encoded.codes, self.bits, size)
        return (low + codes.unflatten(-1, (-1, group_size(size))) * step).flatten(-2)

    def _grid(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        low, high = ends.float().split(1, dim=-1)
        return low, (high - low) / (2**self.bits - 1)


@dataclass(frozen=True)
class BalancedMinMaxCodec(MinMaxCodec):
    """The codes of `(vector - mean) * balance`, with those two as tables `[H, D]` in bfloat16.

    `encode` is given vectors that are balanced already. `cache/bits.py` chooses the tables, and
    numbers each new choice as a `run`.
    """

    run: int = field(default=1, kw_only=True)

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        balanced = super().decode(encoded, positions, size)
        return balanced / encoded.tables["balance"][:, None] + encoded.tables["mean"][:, None]


def group_size(size: int) -> int:
    """The channels that share two ends."""
    return size if size % _GROUP else _GROUP


def codec_for_bits(bits: int) -> MinMaxCodec:
    """What the `bits` of a pipeline, a sweep or a QuantizedCache stand for."""
    return MinMaxCodec(bits, exact_ends=True)


def check_bits(bits: Any) -> None:
    if bits is not None and (not isinstance(bits, int) or bits not in (4, 8)):
        raise ValueError(f"Entries can be stored in 8 or 4 bits; got {bits!r}.")

"""Packing codes of 1 to 8 bits into bytes, so that a kernel can unpack many at once.

A code is cut into planes of 8, 4, 2 and 1 bits, so that no piece straddles a byte: 7 bits are
4 + 2 + 1. The widest plane comes first, and holds the code's lowest bits. If a plane of width w
takes P bytes, channel c lies in its byte `c % P`, shifted left by `c // P * w`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Plane(NamedTuple):
    width: int  # in bits
    lowest_bit: int  # of the code
    first_byte: int  # in an entry's line
    byte_count: int


def planes(bits: int, size: int) -> list[Plane]:
    """For a vector of `size` codes."""
    found, lowest_bit, first_byte = [], 0, 0
    for width in (8, 4, 2, 1):
        if bits & width:
            byte_count = -(-size * width // 8)
            found.append(Plane(width, lowest_bit, first_byte, byte_count))
            lowest_bit, first_byte = lowest_bit + width, first_byte + byte_count
    return found


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """`[..., bytes]` from `[..., size]`, both uint8."""
    lines = []
    for plane in planes(bits, codes.shape[-1]):
        pieces, shifts = (codes >> plane.lowest_bit) & (2**plane.width - 1), _shifts(plane, codes)
        pieces = F.pad(pieces, (0, len(shifts) * plane.byte_count - codes.shape[-1]))
        pieces = pieces.unflatten(-1, (len(shifts), plane.byte_count))
        lines.append((pieces << shifts).sum(-2, dtype=torch.uint8))
    return torch.cat(lines, dim=-1)


def unpack_bits(lines: Tensor, bits: int, size: int) -> Tensor:
    """The inverse of `pack_bits`."""
    codes = lines.new_zeros(*lines.shape[:-1], size)
    for plane in planes(bits, size):
        own = lines[..., None, plane.first_byte : plane.first_byte + plane.byte_count]
        pieces = (own >> _shifts(plane, lines)) & (2**plane.width - 1)
        codes |= pieces.flatten(-2)[..., :size] << plane.lowest_bit
    return codes


def _shifts(plane: Plane, like: Tensor) -> Tensor:
    return torch.arange(0, 8, plane.width, dtype=torch.uint8, device=like.device)[:, None]

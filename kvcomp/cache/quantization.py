"""Vectors in 8 or 4 bits, through hqq.

Each vector becomes one row of bytes that holds its own scales, so that packed entries can be
sliced, joined and saved like any others. A row is its codes, then a float32 scale and zero point
for each group of channels.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP = 64


@dataclass(frozen=True)
class Coding:
    """How a segment's keys and values become bytes, and vectors again."""

    bits: int
    dtype: torch.dtype
    key_size: int
    value_size: int

    def encode(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return encode(keys, self.bits), encode(values, self.bits)

    def decode(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return (
            decode(keys, self.bits, self.key_size, self.dtype),
            decode(values, self.bits, self.value_size, self.dtype),
        )


def check_bits(bits: Any) -> None:
    if bits is not None:
        if not isinstance(bits, int) or bits not in (4, 8):
            raise ValueError(f"Entries can be stored in 8 or 4 bits; got {bits!r}.")
        _hqq()


def encode(vectors: Tensor, bits: int) -> Tensor:
    """`[N, bytes]` from `[N, D]`."""
    quantizer, packer = _hqq()
    width, group = _shape(vectors.shape[1])
    if not len(vectors):
        return vectors.new_empty(0, width * bits // 8 + 8 * width // group, dtype=torch.uint8)
    padded = F.pad(vectors.float(), (0, width - vectors.shape[1]))
    codes, meta = quantizer.quantize(
        padded, bits, group_size=group, optimize=False, axis=1, bitpack=False
    )
    codes = codes.view(-1, width).to(torch.uint8)
    if bits == 4:
        codes = packer.pack_4bit_u8(codes.T).T
    scales = torch.cat([meta["scale"], meta["zero"]], dim=1).view(len(codes), -1)
    return torch.cat([codes, scales.view(torch.uint8)], dim=1)


def decode(rows: Tensor, bits: int, size: int, dtype: torch.dtype) -> Tensor:
    quantizer, packer = _hqq()
    width, group = _shape(size)
    codes, scales = rows[:, : width * bits // 8], rows[:, width * bits // 8 :]
    if bits == 4:
        codes = packer.unpack_4bit_u8(codes.T).T
    scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32).view(-1, 2)
    meta: dict[str, Any] = {
        "scale": scales[:, :1],
        "zero": scales[:, 1:],
        "shape": (len(rows), width),
    }
    meta |= {"packing": None, "compute_dtype": torch.float32}
    return quantizer.dequantize(codes.reshape(-1, group), meta)[:, :size].to(dtype).contiguous()


def _shape(size: int) -> tuple[int, int]:
    """The width after padding, and the channels that share a scale."""
    width = size + size % 2
    return width, _GROUP if width % _GROUP == 0 else width


@cache
def _hqq() -> tuple[Any, Any]:
    try:
        from hqq.core.bitpack import BitPack
        from hqq.core.quantize import Quantizer
    except ImportError as error:
        raise ImportError(
            'Storing entries in fewer bits needs hqq: pip install "hqq>=0.2.8".'
        ) from error
    return Quantizer, BitPack

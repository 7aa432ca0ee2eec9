"""Rotated Lloyd-Max coding, after TurboQuant (arXiv 2504.19874) and MiKV's channel balance.

A fixed rotation makes the channels of any vector look like draws from one Gaussian, so a single
table of levels suits them all:

    y = ((x - mean) * balance) @ rotation
    z = the levels nearest to y / rms(y)
    gain = |y|² / (z·y)

The decoded `z * gain` has the true length along y, so logits are not shrunk on average.
"""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.codecs.base import Codec, Encoded, check_code_width
from kvcomp.cache.codecs.bit_planes import pack_bits, unpack_bits
from kvcomp.cache.transfer import upload

_GAIN_OCTAVES = 16  # a gain further below its head's largest is as good as zero
_LEAST_GAIN = 2.0**-60
# Saved codes mean what these two make of them, so they can never change.
_LLOYD_ROUNDS = 1000
_MIXING_ROUNDS = 2


@dataclass(frozen=True)
class RotatedCodec(Codec):
    """Rotate each vector, and round its channels to the levels that suit a Gaussian best.

    An entry costs its codes and one byte for its gain, which is the factor that restores its
    length. The mean and the balance are stored once for each head, in 16 bits.

    Args:
        bits: The bits for each channel, from 2 to 8.
        center: Whether each head's mean is taken out first.
        balance: Positive factors `[H, D]` that multiply the channels before they are rotated. A
            channel with a larger factor is stored more exactly.
        unbiased: Whether the gain is chosen so that logits do not shrink on average. If false, it
            is the root mean square of the rotated vector, as in TurboQuant. The squared error is
            then a little smaller, but vectors shrink on average.
    """

    bits: int
    center: bool = field(default=True, kw_only=True)
    balance: Tensor | None = field(default=None, kw_only=True, compare=False, repr=False)
    unbiased: bool = field(default=True, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_code_width(self, self.bits)

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        present, tables = (positions >= 0)[..., None], {}
        vectors = vectors.float().where(present, 0)
        if self.center:
            tables["mean"] = (vectors.sum(1) / present.sum(1).clamp(min=1)).bfloat16()
            vectors = vectors - tables["mean"][:, None]
        if self.balance is not None:
            if self.balance.shape != vectors.shape[::2]:
                raise ValueError(
                    f"balance must have shape [kv_heads, size] = {list(vectors.shape[::2])}; "
                    f"got {list(self.balance.shape)}."
                )
            tables["balance"] = self.balance.to(vectors.device, torch.bfloat16)
            vectors = vectors * tables["balance"][:, None]

        table = levels(self.bits, vectors.device)
        rotated = vectors @ rotation(vectors.shape[2], vectors.device)
        rms = rotated.square().mean(-1, keepdim=True).sqrt().clamp(min=_LEAST_GAIN)
        unit = rotated / rms
        codes = torch.bucketize(unit, (table[:-1] + table[1:]) / 2)
        gains = rms[..., 0]
        if self.unbiased:
            agreement = (table[codes] * unit).sum(-1).clamp(min=_LEAST_GAIN)
            gains = gains * unit.square().sum(-1) / agreement
        scales, tables["gain_range"] = _logarithms(gains, positions >= 0)
        return Encoded(pack_bits(codes.to(torch.uint8), self.bits), scales, tables)

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        assert encoded.scales is not None
        tables, device = encoded.tables, encoded.codes.device
        lowest, step = tables["gain_range"].split(1, dim=1)
        gains = torch.exp2(lowest + encoded.scales * step)
        rotated = levels(self.bits, device)[unpack_bits(encoded.codes, self.bits, size).int()]
        vectors = (rotated * gains[..., None]) @ rotation(size, device).T
        if "balance" in tables:
            vectors = vectors / tables["balance"][:, None]
        return vectors + tables["mean"][:, None] if "mean" in tables else vectors


def _logarithms(gains: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """A byte for each gain, and each head's `(lowest, step)`: gain = 2^(lowest + byte * step)."""
    logarithms = gains.clamp(min=_LEAST_GAIN).log2()
    highest = logarithms.where(present, math.log2(_LEAST_GAIN)).amax(1, keepdim=True)
    lowest = logarithms.where(present, highest).amin(1, keepdim=True)
    lowest = lowest.maximum(highest - _GAIN_OCTAVES)
    step = (highest - lowest) / 255
    scales = ((logarithms - lowest) / step.clamp(min=_LEAST_GAIN)).round().clamp(0, 255)
    return scales.to(torch.uint8), torch.cat([lowest, step], dim=1)


@torch.compiler.assume_constant_result
def levels(bits: int, device: torch.device) -> Tensor:
    """`[2^bits]`, rising: the levels that round a unit Gaussian with the least squared error."""
    return _levels(bits, device)


@torch.compiler.assume_constant_result
def rotation(size: int, device: torch.device) -> Tensor:
    """`[size, size]`, orthogonal. It uses no random generator, so it is the same everywhere."""
    return _rotation(size, device)


@cache
@torch.inference_mode(False)
def _levels(bits: int, device: torch.device) -> Tensor:
    return upload(_lloyd_max(bits), device, torch.float32)


@cache
def _lloyd_max(bits: int) -> list[float]:
    """Lloyd's algorithm, from the spacing that is best for very many levels."""
    spread = NormalDist(sigma=math.sqrt(3))
    found = np.array([spread.inv_cdf((code + 0.5) / 2**bits) for code in range(2**bits)])
    for _ in range(_LLOYD_ROUNDS):
        edges = np.array([-math.inf, *(found[:-1] + found[1:]) / 2, math.inf])
        density = np.exp(-(edges**2) / 2) / math.sqrt(2 * math.pi)
        below = np.array([math.erfc(-edge / math.sqrt(2)) / 2 for edge in edges.tolist()])
        found = -np.diff(density) / np.diff(below)  # each cell's mean
    return found.tolist()


@cache
@torch.inference_mode(False)
def _rotation(size: int, device: torch.device) -> Tensor:
    """Rounds of flipping some signs, and then a cosine transform (DCT-IV)."""
    centres = torch.arange(size, dtype=torch.float64, device="cpu") + 0.5
    cosines = torch.cos(math.pi / size * centres.outer(centres)) * math.sqrt(2 / size)
    matrix = torch.eye(size, dtype=torch.float64, device="cpu")
    for number in range(_MIXING_ROUNDS):
        noise = hashlib.shake_128(f"kvcomp rotation {number}".encode()).digest(size)
        matrix = (matrix * centres.new_tensor([1 - 2 * (x & 1) for x in noise])) @ cosines
    return upload(matrix, device, torch.float32)

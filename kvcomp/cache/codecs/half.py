"""Vectors in 16 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp.cache.codecs.base import Codec, Encoded


@dataclass(frozen=True)
class HalfCodec(Codec):
    """Store vectors in float16. A model that runs in float16 or bfloat16 keeps its own dtype."""

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        return Encoded(in_16_bits(vectors))

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        return encoded.codes


def in_16_bits(numbers: Tensor) -> Tensor:
    return numbers if numbers.element_size() == 2 else numbers.to(torch.float16)

"""Vectors in 16 bits."""

import logging
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from kvcomp.cache.codecs.base import Codec, Encoded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HalfCodec(Codec):
    """Store vectors in float16, or in bfloat16 if a number is too large for that.

    A model that runs in float16 or bfloat16 keeps its own dtype.
    """

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        return Encoded(in_16_bits(vectors))

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        return encoded.codes


def in_16_bits(numbers: Tensor) -> Tensor:
    if numbers.element_size() == 2:
        return numbers
    if not (narrow := numbers.half()).isinf().any():
        return narrow
    _log_too_large()
    return numbers.bfloat16()


@cache
def _log_too_large() -> None:
    log.warning("Some keys or values are too large for float16, and are stored in bfloat16.")

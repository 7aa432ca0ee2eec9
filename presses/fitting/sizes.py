"""How many entries `CondensePress` can store in a share of the bytes."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from kvcomp import LayerView, RotatedCodec
from presses.fitting.references import Chunk

_BIAS_BYTES, _NOTE_BYTES, _OFFSET_BYTES = 2, 4, 4


class _Prices(NamedTuple):
    """In bytes, for the layers of one view."""

    plain: int  # a key and a value in 16 bits
    coded: int  # their codes and gains
    beside: int  # an entry's position, bias and notes
    tables: int  # what the coded entries share
    offsets: int  # of a segment. The coded entries have one, and so has the first token.


def coded_counts(
    layers: Mapping[int, LayerView],
    chunks: Sequence[Chunk],
    byte_fraction: float,
    bits: tuple[int, int],
) -> list[int]:
    """For each chunk, the entries that all layers and heads keep together, beside the first token.

    Chunks share the bytes by how many entries they hold: a sliding window may have left some.
    """
    prices = [_prices(layer, *bits) for layer in layers.values()]
    held = _held(layers, [0, 1, *(chunk.stop for chunk in chunks)])
    whole = sum(price.plain * sum(own) for price, own in zip(prices, held, strict=True))
    fixed = sum(price.tables + price.offsets for price in prices)
    for price, (first_tokens, *_) in zip(prices, held, strict=True):
        if first_tokens:
            fixed += price.offsets + first_tokens * (price.plain + price.beside)
    each = max(price.coded + price.beside for price in prices)
    count = math.floor((Fraction(byte_fraction) * whole - fixed) / each)
    if count < 0:
        raise _too_small(byte_fraction, fixed / whole, chunks[-1].stop)
    sizes = [sum(own) for own in zip(*held, strict=True)][1:]
    bounds = [count * x // max(1, sum(sizes)) for x in accumulate(sizes, initial=0)]
    return [
        min(size, stop - start) for size, (start, stop) in zip(sizes, pairwise(bounds), strict=True)
    ]


def _held(layers: Mapping[int, LayerView], edges: list[int]) -> list[list[int]]:
    """For each layer, its entries between each two neighbouring positions of `edges`."""
    before = [
        torch.stack([(layer.positions < edge).sum() for edge in edges]) for layer in layers.values()
    ]
    return torch.stack([x.to(before[0].device) for x in before]).diff().tolist()


def _prices(layer: LayerView, key_bits: int, value_bits: int) -> _Prices:
    heads, key_size, value_size = len(layer.keys), layer.keys.shape[2], layer.values.shape[2]
    keys, values = _codec_bytes(key_bits, key_size), _codec_bytes(value_bits, value_size)
    position_bytes = 2 if layer.seen <= 2**15 else 4
    return _Prices(
        plain=2 * (key_size + value_size),
        coded=keys[0] + values[0],
        beside=position_bytes + _BIAS_BYTES + _NOTE_BYTES * len(layer.notes),
        tables=heads * (keys[1] + values[1]),
        offsets=_OFFSET_BYTES * (heads + len(layer.indices)),
    )


@cache
def _codec_bytes(bits: int, size: int) -> tuple[int, int]:
    """Of one vector, and of one head's tables."""
    vector = torch.ones(1, 1, size, device="cpu")
    encoded = RotatedCodec(bits).encode(vector, vector[..., 0].long())
    assert encoded.scales is not None
    tables = sum(table.nbytes for table in encoded.tables.values())
    return encoded.codes.nbytes + encoded.scales.nbytes, tables


def _too_small(byte_fraction: float, smallest: float, tokens: int) -> ValueError:
    digits = 2 - math.floor(math.log10(smallest))
    smallest = (math.floor(smallest * 10**digits) + 1) / 10**digits
    remedy = f"The smallest that works there is {smallest:g}."
    return ValueError(
        f"byte_fraction={byte_fraction:g} is out of reach on a context of {tokens} tokens: each "
        "head's first token and the codecs' tables take more. "
        + (remedy if smallest <= 1 else "So short a context is smaller without this press.")
    )

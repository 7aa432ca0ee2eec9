"""Condense: fewer entries, fewer bits, and a fit that repairs both. See docs/condense.md."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp import Codec, ContextView, LayerView, RotatedCodec
from presses._arguments import OtherwiseSized
from presses._fitting import FittingPress, codecs_suit_any_heads
from presses._references import Chunk

_DEFAULT_FRACTION = 1 / 32
_BIAS_BYTES, _NOTE_BYTES, _OFFSET_BYTES = 2, 4, 4


@dataclass
class CondensePress(OtherwiseSized, FittingPress):
    """Store a context in a given share of a 16-bit cache's bytes, side information included.

    It keeps the entries that reference queries attend to most, in a few bits each. It then fits
    their bias and values to what the whole cache answered.

    Args:
        byte_fraction: The share of a 16-bit cache's bytes to keep. The default is 1/32.
        effort: "low", "medium" or "high". Each takes a few times as long as the one before.
        key_bits: The bits for each channel of a key, in [`RotatedCodec`][kvcomp.RotatedCodec]. By
            default they follow from `byte_fraction`.
        value_bits: The same for a value.
        key_codec: Any codec for the keys, in place of `key_bits`.
        value_codec: The same for the values.
        fit: Whether the bias and the values are fitted.
        questions: If false, the reference queries come from repeating pieces of the context alone,
            with no English around them, and the model writes nothing.
        chunk_size: The number of tokens that are measured and fitted together.
        seed: The seed for the model's own questions, and for training.
    """

    byte_fraction: float | None = _DEFAULT_FRACTION  # None is the default too
    _: KW_ONLY
    fit: bool = True
    in_bulk = property(codecs_suit_any_heads)
    _sized_by = "its byte_fraction"

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    def finish(self, context: ContextView) -> None:
        bounds = self._bounds(context)
        counts = _coded_counts(context.layers, bounds, self._target(), self._codecs())

        def choose(chunk: Chunk, scores: dict[int, Tensor]) -> dict[int, Tensor]:
            return _most_attended(context, chunk, scores, counts[bounds.index(chunk.first)])

        self._store(context, choose, self.fit)

    def _target(self) -> float:
        target = _DEFAULT_FRACTION if self.byte_fraction is None else self.byte_fraction
        if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target <= 1:
            raise ValueError(
                f"byte_fraction must be above 0 and at most 1, such as 1/32; got {target!r}."
            )
        return target

    def _codecs(self) -> tuple[Codec, Codec]:
        """By default 2 bits from 1/64 down, and one more each time that the bytes double."""
        default = RotatedCodec(max(2, 8 + round(math.log2(self._target()))))
        keys, values = super()._codecs()
        return keys or default, values or default


def _most_attended(
    context: ContextView, chunk: Chunk, scores: dict[int, Tensor], count: int
) -> dict[int, Tensor]:
    """The chunk's `count` best entries of all layers and heads, and any of the first token."""
    own = {index: chunk.holds(layer.positions) for index, layer in context.layers.items()}
    firsts = {index: layer.positions == 0 for index, layer in context.layers.items()}
    ranks = context.rank(scores, {index: own[index] & ~firsts[index] for index in own})
    least = sum(rank.numel() for rank in ranks.values()) - count
    return {index: own[index] & (firsts[index] | (rank >= least)) for index, rank in ranks.items()}


class _Prices(NamedTuple):
    """In bytes, for the layers of one view."""

    plain: int  # a key and a value in 16 bits
    coded: int  # their codes and gains
    beside: int  # an entry's position, bias and notes
    tables: int  # what the coded entries share
    offsets: int  # of a segment. The coded entries have one, and so has the first token.


def _coded_counts(
    layers: Mapping[int, LayerView],
    bounds: list[int],
    byte_fraction: float,
    codecs: tuple[Codec, Codec],
) -> list[int]:
    """For each chunk, the entries that all layers and heads keep together, beside the first token.

    Chunks share the bytes by how many entries they hold: a sliding window may have left some.
    """
    prices = [_prices(layer, *codecs) for layer in layers.values()]
    held, protected = _held(layers, [0, 1, *bounds[1:]])
    whole = sum(price.plain * sum(own) for price, own in zip(prices, held, strict=True))
    fixed = sum(price.tables + price.offsets for price in prices)
    for price, (first_tokens, *_) in zip(prices, held, strict=True):
        if first_tokens:
            fixed += price.offsets + first_tokens * (price.plain + price.beside)
    each = max(price.coded + price.beside for price in prices)
    fixed += each * sum(protected[1:])
    count = math.floor((Fraction(byte_fraction) * whole - fixed) / each)
    if count < 0:
        most = max(layer.protected_count for layer in layers.values())
        raise _too_small(byte_fraction, fixed / whole, bounds[-1], most)
    sizes = [sum(own) - stay for *own, stay in zip(*held, protected, strict=True)][1:]
    sums = [count * x // max(1, sum(sizes)) for x in accumulate(sizes, initial=0)]
    return [
        min(size, stop - start) for size, (start, stop) in zip(sizes, pairwise(sums), strict=True)
    ]


def _held(layers: Mapping[int, LayerView], edges: list[int]) -> tuple[list[list[int]], list[int]]:
    """Between each two neighbouring `edges`: each layer's entries, and all the protected ones."""
    before = []
    for layer in layers.values():
        positions = torch.stack([layer.positions, layer.positions.where(layer.protected, -1)])
        before.append(torch.stack([(positions < edge).sum((1, 2)) for edge in edges], dim=1))
    counts = torch.stack([x.to(before[0].device) for x in before]).diff().cpu()
    return counts[:, 0].tolist(), counts[:, 1].sum(0).tolist()


def _prices(layer: LayerView, key_codec: Codec, value_codec: Codec) -> _Prices:
    heads, key_size, value_size = len(layer.keys), layer.keys.shape[2], layer.values.shape[2]
    keys, values = _codec_bytes(key_codec, layer.keys), _codec_bytes(value_codec, layer.values)
    position_bytes = 2 if layer.seen <= 2**15 else 4
    return _Prices(
        plain=2 * (key_size + value_size),
        coded=keys[0] + values[0],
        beside=position_bytes + _BIAS_BYTES + _NOTE_BYTES * len(layer.notes),
        tables=keys[1] + values[1],
        offsets=_OFFSET_BYTES * (heads + len(layer.indices)),
    )


def _codec_bytes(codec: Codec, vectors: Tensor) -> tuple[int, int]:
    """Of one of these vectors, and of the tables of all their heads."""
    sample = vectors.new_ones(len(vectors), 1, vectors.shape[2])
    encoded = codec.encode(sample, sample[..., 0].long())
    lines = sum(x.nbytes for x in (encoded.codes, encoded.scales) if x is not None)
    return lines // len(vectors), sum(table.nbytes for table in encoded.tables.values())


def _too_small(byte_fraction: float, smallest: float, tokens: int, protected: int) -> ValueError:
    digits = 2 - math.floor(math.log10(smallest))
    smallest = (math.floor(smallest * 10**digits) + 1) / 10**digits
    remedy = f"The smallest that works there is {smallest:g}."
    staying = f"{protected} protected tokens" if protected else "first token"
    return ValueError(
        f"byte_fraction={byte_fraction:g} is out of reach on a context of {tokens} tokens: each "
        f"head's {staying} and the codecs' tables take more. "
        + (remedy if smallest <= 1 else "So short a context is smaller without this press.")
    )

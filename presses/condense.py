"""Condense: fewer entries, fewer bits, and a fit that repairs both. See docs/condense.md.

Four ideas gave no gain on the tuning questions at 1/32, and are left out: carrying rounding errors
forward as GPTQ does, choosing the ridge term by the held-out queries, KVzip+'s score, and scaling
the keys' channels by the queries.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, RotatedCodec, check_count
from presses._arguments import OtherwiseSized
from presses._fitting import Chunk, Draft, check_bits, chunks, fit_chunk, measure, replays

_DEFAULT_FRACTION = 1 / 32
_BIAS_BYTES, _NOTE_BYTES, _OFFSET_BYTES = 2, 4, 4


@dataclass
class CondensePress(OtherwiseSized):
    """Store a context in a given share of a 16-bit cache's bytes, side information included.

    It keeps the entries that reference queries attend to most, in a few bits each. It then fits
    their bias and values to what the whole cache answered.

    Args:
        byte_fraction: The share of a 16-bit cache's bytes to keep. The default is 1/32.
        key_bits: The bits for each channel of a key. By default they follow from `byte_fraction`.
        value_bits: The same for a value.
        fit: Whether the bias and the values are fitted.
        questions: If false, the reference queries come from repeating the context alone.
        chunk_size: The number of tokens that are measured and fitted together.
    """

    byte_fraction: float | None = _DEFAULT_FRACTION  # None is the default too
    _: KW_ONLY
    key_bits: int | None = None
    value_bits: int | None = None
    fit: bool = True
    questions: bool = True
    chunk_size: int = 2048
    prefill_only = True
    edits = True
    in_bulk = True
    _sized_by = "its byte_fraction"

    def __post_init__(self) -> None:
        self._target()
        check_bits(key_bits=self.key_bits, value_bits=self.value_bits)
        check_count("chunk_size", self.chunk_size, least=1)

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    def finish(self, context: ContextView) -> None:
        own_chunks, bits = list(chunks(context, self.chunk_size, self.questions)), self._bits()
        counts = _coded_counts(context.layers, own_chunks, self._target(), bits)
        drafts = {index: Draft(layer, *bits) for index, layer in context.layers.items()}
        for chunk, count in zip(own_chunks, counts, strict=True):
            references, scores = measure(context, chunk)
            masks = _most_attended(context, chunk, scores, count)
            for index, draft in drafts.items():
                draft.keep(masks[index])
            if self.fit:
                fit_chunk(drafts, masks, references)
            del references  # before the next chunk's are made
        for index in list(drafts):
            context.layers[index] = drafts.pop(index).result()

    def planned_replays(self, context: ContextView) -> list[Tensor]:
        return replays(context, self.chunk_size, self.questions)

    def _target(self) -> float:
        target = _DEFAULT_FRACTION if self.byte_fraction is None else self.byte_fraction
        if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target <= 1:
            raise ValueError(
                f"byte_fraction must be above 0 and at most 1, such as 1/32; got {target!r}."
            )
        return target

    def _bits(self) -> tuple[int, int]:
        """For keys and for values: 3 at 1/32, and one more each time that the bytes double."""
        bits = 8 + round(math.log2(self._target()))
        return self.key_bits or max(3, bits), self.value_bits or max(2, bits)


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

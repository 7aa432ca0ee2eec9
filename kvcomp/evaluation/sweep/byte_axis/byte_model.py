"""The bytes that a press will store, for any budget and context, from two contexts that it made.

They are a fixed part, plus a part for each kept entry.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction

from kvcomp.cache.segment import position_type
from kvcomp.engine.context import Context
from kvcomp.model.parts import ModelParts


@dataclass(frozen=True)
class _Layer:
    heads: int
    entry_bytes: int  # of a key and a value in 16 bits
    reach: int | None  # the most tokens that its window holds
    chunk_size: int | None  # if it holds only the chunk that the next token lies in

    def reachable(self, tokens: int) -> int:
        """In all heads together."""
        if self.chunk_size is not None:
            return self.heads * (tokens % self.chunk_size)
        return self.heads * min(tokens, tokens if self.reach is None else self.reach)


@dataclass(frozen=True)
class ByteModel:
    layers: tuple[_Layer, ...]
    fixed_bytes: Fraction
    slope: Fraction  # the bytes that are stored for each byte that the kept entries take in 16 bits
    position_bytes: int  # that the slope includes for each entry
    pools_layers: bool  # what a sliding layer cannot use of the budget goes to the other layers

    @classmethod
    def of(cls, small: Context, large: Context, budget: int, parts: ModelParts) -> "ByteModel":
        """From one prompt at two sizes. The larger had a `budget` that is beyond any window."""
        entries, kept = large.stack.entries, _kept_bytes(large)
        if kept <= _kept_bytes(small) or large.stack.own_bytes <= small.stack.own_bytes:
            raise ValueError(
                "The press stores no fewer bytes of a text when it is given a smaller size, so "
                "byte_fraction cannot size it."
            )
        slope = Fraction(large.stack.own_bytes - small.stack.own_bytes, kept - _kept_bytes(small))
        layers = []
        for index, reach in large.reachable.items():
            segment, slides = large.stack.layers[index][0], reach < large.length
            entry_bytes, chunk_size = 2 * sum(segment.sizes), parts.layers[index].chunk_size
            layers.append(_Layer(segment.heads, entry_bytes, reach if slides else None, chunk_size))
        fixed, positions = large.stack.own_bytes - slope * kept, position_type(large.length)
        by_layer = cls(tuple(layers), fixed, slope, positions.itemsize, pools_layers=False)
        return min(
            (by_layer, replace(by_layer, pools_layers=True)),
            key=lambda model: abs(model._kept(large.length, budget)[0] - entries),
        )

    def fraction(self, tokens: int, budget: int) -> float:
        """The byte fraction of a context of so many tokens, at this budget."""
        entries, kept = self._kept(tokens, budget)
        wider_positions = entries * (position_type(tokens).itemsize - self.position_bytes)
        stored = self.fixed_bytes + self.slope * kept + wider_positions
        return float(stored / self._kept(tokens, tokens)[1])

    def budget(self, tokens: int, byte_fraction: float) -> int:
        """The largest that stays within the byte fraction; 0 if there is none."""
        budgets = range(1, tokens + 1)
        return bisect_right(budgets, byte_fraction, key=lambda x: self.fraction(tokens, x))

    def _kept(self, tokens: int, budget: int) -> tuple[int, Fraction]:
        """The entries that a budget keeps, and their bytes in 16 bits."""
        offered = tokens if self.pools_layers else min(tokens, budget)
        entries = sum(layer.reachable(offered) for layer in self.layers)
        size = sum(layer.reachable(offered) * layer.entry_bytes for layer in self.layers)
        kept = min(entries, budget * sum(layer.heads for layer in self.layers))
        return kept, Fraction(size * kept, entries)


def _kept_bytes(context: Context) -> int:
    """What its entries would take in 16 bits."""
    stack = context.stack
    return sum(2 * sum(x.sizes) * len(x.keys) for i in stack.layers for x in stack.segments(i))

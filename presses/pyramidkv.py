"""PyramidKV (arXiv 2406.02069)."""

import warnings
from dataclasses import dataclass
from fractions import Fraction

from kvcomp import LayerView
from presses._checks import check_range
from presses._maths import decimal
from presses.snapkv import SnapKVPress


@dataclass
class PyramidKVPress(SnapKVPress):
    """Score as SnapKV does, with budgets that fall evenly from the first layer to the last.

    The other arguments are those of [`SnapKVPress`][presses.SnapKVPress].

    Args:
        beta: The last layer keeps `1 / beta` of the mean budget.
    """

    beta: float = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("beta", self.beta, 1, 1e9)

    @property
    def _queries_read(self) -> int:
        return self.window_size  # as SnapKV; a declaration is not inherited

    def quota(self, layer: LayerView) -> int:
        tokens = layer.length
        if super().quota(layer) == tokens:
            return tokens
        mean = Fraction(self.budget or tokens * (1 - decimal(self.compression_ratio)))
        high = min(2 * mean - mean / decimal(self.beta), Fraction(tokens - self.window_size))
        low = 2 * mean - high
        if not high >= low >= self.window_size:
            warnings.warn(
                f"PyramidKVPress gives every layer the same budget: no pyramid with "
                f"beta={self.beta} leaves room for window_size={self.window_size} at this size.",
                stacklevel=1,
            )
            return max(1, round(mean))
        return round(high - layer.index * (high - low) / max(1, layer.num_layers - 1))

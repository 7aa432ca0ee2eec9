"""PyramidKV (arXiv 2406.02069)."""

from dataclasses import dataclass
from fractions import Fraction

from kvcomp import LayerView
from presses._arguments import check_range
from presses._maths import decimal
from presses.snapkv import SnapKVPress


@dataclass
class PyramidKVPress(SnapKVPress):
    """Score as SnapKV does, with budgets that fall evenly from the first layer to the last.

    The other arguments are those of [`SnapKVPress`][presses.SnapKVPress].

    Args:
        beta: The last layer keeps `1 / beta` of the mean budget. If that is less than the window,
            it keeps the window, and `1 / beta` of the rest of the mean budget. A budget within
            the window is treated so with half of it in the window's place.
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
        window, beta = self.window_size, decimal(self.beta)
        high = min(2 * mean - mean / beta, Fraction(tokens - window))
        if not mean <= high <= 2 * mean - window:
            # As in the authors' code, every layer has the window, and the rest makes the pyramid.
            common = window if mean > window else mean / 2
            high = min(2 * mean - common - (mean - common) / beta, Fraction(tokens))
        depth = Fraction(layer.index, max(1, layer.num_layers - 1))
        return max(1, round(high - 2 * depth * (high - mean)))

"""AdaKV (arXiv 2407.11550)."""

from dataclasses import dataclass

from torch import Tensor

from kvcomp import LayerView
from presses._arguments import check_range
from presses._maths import decimal
from presses._wrappers import ScorerWrapper


@dataclass
class AdaKVPress(ScorerWrapper):
    """Let the heads of a layer compete for its budget, so that some keep more than others.

    Args:
        press: The scorer, with the ratio or the budget.
        alpha_safeguard: The share of its even budget that each head keeps, whatever it scores.
    """

    alpha_safeguard: float = 0.2
    _queries_read = 0
    in_bulk = True
    takes_any_length = True
    _calls_rank = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("alpha_safeguard", self.alpha_safeguard, 0, 1)

    def choose(self, layer: LayerView, quota: int) -> Tensor:
        return self.allocate(layer, self.press.rank(layer), quota)

    def safeguard(self, quota: int) -> int:
        """Return how many tokens each head keeps, whatever the other heads score."""
        share = decimal(self.alpha_safeguard)
        return max(1, int(share * quota)) if share else 0

    def allocate(self, layer: LayerView, ranks: Tensor, quota: int) -> Tensor:
        safe = layer.top(ranks, self.safeguard(quota)) & layer.evictable
        layers = len(layer.indices)
        pooled = (ranks + safe * ranks.numel()).view(layers, -1)
        return layer.top(pooled, len(ranks) // layers * quota).view_as(ranks)

"""AdaKV (arXiv 2407.11550)."""

from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from kvcomp import LayerView
from presses._wrapper import ScorerWrapper


@dataclass
class AdaKVPress(ScorerWrapper):
    """Let a layer's heads compete for its budget, each sure of a share `alpha_safeguard`."""

    alpha_safeguard: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.alpha_safeguard <= 1:
            raise ValueError(f"alpha_safeguard must be from 0 to 1; got {self.alpha_safeguard!r}.")

    def compress(self, layer: LayerView) -> LayerView:
        quota = self.press.quota(layer)
        if quota >= layer.keys.shape[1]:
            return layer
        return layer.keep(self.allocate(layer, self.press.rank(layer), quota))

    def safeguard(self, quota: int) -> int:
        """The tokens that each head keeps whatever the others score."""
        share = Fraction(str(self.alpha_safeguard))
        return max(1, int(share * quota)) if share else 0

    def allocate(self, layer: LayerView, ranks: Tensor, quota: int) -> Tensor:
        safe = layer.top(ranks, self.safeguard(quota)) & layer.reachable
        pooled = (ranks + safe * ranks.numel()).view(1, -1)
        return layer.top(pooled, len(ranks) * quota).view_as(ranks)

"""TOVA (arXiv 2401.06104)."""

from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._maths import attention_sum


class TOVAPress(ScorerPress):
    """Keep what the last token attends to, averaged over all heads, and that token."""

    def score(self, layer: LayerView) -> Tensor:
        attention = attention_sum(layer, last=1)
        table = attention.new_zeros(len(attention), layer.seen).scatter_(
            1, layer.positions, attention
        )
        return table.mean(0)[layer.positions]  # by position: heads may hold different tokens

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=1)

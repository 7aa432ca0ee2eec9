"""TOVA (arXiv 2401.06104)."""

from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._maths import attention_sum, mean_over_heads


class TOVAPress(ScorerPress):
    """Keep what the last token attends to, averaged over all heads, and that token."""

    _queries_read = 1
    in_bulk = True
    takes_any_length = True

    def score(self, layer: LayerView) -> Tensor:
        return mean_over_heads(attention_sum(layer, last=1), layer)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=1)

"""Observed attention (related to H2O, arXiv 2306.14048)."""

from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._maths import attention_sum


class ObservedAttentionPress(ScorerPress):
    """Keep the tokens with the most attention, on average over the queries that follow them."""

    in_bulk = True

    def score(self, layer: LayerView) -> Tensor:
        first, last = layer.query_positions[0], layer.query_positions[-1]
        return attention_sum(layer) / (last + 1 - layer.positions.clamp(min=first))

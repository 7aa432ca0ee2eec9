"""Key norm (arXiv 2406.11430)."""

from torch import Tensor

from kvcomp import LayerView, ScorerPress


class KnormPress(ScorerPress):
    """Keep the shortest keys, which tend to draw attention."""

    _queries_read = 0
    in_bulk = True
    takes_any_length = True

    def score(self, layer: LayerView) -> Tensor:
        return -layer.keys.float().norm(dim=-1)

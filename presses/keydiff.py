"""KeyDiff (arXiv 2504.15364)."""

import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress


class KeyDiffPress(ScorerPress):
    """Keep the keys that point furthest from the head's mean direction."""

    _queries_read = 0
    in_bulk = True
    takes_any_length = True

    def score(self, layer: LayerView) -> Tensor:
        keys = layer.keys.float()
        anchor = F.normalize(keys, dim=-1).mean(dim=1, keepdim=True)
        return -F.cosine_similarity(keys, anchor, dim=-1)

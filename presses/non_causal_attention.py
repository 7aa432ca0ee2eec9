"""Non-causal attention, from Compactor (arXiv 2507.08143)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._maths import box, product, standardised


@dataclass
class NonCausalAttnPress(ScorerPress):
    """Keep what draws attention within its chunk, with no causal mask and no 1/√D.

    Args:
        chunk_size: The number of tokens in a chunk.
    """

    chunk_size: int = 256
    prefill_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk_size", self.chunk_size, least=1)

    def score(self, layer: LayerView) -> Tensor:
        sums = []
        chunks = (x.split(self.chunk_size, dim=1) for x in (layer.query_columns(), layer.keys))
        for columns, keys in zip(*chunks, strict=True):
            queries = layer.queries.take_along_dim(columns[:, None, :, None], dim=2)
            logits = product(queries.flatten(1, 2), keys.mT).unflatten(1, queries.shape[1:3])
            attention = logits.softmax(-1).sum(2).mean(1)
            sums.append(attention + 1 - keys.shape[1] / self.chunk_size)  # what a short chunk lacks
        return standardised(box(torch.cat(sums, dim=1) * layer.values.float().norm(dim=-1), 3))

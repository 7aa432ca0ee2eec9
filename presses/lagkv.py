"""LagKV (arXiv 2504.04704)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count


@dataclass
class LagKVPress(ScorerPress):
    """Keep the tokens that stand out when each block is scaled by the range of the next.

    Args:
        n_sink: The number of first tokens that are protected.
        lag_size: The number of tokens in a block.
        cross_scoring: Whether scores are compared across blocks. Otherwise only a token's rank in
            its block counts, so every block keeps the same share.
    """

    n_sink: int = 4
    lag_size: int = 128
    cross_scoring: bool = False
    _queries_read = 0
    in_bulk = True
    takes_any_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_sink", self.n_sink)
        check_count("lag_size", self.lag_size, least=1)

    def score(self, layer: LayerView) -> Tensor:
        tokens, blocks = layer.keys.shape[1], self._blocks(layer)
        if blocks < 2:
            order = torch.arange(tokens, device=layer.keys.device) - self.n_sink
            return (order / max(1, tokens - self.n_sink)).expand_as(layer.positions)
        scores = (self._spread(layer.keys, blocks) + self._spread(layer.values, blocks)) / 2
        if not self.cross_scoring:
            scores = scores.argsort(stable=True).argsort() / self.lag_size
        scores = scores.flatten(1)
        return F.pad(scores, (self.n_sink, tokens - self.n_sink - scores.shape[1]), value=1)

    def protected(self, layer: LayerView) -> Tensor:
        blocks = self._blocks(layer)
        unscored = layer.keys.shape[1] - self.n_sink - (blocks - 1) * self.lag_size
        return layer.edges(first=self.n_sink, last=unscored if blocks >= 2 else 0)

    def _blocks(self, layer: LayerView) -> int:
        return (layer.keys.shape[1] - self.n_sink) // self.lag_size

    def _spread(self, vectors: Tensor, blocks: int) -> Tensor:
        vectors = vectors[:, self.n_sink : self.n_sink + blocks * self.lag_size].float()
        vectors = vectors.unflatten(1, (blocks, self.lag_size))
        low, high = vectors[:, 1:].aminmax(dim=2, keepdim=True)
        scaled = torch.where(high > low, (vectors[:, :-1] - low) / (high - low), 0)
        return scaled.std(-1).softmax(-1)

"""Expected attention (arXiv 2510.00636)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_range


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keep what future queries will attend to, if they are Gaussian like the context's own.

    Args:
        n_future_positions: The number of positions ahead over which RoPE is averaged.
        n_sink: The number of first tokens that are protected, and whose queries are left out.
        use_covariance: Whether the queries' covariance counts, beside their mean.
        use_vnorm: Whether each score is multiplied by the norm of the token's value.
        epsilon: A number that is added to the attention before that multiplication.
    """

    n_future_positions: int = 512
    n_sink: int = 4
    use_covariance: bool = True
    use_vnorm: bool = True
    epsilon: float = 0.0
    in_bulk = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_future_positions", self.n_future_positions, least=1)
        check_count("n_sink", self.n_sink)
        check_range("epsilon", self.epsilon, 0)

    def query_statistics(self, layer: LayerView) -> tuple[Tensor, Tensor]:
        """Return the mean `[H, G, D]` and covariance `[H, G, D, D]` of the queries before RoPE."""
        counted = after_sinks(layer, self.n_sink)
        mean = mean_query(layer, counted)
        centred = (layer.queries_before_rope.float() - mean[:, :, None]).masked_fill_(~counted, 0)
        return mean, centred.mT @ centred / counted.sum(2, keepdim=True)

    def score(self, layer: LayerView) -> Tensor:
        if layer.keys.shape[1] <= self.n_sink:
            return torch.zeros_like(layer.positions)
        mean, covariance = self.query_statistics(layer)
        rotation = future_rotation(layer, self.n_future_positions)
        keys = layer.keys[:, self.n_sink :].float() @ rotation.T * layer.scale  # turned back
        logits = mean @ keys.mT
        for group in range(logits.shape[1]) if self.use_covariance else ():
            logits[:, group] += ((keys @ covariance[:, group]) * keys).sum(-1) / 2
        scores = logits.softmax(-1).mean(1)
        if self.use_vnorm:
            scores = (scores + self.epsilon) * layer.values[:, self.n_sink :].float().norm(dim=-1)
        return F.pad(scores, (self.n_sink, 0))

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(first=self.n_sink)


def after_sinks(layer: LayerView, n_sink: int) -> Tensor:
    """A mask `[H, 1, Q, 1]` of the queries that count. The sinks' queries are unlike all others."""
    by_layer = layer.positions[:, n_sink].view(len(layer.indices), -1)
    first = by_layer.amin(1, keepdim=True).expand_as(by_layer).flatten()
    return (layer.query_positions >= first[:, None])[:, None, :, None]


def mean_query(layer: LayerView, counted: Tensor) -> Tensor:
    """`[H, G, D]` before RoPE, in float32."""
    queries = layer.queries_before_rope.where(counted, 0)
    return queries.float().sum(2) / counted.sum(2)


def future_rotation(layer: LayerView, count: int) -> Tensor:
    first = layer.next_position_id
    return layer.mean_rotation(torch.arange(first, first + count, device=layer.keys.device))

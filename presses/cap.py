"""CAP (arXiv 2604.25975)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_range
from presses.expected_attention import after_sinks, future_rotation, mean_query


@dataclass
class CapPress(ScorerPress):
    """Keep the values that add most information, weighted by their keys' likely relevance.

    Args:
        tau: How sharply keys that point along the mean future query are preferred.
        n_future_positions: The number of positions ahead over which RoPE is averaged.
        n_sink: The number of first tokens that are protected.
        epsilon: A small number that is added to each value's weight.
    """

    tau: float = 5.0
    n_future_positions: int = 512
    n_sink: int = 4
    epsilon: float = 1e-6
    in_bulk = True
    differs_from_paper = "cosine weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("tau", self.tau, 0)
        check_count("n_future_positions", self.n_future_positions, least=1)
        check_count("n_sink", self.n_sink)
        check_range("epsilon", self.epsilon, 0)

    def score(self, layer: LayerView) -> Tensor:
        if layer.keys.shape[1] <= self.n_sink:
            return torch.zeros_like(layer.positions)
        keys, values = (x[:, self.n_sink :].float() for x in (layer.keys, layer.values))
        query = mean_query(layer, after_sinks(layer, self.n_sink))
        query = query @ future_rotation(layer, self.n_future_positions)
        cosines = (F.normalize(query, dim=-1) @ F.normalize(keys, dim=-1).mT).clamp(-1, 1)
        weights = (self.tau * (cosines - cosines.amax(-1, keepdim=True))).exp()  # [H, G, T]
        identity, scores = torch.eye(values.shape[2], device=values.device), []
        for weight in weights.unbind(1):
            capacity = identity + values.mT @ (values * (weight[..., None] + self.epsilon))
            # It is never singular, and checking that would wait for the device.
            solved = torch.linalg.solve_ex(capacity, values.mT).result
            scores.append(weight * (solved.mT * values).sum(-1))
        return F.pad(torch.stack(scores).mean(0), (self.n_sink, 0))

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(first=self.n_sink)

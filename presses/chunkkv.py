"""ChunkKV (arXiv 2502.00299)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, check_count, kept_count
from presses._wrappers import ScorerWrapper, best_first, by_token, has_own_quota


@dataclass
class ChunkKVPress(ScorerWrapper):
    """Keep whole chunks, the same in all heads, by their mean score.

    Args:
        press: The scorer, with the ratio or the budget.
        chunk_length: The number of tokens in a chunk.
    """

    chunk_length: int = 20
    _queries_read = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk_length", self.chunk_length, least=1)

    @torch.no_grad()  # it only chooses
    def choose(self, layer: LayerView, quota: int) -> Tensor:
        size = self.chunk_length
        budget = quota if has_own_quota(self.press, layer) else self.budget
        if layer.length < size or (budget is not None and budget < size):
            return layer.top(self.press.rank(layer), quota)
        positions, scores, priorities = by_token(self.press, layer)
        count = kept_count(math.ceil(layer.length / size), self.compression_ratio)
        if budget is not None:
            count = budget // size
        best = best_first(*chunk_scores(scores, priorities, size))[:count]
        chunk_of = torch.arange(len(positions), device=positions.device) // size
        return torch.isin(layer.positions, positions[torch.isin(chunk_of, best)])


def chunk_scores(scores: Tensor, priorities: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each chunk's mean score and highest priority. The last may be short."""
    short = (0, -len(scores) % size)
    means = F.pad(scores, short, value=torch.nan).view(-1, size).nanmean(1)
    return means, F.pad(priorities, short).view(-1, size).amax(1)

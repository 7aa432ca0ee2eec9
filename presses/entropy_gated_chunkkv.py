"""ChunkKV that keeps only the peaks of a chunk whose score is in a few tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, check_count
from presses._wrappers import ScorerWrapper, best_first, by_token
from presses.chunkkv import chunk_scores


@dataclass
class EntropyGatedChunkKVPress(ScorerWrapper):
    """Keep the best chunks, but only the peaks of a chunk whose score lies in a few tokens.

    Such a chunk has a mean score of at least the median, and an entropy below the median.

    Args:
        press: The scorer, with the ratio or the budget.
        chunk_length: The number of tokens in a chunk.
        low_entropy_chunk_length: The number of tokens that are kept of a chunk of low entropy.
    """

    chunk_length: int = 10
    low_entropy_chunk_length: int = 4
    _queries_read = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("low_entropy_chunk_length", self.low_entropy_chunk_length, least=1)
        check_count("chunk_length", self.chunk_length, least=self.low_entropy_chunk_length + 1)

    @torch.no_grad()  # it only chooses
    def choose(self, layer: LayerView, quota: int) -> Tensor:
        positions, scores, priorities = (x.cpu() for x in by_token(self.press, layer))
        if not len(scores):  # as in a layer with chunked attention, at the end of a chunk
            return torch.zeros_like(layer.reachable)
        size = self.chunk_length
        means, highest = chunk_scores(scores, priorities, size)
        entropies = torch.stack([_entropy(chunk) for chunk in scores.split(size)])
        spiky = (means >= means.median()) & (entropies < entropies.median())

        wanted, by_score = [], best_first(scores, priorities)
        places = by_score.argsort()
        for chunk in best_first(means, highest).tolist():
            own = places[chunk * size : (chunk + 1) * size].argsort() + chunk * size
            wanted += own[: self.low_entropy_chunk_length if spiky[chunk] else size].tolist()
        protected = by_score[: int((priorities > 0).sum())].tolist()
        chosen = list(dict.fromkeys(protected + wanted + by_score.tolist()))[:quota]
        return torch.isin(layer.positions, positions[chosen].to(layer.positions.device))


def _entropy(scores: Tensor) -> Tensor:
    if len(scores) == 1:
        return scores.new_zeros(())
    scores = scores - scores.min().clamp(max=0)
    shares = scores / (scores.sum() + 1e-8)
    return (-(shares * (shares + 1e-8).log()).sum() / math.log(len(scores))).clamp(0, 1)

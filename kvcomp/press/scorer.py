"""Presses that score tokens and keep the best."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvcomp.press.base import Press
from kvcomp.press.budget import check_size, kept_count
from kvcomp.press.view import LayerView


@dataclass
class ScorerPress(Press):
    """Each head keeps its highest scores. Subclasses write `score`.

    `compression_ratio` is the share of tokens removed. Or give `budget`, the tokens per head.
    """

    compression_ratio: float = 0.0
    budget: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_size(self.compression_ratio, self.budget)

    def score(self, layer: LayerView) -> Tensor:
        """`[kv_heads, tokens]`; higher is kept."""
        raise NotImplementedError(f"{type(self).__name__} does not define score(layer).")

    def protected(self, layer: LayerView) -> Tensor | None:
        """Tokens that outrank every score: a mask, or priorities such as `layer.edges(...)`."""
        return None

    def quota(self, layer: LayerView) -> int:
        """How many tokens each head keeps, protected ones included."""
        check_size(self.compression_ratio, self.budget)  # a subclass may skip __post_init__
        if self.budget is not None:
            return min(self.budget, layer.length)
        return kept_count(layer.length, self.compression_ratio)

    def rank(self, layer: LayerView) -> Tensor:
        """`[kv_heads, tokens]`: `layer.rank` of this press's scores and protection."""
        return layer.rank(*self.scores_and_priorities(layer))

    def scores_and_priorities(self, layer: LayerView) -> tuple[Tensor, Tensor]:
        """`score` and `protected`, checked, for any view: uneven heads are scored one by one."""
        scores = torch.zeros(layer.positions.shape, dtype=torch.float64, device=layer.keys.device)
        priorities = torch.zeros_like(layer.positions)
        for place, part in layer.even_parts():
            scores[place] = self._checked(self.score(part), part)
            if (protected := self.protected(part)) is not None:
                priorities[place] = protected
        return scores, priorities

    def compress(self, layer: LayerView) -> LayerView:
        quota = self.quota(layer)
        if quota >= layer.keys.shape[1]:
            return layer
        return layer.keep_top(self.rank(layer), quota)

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> "ScorerPress":
        check_size(compression_ratio, budget)
        twin = copy.copy(self)
        twin.compression_ratio, twin.budget = compression_ratio, budget
        return twin

    def _checked(self, scores: Any, layer: LayerView) -> Tensor:
        where, shape = (
            f"{type(self).__name__}.score, in layer {layer.index},",
            layer.positions.shape,
        )
        if not isinstance(scores, Tensor) or scores.shape != shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"{where} must return shape [kv_heads, tokens] = {list(shape)}; got {got}."
            )
        if scores.isnan().any():
            raise ValueError(f"{where} returned NaN for {int(scores.isnan().sum())} entries.")
        return scores

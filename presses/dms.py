"""Threshold eviction, after Dynamic Memory Sparsification (arXiv 2506.05345)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kvcomp import LayerView, Progress, ScorerPress, check_count
from presses._arguments import OtherwiseSized
from presses._wrappers import check_repeatable, check_scorer

_SCORE = "dms score"


@dataclass
class DMSPress(OtherwiseSized):
    """Score each token as it arrives, and evict it later if its score is under a threshold.

    Args:
        press: The scorer. Its own ratio is not used.
        threshold: The lowest score that is kept. It must be given.
        sliding_window_size: The number of newest tokens that stay, whatever they score.
        decoding: Whether it also evicts while decoding.
    """

    press: ScorerPress
    threshold: float | None = None
    sliding_window_size: int = 128
    decoding: bool = False
    _sized_by = "its threshold"

    def __post_init__(self) -> None:
        check_scorer(self, self.press)
        if self.decoding:
            check_repeatable(self, self.press)
        if not isinstance(self.threshold, int | float) or math.isnan(self.threshold):
            raise ValueError(
                f"DMSPress needs a threshold on its press's scores; got {self.threshold!r}."
            )
        check_count("sliding_window_size", self.sliding_window_size)

    @property
    def decodes(self) -> bool:
        return self.decoding

    def due(self, progress: Progress) -> bool:
        return True

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        first = layer.seen - layer.new_tokens
        new = layer.section(first, layer.seen)
        scores = layer.notes.get(_SCORE, layer.positions * torch.nan)
        fresh = self.press.scores(new).float()
        fresh = F.pad(fresh, (scores.shape[1] - fresh.shape[1], 0))  # a head's newest come last
        layer.notes[_SCORE] = scores = fresh.where(layer.positions >= first, scores)
        recent = layer.positions >= layer.seen - self.sliding_window_size
        return layer.keep(recent | ~(scores < (self.threshold or 0)))

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.compress(layer)

"""CriticalKV with AdaKV's budgets (arXiv 2502.03805)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView
from presses._maths import decimal
from presses.adakv import AdaKVPress
from presses.criticalkv import check_stages, second_stage


@dataclass
class CriticalAdaKVPress(AdaKVPress):
    """Give each head as many tokens as AdaKV would, and choose them in CriticalKV's two stages.

    The other arguments are those of [`AdaKVPress`][presses.AdaKVPress].

    Args:
        epsilon: A small number that is added to the scores in the second stage.
        first_stage_ratio: The share of a head's tokens that are chosen by their score alone.
    """

    epsilon: float = 1e-4
    first_stage_ratio: float = 0.5
    _queries_read = 0
    _calls_rank = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_stages(self)

    @torch.no_grad()  # it only chooses
    def choose(self, layer: LayerView, quota: int) -> Tensor:
        scores, priorities = self.press.scores(layer), self.press.priorities(layer)
        ranks = layer.rank(scores, priorities)
        counts = self.allocate(layer, ranks, quota).sum(1)
        share = decimal(self.first_stage_ratio)
        sure = [max(self.safeguard(quota), int(share * count)) for count in counts.tolist()]
        first = layer.top(ranks, torch.tensor(sure))
        second = layer.rank(second_stage(layer, scores, self.epsilon), 2 * priorities + first)
        return layer.top(second, counts)

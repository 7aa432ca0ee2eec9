"""CriticalKV (arXiv 2502.03805)."""

from typing import Any

from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._arguments import check_range
from presses._maths import decimal, projected_norms
from presses._wrappers import InnerSize, check_scorer, has_own_quota


class CriticalKVPress(InnerSize, ScorerPress):
    """Fill part of the budget by attention, and the rest by attention times effect on the output.

    Args:
        press: A scorer whose scores are like attention, with the ratio or the budget.
        epsilon: A small number that is added to the scores in the second stage.
        first_stage_ratio: The share of the budget that is filled by the scores alone.
    """

    _queries_read = 0

    def __init__(
        self, press: ScorerPress, epsilon: float = 1e-4, first_stage_ratio: float = 0.5
    ) -> None:
        self.press, self.epsilon, self.first_stage_ratio = press, epsilon, first_stage_ratio
        check_stages(self)

    def __repr__(self) -> str:
        return f"CriticalKVPress({self.press!r}, {self.epsilon}, {self.first_stage_ratio})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def quota(self, layer: LayerView) -> int:
        return self.press.quota(layer)

    def score(self, layer: LayerView) -> Tensor:
        attention = self.press.scores(layer)
        kept = self.budget or layer.length * (1 - decimal(self.compression_ratio))
        if has_own_quota(self.press, layer):
            kept = self.quota(layer)
        count = max(1, int(kept * decimal(self.first_stage_ratio))) if self.first_stage_ratio else 0
        first = layer.top(layer.rank(attention, self.press.priorities(layer)), count)
        second = second_stage(layer, attention, self.epsilon)
        return second.where(~first, 2 * second.abs().max() + 1)

    def protected(self, layer: LayerView) -> Tensor | None:
        return self.press.protected(layer)


def second_stage(layer: LayerView, attention: Tensor, epsilon: float) -> Tensor:
    """Negative scores are raised first, or a larger effect on the output would lower them."""
    attention = attention - attention.nan_to_num(neginf=0).amin(1, keepdim=True).clamp(max=0)
    return (attention + epsilon) * projected_norms(layer, order=1).mean(1)


def check_stages(outer: Any) -> None:
    check_scorer(outer, outer.press)
    check_range("epsilon", outer.epsilon, 0)
    check_range("first_stage_ratio", outer.first_stage_ratio, 0, 1)
    if getattr(outer.press, "use_vnorm", False):
        outer.differs_from_paper = "value norms twice"

"""What presses that contain other presses have in common."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvcomp import LayerView, Press, ScorerPress, SizedPress


class InnerSize:
    """Reads and writes the `compression_ratio` and `budget` of `self.press`."""

    press: Any

    @property
    def compression_ratio(self) -> float:
        return self.press.compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, ratio: float) -> None:
        self.press = self.press.resized(ratio)

    @property
    def budget(self) -> int | None:
        return self.press.budget

    @budget.setter
    def budget(self, budget: int) -> None:
        self.press = self.press.resized(budget=budget)

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Any:
        twin = copy.copy(self)
        twin.press = self.press.resized(compression_ratio, budget)
        return twin


@dataclass
class Wrapper(InnerSize, Press):
    """Builds on the choice of any press that decides layer by layer."""

    press: Any

    def __post_init__(self) -> None:
        check_layerwise(self, self.press)


@dataclass
class ScorerWrapper(Wrapper):
    """Chooses in its own way from the scores of another press."""

    press: ScorerPress
    _calls_rank = False  # whether `choose` goes by the scorer's `rank`, and not by its `scores`

    def __post_init__(self) -> None:
        check_scorer(self, self.press, calls=["rank"] if self._calls_rank else [])

    def compress(self, layer: LayerView) -> LayerView:
        quota = self.press.quota(layer)
        if layer.fits_in(quota):
            return self.press.unpruned(layer)
        return layer.keep(self.choose(layer, quota))

    def choose(self, layer: LayerView, quota: int) -> Tensor:
        """`[H, T]`: the entries to keep, about `quota` per head."""
        raise NotImplementedError


def replaces(press: Press, method: str, owner: type) -> bool:
    """Whether the press's method is another than the one that `owner` gives it."""
    return getattr(getattr(press, method), "__func__", None) is not getattr(owner, method)


def own_steps(scorer: ScorerPress) -> list[str]:
    """The methods in which a scorer does more than score: see `plain_when_wrapped`."""
    owners = (x for x in type(scorer).__mro__ if vars(x).get("plain_when_wrapped"))
    plain = next(owners, ScorerPress)
    return [name for name in ("compress", "finish", "rank") if replaces(scorer, name, plain)]


def has_own_quota(scorer: ScorerPress, layer: LayerView) -> bool:
    """Whether it keeps another count in this layer than its ratio or budget says."""
    return scorer.quota(layer) != SizedPress.quota(scorer, layer)


def check_scorer(outer: Press, inner: Any, calls: Sequence[str] = ()) -> None:
    """`outer` takes the scores of `inner`, and of its `own_steps` runs only those it `calls`."""
    if not isinstance(inner, ScorerPress) or inner.decodes:
        raise TypeError(
            f"{type(outer).__name__} wraps a ScorerPress that acts on the prefill; got {inner!r}."
        )
    if dropped := [name for name in own_steps(inner) if name not in calls]:
        raise TypeError(
            f"{type(outer).__name__} takes only the scores of {type(inner).__name__}, whose own "
            f"`{dropped[0]}` would not run. Put the choice into `score` and `protected`, and any "
            f"other step into a second press: ComposedPress([{type(outer).__name__}(...), step])."
        )


def check_layerwise(outer: Press, inner: Any) -> None:
    if not isinstance(inner, Press):
        raise TypeError(f"{type(outer).__name__} wraps a Press; got {inner!r}.")
    if inner.decodes or inner.has_finish:
        when = "while decoding" if inner.decodes else "after the whole prefill"
        raise TypeError(
            f"{type(outer).__name__} works layer by layer in one call, and "
            f"{type(inner).__name__} acts {when}."
        )


def check_repeatable(outer: Press, inner: Press) -> None:
    if once := inner.having("prefill_only") or inner.having("needs_question"):
        raise TypeError(
            f"{type(outer).__name__} scores again as tokens arrive, and {type(once).__name__} "
            "needs a whole prompt in one call."
        )


def by_token(press: ScorerPress, layer: LayerView) -> tuple[Tensor, Tensor, Tensor]:
    """Scores summed over heads, for methods whose heads share one choice.

    Gives the positions `[N]` that any head can still use, their sums, and their priorities.
    A protected entry counts as the highest other score, plus 1.
    """
    scores, priorities, usable = press.scores(layer), press.priorities(layer), layer.evictable
    slots = usable.flatten().nonzero()[:, 0]
    scores, priorities, held = (x.flatten()[slots] for x in (scores, priorities, layer.positions))
    if len(slots):
        best = scores.masked_fill(priorities != 0, -torch.inf).max()
        scores = torch.where(priorities > 0, best.where((priorities == 0).any(), 0) + 1, scores)
    positions, index = held.unique(return_inverse=True)
    sums = scores.new_zeros(len(positions)).index_add_(0, index, scores)
    highest = torch.zeros_like(positions).scatter_reduce_(0, index, priorities, "amax")
    return positions, sums, highest


def best_first(scores: Tensor, priorities: Tensor) -> Tensor:
    """The indices of `[N]` by falling priority, then falling score; the earlier wins a tie."""
    order = scores.argsort(descending=True, stable=True)
    return order[priorities[order].argsort(descending=True, stable=True)]

"""Presses with a ratio or a budget, and those among them that keep the best scores.

`ScorerPress.compress` is the way of most presses: `score` each entry, `rank` the scores with the
`protected` entries on top, and keep each head's `quota`. The view's methods that rank and keep are
in `entries.py`.
"""

import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvcomp.cache.gradients import gradients_on
from kvcomp.errors import UnsupportedError
from kvcomp.press.base import Press, attributes
from kvcomp.press.budget import check_size, kept_count
from kvcomp.press.gradients import holds_parameters
from kvcomp.press.layer_view import LayerView
from kvcomp.press.sharing import same_settings, shared

Sized = TypeVar("Sized", bound="SizedPress")


def check_not_overwritten(cls: type, *arguments: str) -> None:
    """Refuse a subclass that sets one of its constructor's arguments as a class attribute."""
    for name in arguments:
        if isinstance(vars(cls).get(name), int | float) and name not in cls.__annotations__:
            raise TypeError(
                f"{cls.__name__}.{name} would be overwritten by the constructor. Pass it as an "
                "argument, or make the class a dataclass and annotate it."
            )


@dataclass
class SizedPress(Press):
    """The base class of a press that is told how much to keep, by a ratio or by a budget.

    A subclass defines `compress`, and reads the number of tokens to keep from `quota`.

    Args:
        compression_ratio: The share of the tokens to remove, from 0 up to but not including 1.
        budget: The number of tokens that each KV head keeps. Give this or the ratio, not both.
    """

    compression_ratio: float = 0.0
    budget: int | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        check_not_overwritten(cls, "compression_ratio", "budget")

    def __post_init__(self) -> None:
        check_size(self.compression_ratio, self.budget)

    def __setattr__(self, name: str, value: Any) -> None:
        """A size that is assigned after the constructor's takes the place of either kind."""
        if name == "compression_ratio" and name in vars(self):
            check_size(value, None)
            if value:
                super().__setattr__("budget", None)
        elif name == "budget" and name in vars(self) and value is not None:
            check_size(0, value)
            super().__setattr__("compression_ratio", 0.0)
        super().__setattr__(name, value)

    def quota(self, layer: LayerView) -> int:
        """Return how many tokens each head of this layer keeps, beside any `layer.protected`."""
        check_size(self.compression_ratio, self.budget)  # a subclass may skip __post_init__
        if self.budget is not None:
            return min(self.budget, layer.length)
        return kept_count(layer.length, self.compression_ratio)

    def resized(self: Sized, compression_ratio: float = 0.0, budget: int | None = None) -> Sized:
        check_size(compression_ratio, budget)
        twin = copy.copy(self)
        twin.compression_ratio, twin.budget = compression_ratio, budget
        return twin


class ScorerPress(SizedPress):
    """The base class of a press in which each head keeps its highest-scoring tokens.

    A subclass defines `score`, and may define `protected`. The other methods are there for presses
    that wrap a scorer. The arguments are those of [`SizedPress`][kvcomp.SizedPress].
    """

    per_token = False
    """Set this to True if a token's score depends on that token's own input alone.

    Each token is then scored once, as it arrives, and the score is stored with it.
    """

    plain_when_wrapped = False
    """Set this if the class's own `compress`, `finish` and `rank` only share out the budget.

    A wrapper such as `AdaKVPress` takes only the scores, and otherwise refuses a scorer that has
    any of the three. It does not cover what a subclass puts in their place.
    """

    def score(self, layer: LayerView) -> Tensor:
        """Return a score `[H, T]` for each entry. Those with higher scores are kept.

        If the heads differ in length, this is called for one head at a time. So if the press has
        weights for each head, use `weights[layer.heads]`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define score(layer).")

    def protected(self, layer: LayerView) -> Tensor | None:
        """Return the entries that outrank every score, or None if there are none.

        Give a boolean mask `[H, T]`, or priorities `[H, T]` such as those of
        [`layer.edges`][kvcomp.LayerView.edges].
        """
        return None

    def compress(self, layer: LayerView) -> LayerView:
        quota = self.quota(layer)
        if layer.fits_in(quota):
            return self.unpruned(layer)
        return layer.keep_top(self.rank(layer), quota)

    def rank(self, layer: LayerView) -> Tensor:
        """Return the ranks `[H, T]` that `layer.rank` gives this press's scores and priorities.

        Ranks have no gradient. To train a scorer, use what `scores` returns.
        """
        return self._ranks(layer)

    def scores(self, layer: LayerView) -> Tensor:
        """Call `score` on any view, and return its checked result `[H, T]`.

        Heads of unequal length are scored one by one, so `score` never sees an empty slot.
        """
        # Scores that are stored, or learned, may yet be used for more than the choice at hand.
        if layer._inputs.has_gradients and (self.per_token or holds_parameters(attributes(self))):
            with gradients_on():
                return self._noted_or_new_scores(layer)
        return self._noted_or_new_scores(layer)

    def priorities(self, layer: LayerView) -> Tensor:
        """Call `protected` on any view, and return whole numbers `[H, T]`. 0 is not protected."""
        priorities = torch.zeros_like(layer.positions)
        for place, part in layer.even_parts():
            if (protected := self.protected(part)) is not None:
                priorities[place] = protected
        return priorities

    def unpruned(self, layer: LayerView) -> LayerView:
        """Return the layer with all its entries. A `per_token` press first notes their scores."""
        if self.per_token:
            self.scores(layer)
        return layer

    @shared
    @torch.no_grad()  # ranks have no gradient
    def _ranks(self, layer: LayerView) -> Tensor:
        return layer.rank(self.scores(layer), self.priorities(layer))

    def _noted_or_new_scores(self, layer: LayerView) -> Tensor:
        if not self.per_token:
            return self._scores(layer)
        name = f"{type(self).__name__} score"
        if name not in layer.notes:
            scores = self._scores(layer).float()
        elif layer._is_whole:  # no entry has come since they were noted
            scores = layer.notes[name].clone()
        else:
            scores = layer.notes[name].masked_fill(layer.positions < 0, 0)
            missing = scores.isnan()
            new = layer._part(missing)
            if new.positions.numel():
                fresh = self._scores(new)[new.positions >= 0].float()
                scores = scores.masked_scatter(missing, fresh)
        layer.notes[name] = scores
        return scores

    @shared
    def _scores(self, layer: LayerView) -> Tensor:
        scores = torch.zeros(layer.positions.shape, device=layer.keys.device)
        for place, part in layer.even_parts():
            own = self._checked(self.score(part), part)
            scores = scores.to(torch.promote_types(scores.dtype, own.dtype))
            scores[place] = own
        return scores

    def _checked(self, scores: Any, layer: LayerView) -> Tensor:
        name, shape = f"{type(self).__name__}.score", layer.positions.shape
        if not isinstance(scores, Tensor) or scores.shape != shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"{name}, in layer {layer.index}, must return shape [kv_heads, tokens] = "
                f"{list(shape)}; got {got}."
            )
        message = f"{name}, in layer {{layer}}, returned NaN for {{count}} entries."
        layer._check(scores.isnan(), message)
        return scores

    def _check_inside(self, outermost: Press) -> None:
        """A press around a scorer may take only its scores, so it needs no `finish`."""
        if not self.per_token:
            return
        for other in outermost.walk():
            if type(other) is type(self) and not same_settings(self, other):
                raise UnsupportedError(
                    f"{type(outermost).__name__} holds two {type(self).__name__} with different "
                    "settings. A token's score is stored under the class's name, so the second "
                    "would read the first's. Make one of them a subclass."
                )

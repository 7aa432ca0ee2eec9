"""vAttention (arXiv 2510.05688)."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from operator import attrgetter
from statistics import NormalDist
from typing import Any, ClassVar

import torch
from torch import Tensor

from kvcomp import (
    ContextKeys,
    LayerView,
    Pages,
    QueryView,
    Selection,
    SelectorPress,
    UnsupportedError,
    check_count,
)
from presses._arguments import check_range
from presses._maths import at_edges, ranks_of
from presses._wrappers import InnerSize, check_layerwise, replaces


@dataclass
class VAttentionPress(InnerSize, SelectorPress):
    """Read what another selector chooses, and a random sample that stands for all the rest.

    Each query head samples enough for its softmax's denominator to be within `epsilon`, with a
    probability of about 1 − `delta` on either side. The sinks, the window and the sample are read
    besides the other selector's budget, and all with their stored keys.

    Args:
        press: The selector. Its size, `dense_layers`, `dense_question` and `on_host` apply.
        epsilon: The relative error that the denominator may have.
        delta: The probability with which it may err by more, in one direction.
        pilot_share: The share of the other entries from which the sample's size is estimated.
        sinks: The number of first entries that are always read.
        window: The same for the newest entries.
    """

    press: SelectorPress  # type: ignore[misc]
    _: KW_ONLY
    epsilon: float = 0.05
    delta: float = 0.05
    pilot_share: float = 0.05
    sinks: int = 128
    window: int = 128
    # These are the inner press's, and so no arguments here.
    compression_ratio: ClassVar[Any]  # type: ignore[misc]
    budget: ClassVar[Any]  # type: ignore[misc]
    dense_layers: ClassVar[Any] = property(attrgetter("press.dense_layers"))  # type: ignore[misc]
    dense_question: ClassVar[Any] = property(attrgetter("press.dense_question"))  # type: ignore[misc]
    on_host: ClassVar[Any] = property(attrgetter("press.on_host"))  # type: ignore[misc]
    page_size: ClassVar[Any] = property(attrgetter("press.page_size"))  # type: ignore[misc]
    in_bulk = True
    takes_any_size = True

    def __post_init__(self) -> None:
        if not isinstance(self.press, SelectorPress):
            raise TypeError(f"VAttentionPress wraps a SelectorPress; got {self.press!r}.")
        check_layerwise(self, self.press)
        check_range("epsilon", self.epsilon, 1e-9)
        check_range("delta", self.delta, 1e-9, 0.5)
        check_range("pilot_share", self.pilot_share, 0, 1)
        check_count("sinks", self.sinks)
        check_count("window", self.window)

    @property
    def only_selects(self) -> bool:
        does_more = replaces(self, "compress", VAttentionPress) or self.has_finish or self.decodes
        return self.press.only_selects and not does_more

    def compress(self, layer: LayerView) -> LayerView:
        return self.press.compress(layer)

    def page_size_for(self, tokens: int) -> int:
        return self.press.page_size_for(tokens)

    def tables(self, context: ContextKeys) -> Mapping[str, Tensor]:
        return self.press.tables(context)

    def index(self, pages: Pages) -> Mapping[str, Tensor]:
        return self.press.index(pages)

    def select(self, step: QueryView) -> Selection:
        chosen = self.press.select(step)
        is_fixed = step.mask_of(chosen) | at_edges(step, self.sinks, self.window)
        if chosen.probabilities is not None:
            raise UnsupportedError(
                f"VAttentionPress samples beside a fixed choice, and {type(self.press).__name__} "
                "samples too."
            )
        is_other = step.visible & ~is_fixed
        others = is_other.sum(4, keepdim=True)
        pilots = (others.double() * self.pilot_share - 1e-6).ceil().long().clamp(min=2)
        pilots = pilots.minimum(others)
        is_pilot = _drawn(step, is_other, pilots)

        logits = step.logits(is_fixed | is_pilot)
        weights = (logits - logits.amax(4, keepdim=True)).exp()
        mean = _sum(weights, is_pilot) / pilots.clamp(min=1)
        variance = _sum((weights - mean).square(), is_pilot) / (pilots - 1).clamp(min=1)
        denominator = _sum(weights, is_fixed) + others * mean
        quantile = NormalDist().inv_cdf(1 - self.delta)
        wanted = variance * (quantile * others / (self.epsilon * denominator)).square()
        samples = wanted.ceil().maximum(pilots).minimum(others)

        is_read = is_fixed | _drawn(step, is_other, samples)
        selection = step.where(is_read, torch.where(is_fixed, 1.0, samples / others))
        return replace(selection, index_bytes=chosen.index_bytes)


def _drawn(step: QueryView, mask: Tensor, counts: Tensor) -> Tensor:
    """A uniform sample of so many of the entries in `mask`.

    A group's heads draw by the same numbers, so that their samples overlap and less is read.
    """
    return mask & (ranks_of(step.random()[:, :, :1].where(mask, torch.inf)) < counts)


def _sum(numbers: Tensor, mask: Tensor) -> Tensor:
    return numbers.where(mask, 0).sum(4, keepdim=True)

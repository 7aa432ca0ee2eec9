"""H2O, the heavy-hitter oracle (arXiv 2306.14048)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, Progress, SizedPress, check_count, shared
from presses._arguments import check_range
from presses._maths import decimal

_RECEIVED = "h2o attention"


@dataclass
class H2OPress(SizedPress):
    """Keep the newest tokens, and those that have received the most attention in all.

    It evicts after the prefill, and again while decoding. A ratio is a share of all the tokens seen
    so far.

    Args:
        recent_fraction: The share of what a head keeps that goes to the newest tokens.
        compression_interval: The number of tokens between two evictions.
    """

    recent_fraction: float = 0.5
    compression_interval: int = 1
    in_bulk = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("recent_fraction", self.recent_fraction, 0, 1)
        check_count("compression_interval", self.compression_interval, least=1)

    @property
    def decodes(self) -> bool:
        return True

    @property
    def differs_from_paper(self) -> str:  # type: ignore[override]
        differences = {
            "growing budget": self.budget is None,
            f"evicts every {self.compression_interval} tokens": self.compression_interval > 1,
        }
        return ", ".join(words for words, holds in differences.items() if holds)

    @property
    def lookback(self) -> None:
        return None  # every query since the last eviction, so that each counts once

    @property
    def takes_any_length(self) -> bool:  # type: ignore[override]
        return self.budget is not None

    def due(self, progress: Progress) -> bool:
        return progress.tokens >= self.compression_interval

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.compress(layer)

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        received = self._new_attention(layer)
        if _RECEIVED in layer.notes:
            received = received + layer.notes[_RECEIVED].nan_to_num(0)  # NaN for new entries
        layer.notes[_RECEIVED] = received
        quota = self.quota(layer)
        if layer.fits_in(quota):
            return layer
        recent = layer.edges(last=int(quota * decimal(self.recent_fraction)))
        # The newest always fit, so one sort in each head does what `layer.rank` would do in three.
        order = received.masked_fill(recent > 0, torch.inf).where(layer.reachable, -torch.inf)
        return layer.keep_top(order, quota)

    @shared
    def _new_attention(self, layer: LayerView) -> Tensor:
        return layer.attention_sums().sum(1)

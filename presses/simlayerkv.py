"""SimLayerKV (arXiv 2410.13846)."""

from dataclasses import dataclass

import torch

from kvcomp import LayerView, check_count
from presses._arguments import OtherwiseSized, check_range
from presses._maths import attention_sum


@dataclass
class SimLayerKVPress(OtherwiseSized):
    """Keep only the first and the newest tokens in a lazy layer, which attends mostly to those.

    Args:
        lazy_threshold: A layer is lazy if more than this share of its attention goes to those
            tokens. At 1, no layer is.
        n_last: The number of last tokens whose attention is measured.
        n_recent: The number of newest tokens that a lazy layer keeps.
        n_initial: The number of first tokens that a lazy layer keeps.
    """

    lazy_threshold: float = 1.0
    n_last: int = 1
    n_recent: int = 1024
    n_initial: int = 4
    _sized_by = "its lazy_threshold"

    def __post_init__(self) -> None:
        check_range("lazy_threshold", self.lazy_threshold, 0, 1)
        check_count("n_last", self.n_last, least=1)
        check_count("n_recent", self.n_recent, least=1)
        check_count("n_initial", self.n_initial)

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        if self.lazy_threshold == 1 or layer.seen <= self.n_initial + self.n_recent + self.n_last:
            return layer
        queries = min(self.n_last, len(layer.query_positions))
        attention = attention_sum(layer, last=queries) / queries
        initial, age = layer.positions < self.n_initial, layer.seen - layer.positions
        looked_at = initial | ((age > self.n_last) & (age <= self.n_last + self.n_recent))
        keeps_all = (attention * looked_at).sum(1).mean() <= self.lazy_threshold
        return layer.keep(keeps_all | initial | (age <= self.n_recent))

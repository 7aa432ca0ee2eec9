"""CAKE (arXiv 2503.12491)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, Press, SizedPress, check_count, shared
from presses._arguments import check_range
from presses._maths import box

_SCORE, _PREFERENCE = "cake score", "cake preference"


@dataclass(init=False)
class CAKEPress(SizedPress):
    """Give more of one budget to the layers whose attention is more spread out and less steady.

    Args:
        cache_size: The tokens that a head keeps on average, unless a ratio or a budget is given.
        window_size: The number of last tokens whose attention is measured. They are protected.
        tau1: A layer's share grows with its attention's entropy, to the power `1 / tau1`.
        tau2: A layer's share grows with its attention's variance, to the power `1 / tau2`.
        gamma: A token's score is its mean attention, plus `gamma` times the variance of that.
        cascading: Whether earlier layers shrink while the prefill goes on, to free memory sooner.
    """

    cache_size: int | None = 1024
    window_size: int = 32
    tau1: float = 1.0
    tau2: float = 1.0
    gamma: float = 200.0
    cascading: bool = False
    differs_from_paper = "prefill only"

    def __init__(
        self,
        cache_size: int = 1024,
        window_size: int = 32,
        tau1: float = 1.0,
        tau2: float = 1.0,
        gamma: float = 200.0,
        cascading: bool = False,
        *,
        compression_ratio: float | None = None,
        budget: int | None = None,
    ) -> None:
        super().__init__(compression_ratio or 0.0, budget=budget)
        check_count("window_size", window_size, least=2)
        self.cache_size = cache_size if compression_ratio is None and budget is None else None
        if self.cache_size is not None:
            check_count("cache_size", cache_size, least=window_size)
        for name, value, least in (("tau1", tau1, 1e-6), ("tau2", tau2, 1e-6), ("gamma", gamma, 0)):
            check_range(name, value, least)
        self.window_size, self.tau1, self.tau2 = window_size, tau1, tau2
        self.gamma, self.cascading = gamma, cascading

    @property
    def cascades(self) -> bool:
        return self.cascading

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("compression_ratio", "budget") and value is not None:
            self.cache_size = None  # even a ratio of 0 takes its place

    def with_room_for(self, tokens: int) -> Press:
        if self.cache_size is None or not tokens:
            return super().with_room_for(tokens)
        return self.resized(budget=self.cache_size).with_room_for(tokens)

    def quota(self, layer: LayerView) -> int:
        if self.cache_size is None or self.compression_ratio or self.budget:
            return super().quota(layer)
        return (
            layer.length if layer.length <= self.cache_size + self.window_size else self.cache_size
        )

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        if self.quota(layer) < layer.length:
            scores, preference = self._measure(layer)
            layer.notes[_SCORE], layer.notes[_PREFERENCE] = scores, preference.expand_as(scores)
        return layer

    @shared
    def _measure(self, layer: LayerView) -> tuple[Tensor, Tensor]:
        """Token scores `[H, T]`, and the logarithm of the layer's preference."""
        attention = torch.cat(list(layer.attention_weights(last=self.window_size)), dim=2)
        attention[..., -self.window_size :] = 0
        variance = attention.var(2, correction=int(attention.shape[2] > 1))
        entropy = -(attention * (attention + 1e-10).log()).sum()
        scores = box((attention.mean(2) + self.gamma * variance).mean(1), 5)
        logs = torch.stack([entropy, variance.sum()]).clamp(min=1e-30).log()
        return scores, logs[0] / self.tau1 + logs[1] / self.tau2

    def finish(self, context: ContextView) -> None:
        layers = {i: x for i, x in context.layers.items() if _SCORE in x.notes and x.keys.shape[1]}
        if not layers:
            return
        first = next(iter(layers.values()))
        window = min(self.window_size, self.quota(first))
        count = len(layers) if context.complete else first.num_layers
        means = [x.notes[_PREFERENCE].nanmean().to(first.keys.device) for x in layers.values()]
        logs = torch.stack(means).cpu()
        caps = [max(0, x.keys.shape[1] - x.protected_count - window) for x in layers.values()]
        shares = share_out(
            count * (self.quota(first) - window), logs.double().softmax(0).tolist(), caps
        )
        for (index, layer), share in zip(layers.items(), shares, strict=True):
            ranks = layer.rank(layer.notes[_SCORE], layer.edges(last=self.window_size))
            if context.complete:
                del layer.notes[_SCORE], layer.notes[_PREFERENCE]
            context.layers[index] = layer.keep_top(ranks, window + share)


def share_out(total: int, weights: list[float], caps: list[int]) -> list[int]:
    """Split `total` by weight. What caps and rounding leave goes evenly, to early layers first."""
    shares = [min(int(total * weight), cap) for weight, cap in zip(weights, caps, strict=True)]
    while (below := [i for i, cap in enumerate(caps) if shares[i] < cap]) and sum(shares) < total:
        each, extra = divmod(total - sum(shares), len(below))
        for order, index in enumerate(below):
            shares[index] = min(caps[index], shares[index] + each + (order < extra))
    return shares

"""RocketKV (arXiv 2502.14051), without its variant for several turns."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import (
    ContextKeys,
    LayerView,
    Pages,
    QueryView,
    Selection,
    SelectorPress,
    check_count,
    kept_count,
)
from presses._arguments import check_odd
from presses._maths import attention_sum, ranks_of
from presses.quest import key_bounds
from presses.snapkv import SnapKVPress


@dataclass
class RocketKVPress(SelectorPress):
    """Evict by SnapKV, and then select among the rest by some channels of Quest's bounds.

    Reading the index costs about as much as reading the entries, and the paper's budget counts
    both: its 256 is `budget=128` here. A ratio is of all tokens, evicted ones included. In a chat,
    what the first stage has evicted stays lost.

    Args:
        answer_limit: The most tokens that are expected after the context. The first stage leaves
            room for them.
        window_size: The number of last tokens whose attention the first stage measures. They are
            kept.
        kernel_size: The odd number of neighbouring tokens whose highest score each one gets.
    """

    _: KW_ONLY
    answer_limit: int = 128
    window_size: int = 32
    kernel_size: int = 63

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("answer_limit", self.answer_limit)
        check_count("window_size", self.window_size, least=1)
        check_odd("kernel_size", self.kernel_size)

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        return not self.dense_layers

    def compress(self, layer: LayerView) -> LayerView:
        if self.dense_layers and layer.index < self.dense_layers:
            return layer
        room = self._capacity(layer.seen) - self.answer_limit - layer.protected_count
        quota = max(room, self.window_size)
        scorer = _MaxPooledSnapKV(0.0, self.window_size, self.kernel_size, budget=quota)
        return scorer.compress(layer)

    def page_size_for(self, tokens: int) -> int:
        factor = self._second_factor(tokens)
        return min(math.floor(factor), math.ceil(math.sqrt(factor)))

    def tables(self, context: ContextKeys) -> dict[str, Tensor]:
        size, evicted = context.keys.shape[2], context.tokens - (context.positions >= 0).sum(1)
        channels = round(size * context.page_size / self._second_factor(context.tokens))
        channels = min(max(channels, 1), size)
        return {"evicted": evicted, "channels": torch.full_like(evicted, channels)}

    def index(self, pages: Pages) -> dict[str, Tensor]:
        return {"bounds": key_bounds(pages)}

    def select(self, step: QueryView) -> Selection:
        size, seen, scores = step.page_size, step.seen[:, :, None, :, None], _page_scores(step)
        count = scores.shape[4]
        if self.budget is None:
            tokens = seen + step.tables["evicted"][..., None, None, None]
            budget = (tokens.double() * (1 - self.compression_ratio) + 1e-6).long().clamp(min=1)
        else:
            budget = torch.full_like(seen, self.budget)
            count = min(count, -(-self.budget // size) + 1)  # one of the best may be unfinished
        pages = scores.topk(count).indices
        entries = (pages[..., None] * size + torch.arange(size, device=pages.device)).flatten(4)
        exists = entries < seen
        entries = entries.where(exists & (exists.cumsum(4) <= budget), -1)
        numbers_read = step.tables["channels"][..., None] * ((step.seen + size - 1) // size)
        return Selection(entries, page_size=1, index_bytes=2 * numbers_read)

    def _total_budget(self, tokens: int) -> int:
        """The paper's t, for the entries and the index together."""
        return 2 * (self.budget or kept_count(tokens + self.answer_limit, self.compression_ratio))

    def _capacity(self, tokens: int) -> int:
        """The paper's C: the entries of a head when the answer has reached its limit."""
        length = tokens + self.answer_limit
        factor = max(1, length / self._total_budget(tokens))
        return math.floor(length / factor ** min(0.2 + 0.06 * math.log2(factor), 0.8))

    def _second_factor(self, tokens: int) -> float:
        """The paper's c₂: how many times less the second stage reads than the first has kept."""
        return max(1, self._capacity(tokens) / self._total_budget(tokens))


class _MaxPooledSnapKV(SnapKVPress):
    def score(self, layer: LayerView) -> Tensor:
        attention = attention_sum(layer, last=min(self.window_size, len(layer.query_positions)))
        attention[:, -self.window_size :] = 0
        return F.max_pool1d(attention, self.kernel_size, stride=1, padding=self.kernel_size // 2)


def _page_scores(step: QueryView) -> Tensor:
    """`[B, H, 1, Q, P]`: the logarithm of the attention that a group is thought to give each of a
    page's entries. It is -inf beyond the query's own page."""
    queries, size, seen = step.queries, step.page_size, step.seen[:, :, None, :, None]
    magnitudes, channels = queries.float().abs(), step.tables["channels"][..., None, None, None]
    is_used = ranks_of(-magnitudes.sum(2, keepdim=True)) < channels
    is_positive = queries.float().sum(2, keepdim=True) > 0
    weights = torch.cat([queries * (is_used & ~is_positive), queries * (is_used & is_positive)], 4)
    unfinished = (weights.float() * step.unfinished["bounds"][:, :, None]).sum(4, keepdim=True)
    logits = step.products(weights, step.index["bounds"])
    tiny = torch.finfo(torch.float32).tiny
    shares = (magnitudes * is_used).sum(4, keepdim=True) / (magnitudes.sum(4, keepdim=True) + tiny)

    counts = (seen - size * torch.arange(logits.shape[4], device=seen.device)).clamp(0, size)
    logits = torch.where(counts == size, logits, unfinished) * (
        step.scale * (shares + tiny).rsqrt()
    )
    logits = logits.where(counts > 0, -torch.inf)
    totals = (logits + counts.log()).logsumexp(4, keepdim=True)
    return (logits - totals).logsumexp(2, keepdim=True)

"""The attention that presses look at: one row's logits and weights, a tile of queries at a time.

This is also the reference for `fused_scores.py`, which sums up the weights without building them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule

_CPU_TILE_ELEMENTS = 2**21  # stays in the processor's cache from one pass to the next
_GPU_TILE_ELEMENTS = 2**26  # each pass then takes far longer than the host needs to launch it


@dataclass(frozen=True, eq=False)
class ScoreInput:
    queries: Tensor  # [H, G, Q, D]
    first_position: int  # of the queries, whose positions are consecutive
    keys: Tensor  # [H, T, D]
    positions: Tensor  # [H, T], rising in each head; -1 marks an empty slot
    rule: AttentionRule  # with the sinks of these H heads
    bias: Tensor | None = None  # [H, T], added to the logits after the cap
    future_mask: Tensor | None = None  # [Q, positions]: later tokens that the queries saw

    @property
    def count(self) -> int:
        """Of the queries, Q."""
        return self.queries.shape[2]

    def cut(self, start: int, stop: int) -> "ScoreInput":
        """With only the queries from `start` up to `stop`."""
        return replace(
            self,
            queries=self.queries[:, :, start:stop],
            first_position=self.first_position + start,
            future_mask=None if self.future_mask is None else self.future_mask[start:stop],
        )

    def newest(self, count: int | None) -> "ScoreInput":
        """With only the last `count` queries, or with all."""
        return self if count is None else self.cut(max(0, self.count - count), self.count)


def logit_tiles(inputs: ScoreInput, trimmed: bool = False) -> Iterator[Tensor]:
    """`[H, G, queries, T]` in at least float32, and -inf where the model's mask hides a key.

    If `trimmed`, a tile may end before T, where no query of it sees the later keys.
    """
    elements = _CPU_TILE_ELEMENTS if inputs.keys.is_cpu else _GPU_TILE_ELEMENTS
    size = max(16, elements // max(1, inputs.queries.shape[1] * inputs.positions.numel()))
    keys = inputs.keys.to(torch.promote_types(inputs.keys.dtype, torch.float32))
    for first in range(0, inputs.count, size):
        tile = inputs.cut(first, first + size)
        start, stop = _partly_seen(tile)
        width = stop if trimmed else keys.shape[1]
        logits = tile.rule.logits(tile.queries, keys[:, :width])
        if tile.bias is not None:
            logits += tile.bias[:, None, None, :width]
        if stop < width:
            logits[..., stop:] = -torch.inf
        hidden = ~_visible(tile, tile.positions[:, start:stop])
        logits[..., start:stop].masked_fill_(hidden[:, None], -torch.inf)
        yield logits


def weight_tiles(inputs: ScoreInput, trimmed: bool = False) -> Iterator[Tensor]:
    """The softmax of `logit_tiles`. A query that sees no key, as all are evicted, gives zeros."""
    for logits in logit_tiles(inputs, trimmed):
        weights = inputs.rule.weights(logits)
        # Looking first saves a CPU a pass over the tile, but would make the host wait for a GPU.
        if not weights.is_cpu or weights[..., :1].isnan().any():
            weights = weights.nan_to_num(0) if weights.requires_grad else weights.nan_to_num_(0)
        yield weights


def over_queries(inputs: ScoreInput, query_weights: Tensor | None, peaks: bool) -> Tensor:
    """`[H, G, T]`: each entry's weights, times `query_weights` `[Q]`, summed or at their peak."""
    dtype = torch.promote_types(inputs.keys.dtype, torch.float32)
    result = inputs.keys.new_zeros(*inputs.queries.shape[:2], inputs.keys.shape[1], dtype=dtype)
    done = 0
    for tile in weight_tiles(inputs, trimmed=True):
        count, width = tile.shape[2:]
        if query_weights is not None:
            tile = tile * query_weights[done : done + count, None]
        if peaks:  # the copy is for autograd, which needs the old peaks
            result[..., :width] = torch.maximum(result[..., :width].clone(), tile.amax(2))
        else:
            result[..., :width] += tile.sum(2)
        done += count
    return result


def _partly_seen(tile: ScoreInput) -> tuple[int, int]:
    """Every query of the tile sees the slots before this range, and none sees those after it."""
    # Finding it takes waits for the device, which cost a GPU more than masking every key does.
    if tile.future_mask is not None or not tile.positions.is_cpu:
        return 0, tile.positions.shape[1]
    last = tile.first_position + tile.count - 1
    seen_by_all = (tile.positions >= tile.rule.oldest_visible(last)) & (
        tile.positions <= tile.first_position
    )
    start = int(seen_by_all.all(0).cumprod(0).sum())
    return start, max(start, int((tile.positions <= last).sum(1).max()))


def _visible(tile: ScoreInput, positions: Tensor) -> Tensor:
    """`[H, queries, slots]`, for the entries at `positions`."""
    first = tile.first_position
    asking = torch.arange(first, first + tile.count, device=positions.device)
    visible = tile.rule.visible(asking, positions)
    if tile.future_mask is not None:
        visible |= tile.future_mask[:, positions].movedim(0, 1) & (positions >= 0)[:, None]
    return visible

"""Reference queries, and what the uncompressed cache answers them: step 1 of docs/condense.md."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, LayerView, PassQueries
from presses._maths import head_tiles

LEAST_LOGIT = -30.0  # below the largest. Smaller weights lead to denormal floats, which are slow.
_SINKS, _RECENT_TOKENS = 4, 64


class Chunk(NamedTuple):
    """The positions from `first` up to `stop`, and the passes that ask about them."""

    first: int
    stop: int
    passes: list[Tensor]

    def holds(self, positions: Tensor) -> Tensor:
        return (positions >= self.first) & (positions < self.stop)


class References(NamedTuple):
    """Each field is `[H, G, N, ...]`. "The rest" is all that a query sees besides the chunk."""

    queries: Tensor
    oldest: Tensor  # the first position that it sees
    log_sums: Tensor  # of exp(logit), over all that it sees
    shares: Tensor  # of its attention, that go to the chunk
    outputs: Tensor
    rest_outputs: Tensor  # the part of the output that the rest gives


@torch.no_grad()
def measure(context: ContextView, chunk: Chunk) -> tuple[dict[int, References], dict[int, Tensor]]:
    """By layer: the references, and each entry's sum of squared attention weights `[H, T]`.

    The softmax spans the chunk, the pass itself, and the context's first and last tokens, which
    any question attends to. So the work after the passes is linear in the context. Protected
    entries are not fitted, so they count among the rest, wherever they lie.
    """
    seen, sinks = len(context.token_ids), max(_SINKS, context.prefix_length)
    ends = (0, min(sinks, chunk.first)), (max(seen - _RECENT_TOKENS, chunk.stop), seen)
    asked, references, scores = context.queries(chunk.passes), {}, {}
    for index, layer in context.layers.items():
        rest = asked.pop(index)
        if layer.protected_count or any(start < stop for start, stop in ends):
            others = _with_protected(layer, *ends)
            log_sums, _, outputs, _, _ = _attend(others, others.positions, rest)
            rest = rest._replace(own_log_sums=log_sums, own_outputs=outputs)
        own = layer.keep_sections((chunk.first, chunk.stop))
        fitted = own.positions.masked_fill(own.protected, -1)
        log_sums, shares, outputs, rest_outputs, squares = _attend(own, fitted, rest)
        outputs, rest_outputs = (x.to(layer.values.dtype) for x in (outputs, rest_outputs))
        oldest = rest.oldest[:, None].expand_as(shares)
        references[index] = References(
            rest.queries, oldest, log_sums, shares, outputs, rest_outputs
        )
        by_position = squares.new_zeros(len(squares), seen + 1)  # after a column for empty slots
        by_position.scatter_add_(1, own.positions + 1, squares)
        scores[index] = by_position.gather(1, layer.positions + 1)
    return references, scores


def _with_protected(layer: LayerView, *sections: tuple[int, int]) -> LayerView:
    part = layer.keep_sections(*sections)
    return layer.keep(layer.mask_of(part) & ~layer.protected) if layer.protected_count else part


def _attend(
    layer: LayerView, positions: Tensor, rest: PassQueries
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Attention over the layer's entries, joined with what the queries have read already.

    Those at -1 in `positions` are left out. Returns the last four fields of `References`, and each
    entry's sum of squared weights.
    """
    (heads, group, count), entries = rest.queries.shape[:3], layer.keys.shape[1]
    values = F.pad(layer.values.float(), (0, 1), value=1)  # the ones add up the weights
    bias, positions = (x[:, None, None] for x in (layer.bias, positions))
    peaks, squares = rest.own_log_sums.clone(), torch.zeros_like(values[..., 0])
    sums = values.new_zeros(heads, group, count, values.shape[2])
    for own in head_tiles(heads, group * count * entries, values.device) if entries else ():
        for rows in head_tiles(count, (own.stop - own.start) * group * entries, values.device):
            tile = own, slice(None), rows
            logits = layer.logits(rest.queries[tile], layer.keys[own]).float().add_(bias[own])
            logits.masked_fill_(positions[own] < rest.oldest[rows, None], -torch.inf)
            peaks[tile] = peak = logits.amax(3, keepdim=True).maximum(peaks[tile])
            powers = logits.sub_(peak).clamp_(min=LEAST_LOGIT).exp_().flatten(1, 2)
            sums[tile] = (powers @ values[own]).unflatten(1, (group, -1))
            totals = sums[tile][..., -1:] + (rest.own_log_sums[tile] - peak).exp()
            squares[own] += (totals.pow(-2).flatten(1)[:, None] @ powers.square_())[:, 0]
    rest_sums = (rest.own_log_sums - peaks).exp()
    totals = sums[..., -1:] + rest_sums
    rest_outputs = rest.own_outputs * (rest_sums / totals)
    outputs = torch.addcdiv(rest_outputs, sums[..., :-1], totals)
    return peaks + totals.log(), sums[..., -1:] / totals, outputs, rest_outputs, squares

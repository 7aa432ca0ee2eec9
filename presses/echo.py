"""EchoPress (arXiv 2610.00412)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, shared
from presses._across_layers import has_work, keep_best
from presses.kvzip import KVzipPress, Repetition

_ESTIMATE = "echo estimate"
# What stands between the context and its repetition. No tokenizer is at hand to count it while
# the prefill's queries are.
_INSTRUCTION_TOKENS = 16


@dataclass
class EchoPress(KVzipPress):
    """Score as KVzip does, but replay only the first chunk, and estimate the others.

    A token's query from the prefill is moved to where its repetition would stand, and takes the
    place of the real one. The first chunk has both kinds of score, and so shows how to turn
    estimates into scores. The arguments are those of [`KVzipPress`][presses.KVzipPress].
    """

    kvzip_plus_normalization: bool = field(default=False, init=False, repr=False)
    in_bulk = True
    differs_from_paper = "fixed instruction length"

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        if layer.seen > self.chunk_size:
            layer.notes[_ESTIMATE] = self._estimates(layer)
        return layer

    @torch.no_grad()  # it only chooses
    def finish(self, context: ContextView) -> None:
        scores = self.scores(context) if has_work(self, context) else None
        for layer in context.layers.values():
            layer.notes.pop(_ESTIMATE, None)  # or it would be stored
        if scores is not None:
            keep_best(self, context, scores, self.priorities(context), self.layerwise)

    def scores(self, context: ContextView) -> dict[int, Tensor]:
        scores, first = super().scores(context), context.prefix_length
        stop = first + self.chunk_size
        for index, layer in context.layers.items():
            if layer.seen > stop:
                replayed = (layer.positions >= first) & (layer.positions < stop)
                mapped = _quantile_mapped(layer.notes[_ESTIMATE], scores[index], replayed)
                scores[index] = mapped.where(layer.positions >= stop, scores[index])
        return scores

    def _replayed(self, context: ContextView) -> Iterator[Repetition]:
        return islice(super()._replayed(context), 1)

    @shared
    def _estimates(self, layer: LayerView) -> Tensor:
        # By position, after one column for the empty slots.
        table = torch.zeros(len(layer.keys), layer.seen + 1, device=layer.keys.device)
        sinks = layer.section(0, self.n_sink)
        for first in range(0, layer.seen, self.chunk_size):
            chunk = layer.section(first, first + self.chunk_size)
            if chunk.positions.numel():
                table.scatter_(1, chunk.positions + 1, _echo_peaks(chunk, sinks, first))
        return table.gather(1, layer.positions + 1)


def _echo_peaks(chunk: LayerView, sinks: LayerView, first: int) -> Tensor:
    """`[H, T]`: each key's largest weight, if the chunk that starts at `first` were repeated.

    One softmax spans the sinks, the chunk, and the repetition so far. Within the repetition,
    distances are as they were within the chunk, so those logits are the prefill's own.
    """
    shift = chunk.seen + _INSTRUCTION_TOKENS - first
    rotation = chunk.mean_rotation(torch.arange(shift, shift + 1, device=chunk.keys.device))
    rotation = rotation / rotation.norm(dim=0)  # the queries have RoPE's scale already
    keys = torch.cat([sinks.keys, chunk.keys], dim=1).float()
    bias = torch.cat([sinks.bias, chunk.bias], dim=1).float()
    earlier = (sinks.positions >= 0) & (sinks.positions < first)
    bias.masked_fill_(~torch.cat([earlier, chunk.positions >= 0], dim=1), -torch.inf)

    log_peaks, done = torch.full_like(bias, -torch.inf), 0
    for own in chunk.attention_logits():
        moved = chunk.queries[:, :, done : done + own.shape[2]].float() @ rotation
        logits = chunk.logits(moved, keys) + bias[:, None, None]
        totals = torch.logaddexp(logits.logsumexp(3, True), own.logsumexp(3, True))
        log_peaks = log_peaks.maximum((logits - totals).amax((1, 2)))
        done += own.shape[2]
    return log_peaks[:, sinks.keys.shape[1] :].exp().nan_to_num(0).float()  # NaN in an empty head


def _quantile_mapped(estimates: Tensor, scores: Tensor, known: Tensor) -> Tensor:
    """`[H, T]`, by the broken line through each head's sorted `known` estimates and scores.

    It is level beyond its ends. A head with nothing known, as its window has left the first
    chunk, keeps its estimates.
    """
    xs, ys = (x.where(known, torch.inf).sort(dim=1).values for x in (estimates, scores))
    count = known.sum(1, keepdim=True)
    right = torch.searchsorted(xs, estimates.contiguous()).minimum(count - 1).clamp(min=0)
    left = (right - 1).clamp(min=0)
    along = (estimates - xs.gather(1, left)) / (xs.gather(1, right) - xs.gather(1, left))
    mapped = ys.gather(1, left).lerp(ys.gather(1, right), along.nan_to_num(0).clamp(0, 1))
    return mapped.where(count > 0, estimates)

"""KVzip (arXiv 2505.23416) and KVzip+ (arXiv 2601.07891)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, SizedPress, check_count, shared
from presses._across_layers import has_work, keep_best
from presses._maths import projected_norms

REPEAT = "\n\nRepeat the previous context exactly."
_LATER = "\n\nRepeat the part of the previous context exactly, starting with"
_CUE_TOKENS = 8


class Repetition(NamedTuple):
    """A chunk of the context, and the ids that have the model repeat it."""

    first: int
    stop: int
    inputs: Tensor


def repetitions(context: ContextView, chunk_size: int) -> Iterator[Repetition]:
    """Of all that follows the chat template's opening."""
    ids, start = context.token_ids, context.prefix_length
    for first in range(start, len(ids), chunk_size):
        stop = min(first + chunk_size, len(ids))
        cue = ids[max(start, first - chunk_size, first - _CUE_TOKENS) : first]
        instruction = context.encode(_LATER if first > start else REPEAT)
        inputs = torch.cat([instruction, cue, context.suffix_ids, ids[first:stop]])
        yield Repetition(first, stop, inputs)


@dataclass
class KVzipPress(SizedPress):
    """Have the model repeat the context, and keep the entries that it attends to while doing so.

    By default, all layers and heads compete for one budget.

    Args:
        layerwise: Whether each layer has an equal budget, for which only its own heads compete.
        n_sink: The number of first tokens that are protected.
        kvzip_plus_normalization: Whether to use KVzip+, which divides attention by the norm of the
            query's hidden state, and multiplies it by the norm of the projected value.
        chunk_size: The number of tokens that the model repeats at a time.
        protect_prefix: Whether all of the chat template's opening counts among the sinks.
    """

    layerwise: bool = False
    n_sink: int = 4
    kvzip_plus_normalization: bool = False
    chunk_size: int = 2048
    protect_prefix: bool = field(default=True, kw_only=True)
    prefill_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_sink", self.n_sink)
        check_count("chunk_size", self.chunk_size, least=1)

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        return not self.kvzip_plus_normalization  # which reads each layer's own inputs and weights

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    @torch.no_grad()  # it only chooses
    def finish(self, context: ContextView) -> None:
        if has_work(self, context):
            keep_best(self, context, self.scores(context), self.priorities(context), self.layerwise)

    def priorities(self, context: ContextView) -> dict[int, Tensor]:
        sinks = self.sinks(context)
        return {i: (sinks - layer.positions).clamp(min=0) for i, layer in context.layers.items()}

    def sinks(self, context: ContextView) -> int:
        return max(self.n_sink, context.prefix_length if self.protect_prefix else 0)

    @shared
    def scores(self, context: ContextView) -> dict[int, Tensor]:
        """Return each entry's peak attention while its chunk is repeated, `[H, T]` by layer."""
        ids, sinks, layers = context.token_ids, self.sinks(context), context.layers
        # By position. The last column takes the scores that are not of the chunk's own entries.
        tables = {
            i: torch.zeros(len(x.keys), len(ids) + 1, device=x.keys.device)
            for i, x in layers.items()
        }
        for first, stop, replay in self._replayed(context):

            def reduced(layer: LayerView, first: int = first, stop: int = stop) -> LayerView:
                replayed = len(ids), layer.seen
                return layer.keep_sections((0, min(sinks, first)), (first, stop), replayed)

            for index, (positions, scores) in self.score_chunk(context, replay, reduced).items():
                own = (positions >= first) & (positions < stop)
                tables[index].scatter_(1, positions.where(own, len(ids)), scores.float())
        return {i: tables[i].gather(1, x.positions.clamp(min=0)) for i, x in layers.items()}

    def _replayed(self, context: ContextView) -> Iterator[Repetition]:
        return repetitions(context, self.chunk_size)

    def planned_replays(self, context: ContextView) -> list[Tensor]:
        return [x.inputs for x in self._replayed(context)] if has_work(self, context) else []

    def score_chunk(
        self, context: ContextView, replay: Tensor, reduced: Callable[[LayerView], LayerView]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """Replay one chunk, and return a pair of tensors `[H, T]` for each layer.

        They are the positions of the entries that `reduced` leaves, and those entries' scores.
        """
        results, score = {}, kvzip_plus_score if self.kvzip_plus_normalization else kvzip_score

        def observe(layer: LayerView) -> None:
            layer = reduced(layer)
            results[layer.index] = layer.positions, score(layer)

        context.replay(replay, observe)
        return results


def kvzip_score(layer: LayerView) -> Tensor:
    return layer.attention_peaks().amax(1)


def kvzip_plus_score(layer: LayerView) -> Tensor:
    peak = layer.attention_peaks(query_weights=1 / layer.hidden_states.float().norm(dim=-1))
    return (peak * projected_norms(layer, order=2)).amax(1)

"""KVzip (arXiv 2505.23416) and KVzip+ (arXiv 2601.07891)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, SizedPress, check_count, shared
from presses._across_layers import has_work, keep_best
from presses._maths import projected_norms

_FIRST = "\n\nRepeat the previous context exactly."
_LATER = "\n\nRepeat the part of the previous context exactly, starting with"
_CUE_TOKENS = 8


@dataclass
class KVzipPress(SizedPress):
    """Have the model repeat the context, and keep what it looks at to do so.

    With `protect_prefix`, the chat template's opening counts among the sinks.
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

    def compress(self, layer: LayerView) -> LayerView:
        return layer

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
        """`[H, T]` for each layer: an entry's peak attention while its chunk is repeated."""
        ids, sinks, start = context.token_ids, self.sinks(context), context.prefix_length
        layers = context.layers
        tables = {
            i: torch.zeros(len(x.keys), len(ids), device=x.keys.device) for i, x in layers.items()
        }
        for first in range(start, len(ids), self.chunk_size):
            stop = min(first + self.chunk_size, len(ids))
            cue = ids[max(start, first - self.chunk_size, first - _CUE_TOKENS) : first]
            instruction = context.encode(_LATER if first > start else _FIRST)
            replay = torch.cat([instruction, cue, context.suffix_ids, ids[first:stop]])

            def reduced(layer: LayerView, first: int = first, stop: int = stop) -> LayerView:
                at = layer.positions
                return layer.keep(
                    (at < min(sinks, first)) | (at >= first) & (at < stop) | (at >= len(ids))
                )

            for index, (positions, scores) in self.score_chunk(context, replay, reduced).items():
                own = (positions >= first) & (positions < stop)
                tables[index][own.nonzero()[:, 0], positions[own]] = scores[own]
        return {i: tables[i].gather(1, x.positions.clamp(min=0)) for i, x in layers.items()}

    def score_chunk(
        self, context: ContextView, replay: Tensor, reduced: Any
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """By layer, the positions `[H, T]` of the `reduced` keys, and their scores."""
        results = {}

        def observe(layer: LayerView) -> None:
            layer, peaks, done = reduced(layer), [], 0
            for tile in layer.attention_weights():
                if self.kvzip_plus_normalization:
                    tile /= (
                        layer.hidden_states[done : done + tile.shape[2]]
                        .float()
                        .norm(dim=-1)[:, None]
                    )
                peaks.append(tile.amax(2))
                done += tile.shape[2]
            peak = torch.stack(peaks).amax(0)  # [H, G, T]
            if self.kvzip_plus_normalization:
                peak *= projected_norms(layer, order=2)
            results[layer.index] = layer.positions, peak.amax(1)

        context.replay(replay, observe)
        return results

"""FastV (arXiv 2403.06764), on the cache only."""

from dataclasses import dataclass

import torch

from kvcomp import ContextView, LayerView, Press, SizedPress, check_count
from presses._maths import attention_sum, decimal

_SCORE = "fastv score"


@dataclass
class FastVPress(SizedPress):
    """From layer `prune_layer` on, keep the visual tokens that the prompt's last token attended to.

    The ratio, or budget, is of the visual tokens. The prefill stays dense, whereas the authors
    also drop those tokens from the deeper layers' input.

    Args:
        prune_layer: The first layer that evicts. The attention is read in the layer before it.
    """

    compression_ratio: float = 0.5
    prune_layer: int = 2
    prefill_only = needs_question = True
    differs_from_paper = "cache only"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("prune_layer", self.prune_layer, least=1)

    def with_room_for(self, tokens: int) -> Press:
        return self  # its budget is of the visual tokens alone

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        if layer.index == self.prune_layer - 1:
            layer.notes[_SCORE] = attention_sum(layer, last=1)
        return layer

    def finish(self, context: ContextView) -> None:
        judge = context.layers.get(self.prune_layer - 1)
        if judge is None or self.prune_layer >= judge.num_layers:
            raise ValueError(
                f"FastVPress's prune_layer={self.prune_layer} must follow an attention layer, and "
                f"be one of the model's; those with a cache are {list(context.layers)}."
            )
        present, scores = judge.positions >= 0, judge.notes.pop(_SCORE)
        table = scores.new_zeros(judge.seen).index_add_(
            0, judge.positions[present], scores[present]
        )
        visual = torch.cat(
            [
                x.positions[x.span("image") & ~x.protected].to(table.device)
                for x in context.layers.values()
            ]
        ).unique()
        count = self.budget or round(len(visual) * (1 - decimal(self.compression_ratio)))
        gone = visual[table[visual].argsort(descending=True, stable=True)[count:]]
        for index, layer in context.layers.items():
            if index >= self.prune_layer:
                context.layers[index] = layer.keep(
                    ~torch.isin(layer.positions, gone.to(layer.keys.device))
                )

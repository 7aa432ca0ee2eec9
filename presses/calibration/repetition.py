"""What the model looks at while it repeats a sample: the teacher of three methods."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView
from presses._maths import projected_norms
from presses.calibration.samples import Sample
from presses.kvzip import REPEAT

Measure = Callable[[LayerView], Tensor]


def contribution(layer: LayerView) -> Tensor:
    return (layer.attention_peaks() * projected_norms(layer, order=2)).amax(1)


def repeat(context: ContextView, sample: Sample, measure: Measure) -> dict[int, Tensor]:
    """By layer, `[H, tokens]` on the CPU. It is NaN for a token that a sliding window has left."""
    inputs = torch.cat([context.encode(REPEAT), context.suffix_ids])
    if isinstance(sample.content, str):
        inputs = torch.cat([inputs, context.token_ids[context.prefix_length :]])
    else:
        embed = context.model.get_input_embeddings()
        inputs = embed(inputs.to(context.model.device))
        inputs = torch.cat([inputs, sample.content.to(inputs)])
    tables = {}

    def observe(layer: LayerView) -> None:
        table = torch.full((len(layer.keys), layer.seen), torch.nan)
        table.scatter_(1, layer.positions.cpu(), measure(layer).cpu())
        tables[layer.index] = table[:, : layer.seen - layer.new_tokens]

    context.replay(inputs, observe)
    return tables

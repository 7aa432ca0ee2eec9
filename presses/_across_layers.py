"""One budget for the whole model."""

from collections.abc import Mapping

from torch import Tensor

from kvcomp import ContextView, LayerView, SizedPress
from presses._maths import decimal


def total_quota(press: SizedPress, layers: list[LayerView], among: int = 1) -> int:
    """The entries that these layers keep together. Here it is the removed that round down.

    With `among`, it is for one of the so many layers that a view in bulk holds.
    """
    if press.budget is not None:
        return sum(len(layer.keys) * press.quota(layer) for layer in layers) // among
    total = sum(len(layer.keys) * layer.length for layer in layers) // among
    heads = sum(len(layer.keys) for layer in layers) // among
    return max(min(heads, total), total - int(total * decimal(press.compression_ratio)))


def has_work(press: SizedPress, context: ContextView) -> bool:
    layers = list(context.layers.values())
    return total_quota(press, layers) < sum(len(layer.keys) * layer.length for layer in layers)


def keep_best(
    press: SizedPress,
    context: ContextView,
    scores: Mapping[int, Tensor],
    priorities: Mapping[int, Tensor],
    layerwise: bool,
    reserved: int = 0,
) -> None:
    """Keep the best entries of the model or, if `layerwise`, of each layer over its heads.

    `reserved` slots of each head's share are left free.
    """

    def quota(layers: list[LayerView], among: int = 1) -> int:
        heads = sum(len(layer.keys) for layer in layers) // among
        return total_quota(press, layers, among) - reserved * heads

    if not layerwise:
        count = quota(list(context.layers.values()))
        context.keep_top(context.rank(scores, priorities), count)
        return
    for index, layer in context.layers.items():
        ranks, among = layer.rank(scores[index], priorities[index]), len(layer.indices)
        context.layers[index] = layer.keep(ranks >= ranks.numel() // among - quota([layer], among))

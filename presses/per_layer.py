"""A ratio for each layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from kvcomp import LayerView, Press
from presses._arguments import OtherwiseSized
from presses._wrappers import check_layerwise


@dataclass
class PerLayerCompressionPress(OtherwiseSized):
    """Run a press with a ratio of its own in each layer.

    Args:
        press: The press, whose own ratio is not used.
        compression_ratios: One ratio for each of the model's layers. A ratio of 1 empties a layer.
    """

    press: Press
    compression_ratios: Sequence[float]
    _sized_by = "its compression_ratios"

    def __post_init__(self) -> None:
        check_layerwise(self, self.press)
        if not isinstance(self.compression_ratios, Iterable) or not len(self.compression_ratios):
            raise TypeError("compression_ratios must be a list, with a ratio for each layer.")
        self.compression_ratios = [float(ratio) for ratio in self.compression_ratios]
        for ratio in self.compression_ratios:
            self.press.resized(0.0 if ratio == 1 else ratio)

    @property
    def compression_ratio(self) -> float:
        return fmean(self.compression_ratios)

    def prepare(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)
        sharing = getattr(config, "num_kv_shared_layers", None) or 0
        layers = config.num_hidden_layers - sharing
        if len(self.compression_ratios) != layers:
            which = " with a cache of their own" if sharing else ""
            raise ValueError(
                f"PerLayerCompressionPress has {len(self.compression_ratios)} compression_ratios, "
                f"but the model has {layers} layers{which}."
            )

    def compress(self, layer: LayerView) -> LayerView:
        ratio = self.compression_ratios[layer.index]
        if ratio == 1:
            return layer.keep(torch.zeros_like(layer.positions, dtype=torch.bool))
        return self.press.resized(ratio).compress(layer)

"""ThinK (arXiv 2407.21018)."""

from dataclasses import dataclass

import torch

from kvcomp import LayerView, check_count
from presses._arguments import OtherwiseSized, check_range
from presses._maths import decimal


@dataclass
class ThinKPress(OtherwiseSized):
    """Evict no token, but store the keys without the channels that add least to the logits.

    Args:
        key_channel_compression_ratio: The share of each key's channels to remove.
        window_size: The number of last tokens whose queries show which channels matter.
    """

    key_channel_compression_ratio: float = 0.0
    window_size: int = 32
    edits = True
    _sized_by = "its key_channel_compression_ratio"

    def __post_init__(self) -> None:
        check_range("key_channel_compression_ratio", self.key_channel_compression_ratio, 0, 0.999)
        check_count("window_size", self.window_size, least=1)

    @property
    def compression_ratio(self) -> float:
        """The nominal share of the cache that is removed: keys are half of it."""
        return self.key_channel_compression_ratio / 2

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        size = layer.keys.shape[2]
        removed = int(size * decimal(self.key_channel_compression_ratio))
        if not removed:
            return layer
        queries = layer.queries[:, :, -self.window_size :].float().square().mean((1, 2))
        keys = (layer.keys.float().square() * (layer.positions >= 0)[..., None]).sum(1)
        return layer.keep_channels(layer.top(queries * keys, size - removed))

"""SnapKV (arXiv 2404.14469)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count


@dataclass
class SnapKVPress(ScorerPress):
    """Keep the last `window_size` tokens, and what they attend to, smoothed over neighbours."""

    window_size: int = 64
    kernel_size: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window_size", self.window_size, least=1)
        check_count("kernel_size", self.kernel_size, least=1)
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, to have a centre; got {self.kernel_size}.")

    def score(self, layer: LayerView) -> Tensor:
        tiles = layer.attention_weights(last=self.window_size)
        total = torch.stack([tile.sum(2) for tile in tiles]).sum(0)  # [H, G, T]
        attention = total.mean(1) / min(self.window_size, len(layer.query_positions))
        attention[:, -self.window_size :] = 0
        return F.avg_pool1d(attention, self.kernel_size, stride=1, padding=self.kernel_size // 2)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=self.window_size)

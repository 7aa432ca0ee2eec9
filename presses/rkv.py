"""R-KV (arXiv 2505.24133)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, Progress, ScorerPress, check_count
from presses._arguments import check_odd, check_range
from presses._maths import head_tiles, tiles


@dataclass(init=False)
class RKVPress(ScorerPress):
    """Keep important tokens whose keys repeat no others, after the prompt and while decoding.

    Args:
        window_size: The number of last tokens whose attention is measured. They are protected.
        kernel_size: The odd number of neighbouring tokens whose highest importance a token takes.
        mix_lambda: The weight of importance in a score. Redundancy has `1 - mix_lambda`.
        compression_interval: The number of tokens between two evictions.
    """

    window_size: int = 8
    kernel_size: int = 7
    mix_lambda: float = 0.07
    compression_interval: int = 128
    in_bulk = True

    def __init__(
        self,
        budget: int = 128,
        window_size: int = 8,
        kernel_size: int = 7,
        mix_lambda: float = 0.07,
        compression_interval: int = 128,
    ) -> None:
        check_count("window_size", window_size, least=1)
        check_count("budget", budget, least=window_size + 1)
        check_odd("kernel_size", kernel_size)
        check_range("mix_lambda", mix_lambda, 0, 1)
        check_count("compression_interval", compression_interval, least=1)
        super().__init__(budget=budget)
        self.window_size, self.kernel_size = window_size, kernel_size
        self.mix_lambda, self.compression_interval = mix_lambda, compression_interval

    @property
    def decodes(self) -> bool:
        return True

    @property
    def lookback(self) -> int:
        return self.window_size

    @property
    def takes_any_length(self) -> bool:  # type: ignore[override]
        return self.budget is not None

    def due(self, progress: Progress) -> bool:
        return progress.tokens >= self.compression_interval

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.compress(layer)

    def score(self, layer: LayerView) -> Tensor:
        window = self.window_size
        if layer.keys.shape[1] <= window:
            return torch.zeros_like(layer.positions)
        logits = torch.cat(
            [x[..., :-window].amax(1) for x in layer.attention_logits(last=window)], dim=1
        )
        importance = logits.softmax(-1).nan_to_num(0).mean(1)
        importance = F.max_pool1d(
            importance, self.kernel_size, stride=1, padding=self.kernel_size // 2
        )
        mixed = (
            self.mix_lambda * importance
            - (1 - self.mix_lambda) * _redundancy(layer.keys)[:, :-window]
        )
        return F.pad(mixed, (0, window))

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=self.window_size)


def _redundancy(keys: Tensor) -> Tensor:
    """`[H, T]`: each key's mean cosine to the others, but for those whose latest twin it is."""
    keys = keys.float() / (keys.float().norm(dim=-1, keepdim=True) + 1e-8)
    total = torch.zeros_like(keys[..., 0])
    order = torch.arange(keys.shape[1], dtype=torch.float32, device=keys.device)
    for heads in head_tiles(len(keys), len(order) ** 2, keys.device):
        own = keys[heads]
        for rows in tiles(len(order), len(own) * len(order), keys.device):
            cosines = own[:, rows] @ own.mT
            cosines[..., rows].diagonal(dim1=1, dim2=2).zero_()
            is_twin = cosines.detach().clone().gt_(0.5)  # in floats, which is faster than integers
            latest = is_twin.mul_(order).amax(-1, keepdim=True)  # 0 if none, as the authors have it
            total[heads] += cosines.scatter_(-1, latest.long(), 0).sum(1)
    return (total / len(order)).softmax(-1)

"""DropKV (OpenReview MqfNzH3TVH)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_odd
from presses._maths import box


@dataclass
class DropKVPress(ScorerPress):
    """Keep the last `window_size` tokens, and the entries whose loss would move their outputs most.

    Without an entry of weight p and value v, an attention output o moves by p / (1 - p) · (o - v).

    Args:
        window_size: The number of last tokens whose outputs are measured. They are protected.
        kernel_size: The odd number of neighbouring tokens over which a score is averaged.
    """

    window_size: int = 32
    kernel_size: int = 7
    in_bulk = True
    takes_any_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window_size", self.window_size, least=1)
        check_odd("kernel_size", self.kernel_size)

    @property
    def _queries_read(self) -> int:
        return self.window_size

    def score(self, layer: LayerView) -> Tensor:
        values = layer.values.float()
        value_squares = values.square().sum(2)[:, None]
        moves = torch.zeros_like(values[..., 0])
        for tile in layer.attention_weights(last=self.window_size):
            weights = tile.flatten(1, 2).float()  # [H, G * queries, T]
            outputs = weights @ values
            squares = value_squares - 2 * outputs @ values.mT + outputs.square().sum(2, True)
            odds = weights / (1 - weights + 1e-6)
            moves += (odds.square() * squares.clamp(min=0)).sum(1) / tile.shape[1]
        return box(moves, self.kernel_size)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=self.window_size)

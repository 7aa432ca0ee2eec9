"""SnapKV (arXiv 2404.14469)."""

from dataclasses import dataclass

from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_odd
from presses._maths import attention_sum, box


@dataclass
class SnapKVPress(ScorerPress):
    """Keep the last `window_size` tokens, and what they attend to, smoothed over neighbours.

    Args:
        window_size: The number of last tokens whose attention is measured. They are protected.
        kernel_size: The odd number of neighbouring tokens over which a score is averaged.
    """

    window_size: int = 64
    kernel_size: int = 5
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
        queries = min(self.window_size, len(layer.query_positions))
        attention = attention_sum(layer, last=queries) / queries
        attention[:, -self.window_size :] = 0
        return box(attention, self.kernel_size)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(last=self.window_size)

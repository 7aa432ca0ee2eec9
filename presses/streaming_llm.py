"""StreamingLLM (arXiv 2309.17453)."""

from dataclasses import dataclass

from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count


@dataclass
class StreamingLLMPress(ScorerPress):
    """Keep the first `n_sink` tokens and the newest.

    Args:
        n_sink: The number of first tokens that are protected.
    """

    n_sink: int = 4
    _queries_read = 0
    in_bulk = True
    takes_any_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("n_sink", self.n_sink)

    def score(self, layer: LayerView) -> Tensor:
        # Scores are ranked in float32 unless they are wider, and it counts only up to 2**24.
        return layer.positions if layer.seen <= 2**24 else layer.positions.double()

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(first=self.n_sink)

"""Compactor (arXiv 2507.08143)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_range
from presses.leverage import LeverageScorePress
from presses.non_causal_attention import NonCausalAttnPress


@dataclass
class CompactorPress(ScorerPress):
    """Keep tokens by a blend of their non-causal attention and their keys' leverage.

    Args:
        sink_size_start: The number of first tokens that are protected.
        sink_size_end: The number of last tokens that are protected.
        chunk_size: The number of tokens in a chunk, within which the attention is measured.
        sketch_dimension: The size of the random projection in which leverage is measured.
        blending: The factor on the leverage score. By default it is the compression ratio.
    """

    sink_size_start: int = 8
    sink_size_end: int = 4
    chunk_size: int = 256
    sketch_dimension: int = 48
    blending: float | None = None
    seed: int | None = None
    prefill_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("sink_size_start", self.sink_size_start)
        check_count("sink_size_end", self.sink_size_end)
        if self.blending is not None:
            check_range("blending", self.blending, 0)
        self._parts()

    def score(self, layer: LayerView) -> Tensor:
        inside = self.protected(layer) == 0
        scores = torch.zeros(inside.shape, device=inside.device)
        if not inside.any():
            return scores
        blending = self.blending
        if blending is None:
            blending = self.compression_ratio or 1 - self.quota(layer) / layer.length
        interior = layer.keep(inside)
        attention, leverage = (part.score(interior) for part in self._parts())
        return scores.masked_scatter(inside, attention + blending * leverage)

    def protected(self, layer: LayerView) -> Tensor:
        return layer.edges(self.sink_size_start, self.sink_size_end)

    def _parts(self) -> tuple[ScorerPress, ScorerPress]:
        leverage = LeverageScorePress(sketch_dimension=self.sketch_dimension, seed=self.seed)
        return NonCausalAttnPress(chunk_size=self.chunk_size), leverage

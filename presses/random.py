"""The baseline that any method should beat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress
from presses._arguments import check_seed
from presses._maths import beside, generator


@dataclass
class RandomPress(ScorerPress):
    """Keep tokens at random. With a `seed`, each layer draws from a stream of its own."""

    seed: int | None = None
    _queries_read = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)

    def score(self, layer: LayerView) -> Tensor:
        draws = torch.rand(layer.positions.shape, generator=generator(self.seed, layer))
        return beside(layer, draws)

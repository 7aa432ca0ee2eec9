"""Leverage scores, from Compactor (arXiv 2507.08143)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count
from presses._arguments import check_seed
from presses._maths import beside, generator, standardised


@dataclass
class LeverageScorePress(ScorerPress):
    """Keep the outliers among the keys before RoPE, by their leverage in a random sketch.

    Args:
        sketch_dimension: The size of the random projection of the keys.
    """

    sketch_dimension: int = 48
    seed: int | None = None
    prefill_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("sketch_dimension", self.sketch_dimension, least=1)
        check_seed(self.seed)

    def sketch(self, layer: LayerView) -> Tensor:
        """Return the random projection of the keys, `[H, D, sketch_dimension]`."""
        shape = len(layer.keys), layer.keys.shape[2], self.sketch_dimension
        return (
            torch.randn(shape, generator=generator(self.seed, layer)) / self.sketch_dimension**0.5
        )

    def score(self, layer: LayerView) -> Tensor:
        keys = layer.keys_before_rope.float()
        sketched = (keys - keys.mean(1, keepdim=True)) @ beside(layer, self.sketch(layer))
        gram, identity = (
            sketched.mT @ sketched,
            torch.eye(self.sketch_dimension, device=keys.device),
        )
        for ridge in (0.01, 0.1, 1, 10, 100):
            factor, failed = torch.linalg.cholesky_ex((gram + gram.mT) / 2 + ridge * identity)
            if not failed.any():
                solved = torch.cholesky_solve(sketched.mT, factor).mT
                return standardised((solved * sketched).sum(-1).clamp(min=0))
        raise ValueError(f"LeverageScorePress cannot factorise the keys of layer {layer.index}.")

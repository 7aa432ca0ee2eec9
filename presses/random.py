"""The baseline that any method should beat."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, ScorerPress, check_count


@dataclass
class RandomPress(ScorerPress):
    """Keep tokens at random. With a `seed`, each layer draws from a stream of its own."""

    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed is not None:
            check_count("seed", self.seed)

    def score(self, layer: LayerView) -> Tensor:
        return torch.rand(layer.positions.shape, generator=generator(self.seed, layer)).to(
            layer.keys.device
        )


def generator(seed: int | None, layer: LayerView) -> torch.Generator | None:
    """A CPU stream for this seed and this view, so that no device or batch changes the draw."""
    if seed is None:
        return None
    key = f"{seed} {layer.index} {layer.heads.start} {int(layer.positions.max())}"
    return torch.Generator().manual_seed(int(hashlib.sha256(key.encode()).hexdigest()[:15], 16))

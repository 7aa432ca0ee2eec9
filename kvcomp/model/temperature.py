"""A factor on a layer's queries that grows with their position, as in Llama 4's NoPE layers.

The model takes the position from the length of its cache and the token's place in the call. That
is wrong for a row that is padded, or that shares its call with others, so kvcomp corrects it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Temperature:
    step: int  # the factor rises once in so many positions
    strength: float

    @classmethod
    def of(cls, module: Any) -> "Temperature | None":
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            return cls(module.floor_scale, module.attn_scale)
        return None

    def corrected(self, queries: Tensor, cache_length: Any, positions: Tensor) -> Tensor:
        """Queries `[B, H, G, Q, D]` with the factors of their true `positions` `[B, Q]`."""
        assumed = cache_length + torch.arange(queries.shape[3], device=positions.device)
        ratios = (self._factors(positions) / self._factors(assumed)).to(queries.device)
        return (queries * ratios[:, None, None, :, None]).to(queries.dtype)

    def _factors(self, positions: Tensor) -> Tensor:
        return 1 + self.strength * ((positions + 1) // self.step).float().log1p()

"""How a layer turns queries and keys into weights, stated once for all kernels and presses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvcomp.model.projections import LatentMaps

# The most logits, or mask entries, to hold at once. A GPU needs more to be worth its launches.
_TILE_ELEMENTS = {"cpu": 2**24, "other": 2**26}


def tile_elements(like: Tensor) -> int:
    return _TILE_ELEMENTS["cpu" if like.is_cpu else "other"]


@dataclass(frozen=True, eq=False)
class AttentionRule:
    scale: float
    group: int  # query heads per KV head
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [H, G]: a logit per query head that takes weight but no value
    # The window does not slide: the text is cut into chunks of its size, and a query sees its own.
    chunked: bool = False
    latent: LatentMaps | None = None  # if the layer stores latents

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[..., Q, T]` from positions `[..., Q]` and `[..., T]`; -1 marks no token."""
        queries, keys = queries[..., :, None], keys[..., None, :]
        oldest = 0 if self.window is None else (queries - self._reach_back(queries)).clamp(min=0)
        return (keys <= queries) & (keys >= oldest)

    def oldest_visible(self, position: int) -> int:
        """The first position that a query at `position` sees."""
        return 0 if self.window is None else max(0, position - self._reach_back(position))

    def _reach_back(self, position: Any) -> Any:
        """How many earlier positions a query sees, for a number or a tensor of positions."""
        assert self.window is not None
        return position % self.window if self.chunked else self.window - 1

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[H, G, Q, T]` from `[H, G, Q, D]` and `[H, T, D]`, in at least float32, unmasked."""
        dtype = torch.promote_types(queries.dtype, torch.float32)
        logits = (queries.flatten(1, 2).to(dtype) * self.scale) @ keys.to(dtype).mT
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits.unflatten(1, queries.shape[1:3])

    def weights(self, logits: Tensor) -> Tensor:
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.repeat(len(logits) // len(self.sinks), 1)[..., None, None]
        return (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp()

"""Three presses as a user of kvpress would write them. Nothing here knows of kvcomp."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from kvpress import ScorerPress
from kvpress.presses.base_press import BasePress
from kvpress.utils import get_prerope_key_states, get_prerope_query_states
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import rotate_half


@dataclass
class OutlierKeysPress(ScorerPress):
    """Keys only: keep those that lie farthest from their head's mean."""

    def score(
        self,
        module: nn.Module,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        return (keys - keys.mean(dim=2, keepdim=True)).norm(dim=-1)


@dataclass
class RecentQueriesPress(ScorerPress):
    """Queries through the helper: keep the newest tokens, and what their queries attend to."""

    window: int = 8

    def score(
        self,
        module: Any,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> Tensor:
        queries = get_prerope_query_states(module, hidden_states[:, -self.window :])
        cos, sin = (table[:, None, -self.window :] for table in kwargs["position_embeddings"])
        queries = queries * cos + rotate_half(queries) * sin
        grouped = queries.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
        weights = (grouped @ keys.mT * module.head_dim**-0.5).softmax(dim=-1)
        is_recent = kwargs["cache_position"] >= keys.shape[2] - self.window
        return weights.mean(dim=2) + is_recent


@dataclass
class UnevenHeadsPress(BasePress):
    """Its own `compress`: return rows in score order, and mask more of them head by head.

    Each head first drops half of what is to go. The rest goes from whichever heads score lowest.
    """

    compression_ratio: float = 0.0

    def post_init_from_model(self, model: Any) -> None:
        self.num_layers = model.config.num_hidden_layers

    def compress(
        self,
        module: Any,
        hidden_states: Tensor,
        keys: Tensor,
        values: Tensor,
        attentions: Tensor | None,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        batch, heads, tokens, _ = keys.shape
        removed = int(tokens * self.compression_ratio)
        # A slope towards the newest tokens, which grows with depth, parts a token's repeats.
        slope = (module.layer_idx + 1) / self.num_layers
        lengths = get_prerope_key_states(module, hidden_states).norm(dim=-1)
        scores = F.normalize(values.norm(dim=-1) / lengths, dim=-1) * tokens**0.5
        scores = scores + slope * kwargs["cache_position"] / tokens

        scores, best = scores.topk(tokens - removed // 2, dim=-1)
        lowest = scores.flatten(1).topk(heads * (removed - removed // 2), largest=False).indices
        rows = torch.arange(batch, device=keys.device)[:, None].expand_as(lowest).flatten()
        lowest, width = lowest.flatten(), scores.shape[2]
        module.masked_key_indices = (rows, lowest // width, lowest % width)
        best = best[..., None].expand(-1, -1, -1, keys.shape[3])
        return keys.gather(2, best), values.gather(2, best)

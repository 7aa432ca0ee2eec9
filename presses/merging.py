"""Merging evicted values into survivors (after arXiv 2210.09461 and 2406.13035)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView
from presses._arguments import check_range
from presses._maths import marked_slots, tiles
from presses._wrappers import Wrapper


@dataclass
class MergingPress(Wrapper):
    """Fold each evicted value into that of the survivor whose key is most like its own.

    Args:
        press: The press that chooses the survivors, with the ratio or the budget.
        similarity_threshold: The lowest cosine between two keys at which a value is merged.
        merge_fraction: The share of the evicted tokens that may be merged, most similar first.
    """

    similarity_threshold: float = 0.0
    merge_fraction: float = 1.0
    edits = True
    _queries_read = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("similarity_threshold", self.similarity_threshold, 0, 1)
        check_range("merge_fraction", self.merge_fraction, 1e-9, 1)

    def compress(self, layer: LayerView) -> LayerView:
        survivors = self.press.compress(layer)
        evicted = layer.evictable & ~layer.mask_of(survivors)
        gone_by_head, kept_by_head = marked_slots(evicted), marked_slots(survivors.evictable)
        if not any(map(len, gone_by_head)):
            return survivors
        values = survivors.values.to(torch.float32, copy=True)
        for head, (gone, kept) in enumerate(zip(gone_by_head, kept_by_head, strict=True)):
            if len(gone) and len(kept):
                sources = layer.keys[head, gone], layer.values[head, gone].float()
                values[head, kept] = self._merged(
                    *sources, survivors.keys[head, kept], values[head, kept]
                )
        return survivors.edit(values=values)

    def _merged(
        self, keys: Tensor, values: Tensor, kept_keys: Tensor, kept_values: Tensor
    ) -> Tensor:
        keys, kept_keys = (F.normalize(x.float(), dim=-1, eps=1e-6) for x in (keys, kept_keys))
        by_tile = tiles(len(keys), len(kept_keys), keys.device)
        nearest = [(keys[rows] @ kept_keys.T).max(1) for rows in by_tile]
        cosines, targets = (torch.cat(parts) for parts in zip(*nearest, strict=True))
        merges = cosines >= self.similarity_threshold
        if self.merge_fraction < 1:
            cut = cosines.masked_fill(~merges, -torch.inf).quantile(1 - self.merge_fraction)
            merges &= ~(cosines < cut)  # a cut that falls among the refused is NaN: no cut
        own, theirs = values.norm(dim=-1), kept_values.norm(dim=-1)[targets]
        weights = (merges * cosines.clamp(min=0) * own / (own + theirs + 1e-6))[:, None]
        total = torch.ones_like(kept_values[:, :1]).index_add(0, targets, weights)
        return kept_values.index_add(0, targets, weights * values) / total

"""CaM: cache merging (OpenReview LCTmppB165)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, Progress, check_count
from presses._arguments import check_seed
from presses._maths import attention_sum, beside, generator, marked_slots
from presses._wrappers import best_first, by_token, check_scorer
from presses.decoding import DecodingPress, with_token_scores

_ATTENTION, _CALLS = "cam attention", "cam calls"


@dataclass
class CAMPress(DecodingPress):
    """Evict at intervals while decoding, and merge the best evicted values into later survivors.

    All heads keep the same tokens. The more attention an evicted token had, the likelier it is to
    be merged. The other arguments are those of [`DecodingPress`][presses.DecodingPress].

    Args:
        merge_budget: The number of survivors after an evicted token that share its value.
    """

    merge_budget: int = 32
    seed: int | None = None
    edits = True
    _queries_read = 1  # to sum each call's attention
    _sized_by = "its budget"

    def __post_init__(self) -> None:
        check_scorer(self, self.base_press)
        super().__post_init__()
        check_count("merge_budget", self.merge_budget, least=1)
        check_seed(self.seed)

    def due(self, progress: Progress) -> bool:
        return True  # each call's attention counts

    def while_decoding(self, layer: LayerView) -> LayerView:
        layer, blank = with_token_scores(self, layer), torch.zeros_like(layer.positions).float()
        with torch.no_grad():  # it only decides which values are merged
            attention = layer.notes.get(_ATTENTION, blank).nan_to_num() + attention_sum(layer, 1)
        calls = int(layer.notes.get(_CALLS, blank).nan_to_num().max()) + 1
        triggered = calls >= self.compression_interval or layer.new_tokens >= self.target_size
        evicts = (triggered or layer.ends_turn) and not layer.fits_in(self.target_size)
        layer.notes[_ATTENTION], layer.notes[_CALLS] = attention, blank + (0 if evicts else calls)
        if not evicts:
            return layer

        with torch.no_grad():
            scorer = self.base_press.resized(budget=self.target_size)
            positions, scores, priorities = by_token(scorer, layer)
        order = best_first(scores, priorities)
        evicted = order[self.target_size :].sort(descending=True).values  # the later wins a tie
        merging = evicted[best_first(scores[evicted], priorities[evicted])[:calls]]
        keep = torch.isin(layer.positions, positions[order[: self.target_size]])
        candidates = torch.isin(layer.positions, positions[merging])
        draws = beside(layer, torch.rand(keep.shape, generator=generator(self.seed, layer)))
        slots = marked_slots(keep), marked_slots(candidates)
        heads = zip(layer.values.float(), attention, *slots, draws, strict=True)
        return layer.edit(values=torch.stack([self._merged(*head) for head in heads])).keep(keep)

    def _merged(
        self, values: Tensor, attention: Tensor, survivors: Tensor, sources: Tensor, draws: Tensor
    ) -> Tensor:
        if not len(survivors):
            return values
        following = torch.searchsorted(survivors, sources)[:, None]
        following = following + torch.arange(self.merge_budget, device=values.device)
        exists, targets = (
            following < len(survivors),
            survivors[following.clamp(max=len(survivors) - 1)],
        )
        counts = exists.sum(1).clamp(min=1)
        chance = (attention[sources] / ((attention[targets] * exists).sum(1) / counts)).nan_to_num(
            0
        )
        shares = exists * ((draws[sources] < chance) / counts)[:, None]
        return values.index_add(
            0, targets.flatten(), (shares[..., None] * values[sources, None]).flatten(0, 1)
        )

"""Block-wise selection, from KeyDiff (arXiv 2504.15364)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import LayerView, check_count
from presses._maths import beside
from presses._wrappers import ScorerWrapper


@dataclass
class BlockPress(ScorerWrapper):
    """Add one block at a time to the survivors, score them alone, and evict back to the budget.

    This runs after a dense prefill. For the paper's bounded memory, give the inner press a
    `budget` and the pipeline a `prefill_chunk_size`.

    Args:
        press: The scorer, with the ratio or the budget.
        block_size: The number of tokens that each step adds.
    """

    block_size: int = 128
    prefill_only = True
    differs_from_paper = "dense prefill"
    in_bulk = True
    _calls_rank = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("block_size", self.block_size, least=1)

    def choose(self, layer: LayerView, quota: int) -> Tensor:
        """Return a mask `[H, T]` of the entries to keep.

        A step touches only the survivors and one block, so a budget makes this linear.
        """
        device, positions = layer.positions.device, layer.positions.contiguous()
        stops = range(quota + self.block_size, layer.seen + self.block_size, self.block_size)
        edges = beside(layer, torch.tensor([0, *stops])).repeat(len(positions), 1)
        bounds = torch.searchsorted(positions, edges)  # [H, blocks + 1]: where each block begins
        slots = positions[:, :0]  # [H, N] of the survivors in `layer`; -1 is none
        widths = bounds.diff().amax(0).tolist()
        for block, stop in enumerate(stops):
            first, end = bounds[:, block, None], bounds[:, block + 1, None]
            new = first + torch.arange(widths[block], device=device)
            slots = torch.cat([slots, new.masked_fill(new >= end, -1)], dim=1).sort().values
            slots = slots[:, int((slots < 0).sum(1).min()) :]
            candidates = layer.take(slots).section(0, stop)
            slots = slots.masked_fill(~layer.top(self.press.rank(candidates), quota), -1)
        keep = positions.new_zeros(len(positions), positions.shape[1] + 1, dtype=torch.bool)
        return keep.scatter_(1, slots + 1, True)[:, 1:]

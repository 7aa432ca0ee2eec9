"""Block-wise selection, from KeyDiff (arXiv 2504.15364)."""

from dataclasses import dataclass

from torch import Tensor

from kvcomp import LayerView, check_count
from presses._wrappers import ScorerWrapper


@dataclass
class BlockPress(ScorerWrapper):
    """Add one block at a time to the survivors, score them alone, and evict back to the budget.

    This runs after a dense prefill. For the paper's bounded memory, give the inner press a
    `budget` and the pipeline a `prefill_chunk_size`.
    """

    block_size: int = 128
    prefill_only = True
    _calls_rank = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("block_size", self.block_size, least=1)

    def choose(self, layer: LayerView, quota: int) -> Tensor:
        keep = layer.positions < quota
        for start in range(quota, layer.seen, self.block_size):
            stop = start + self.block_size
            candidates = layer.keep(keep | (layer.positions >= start) & (layer.positions < stop))
            candidates = candidates.section(0, stop)
            keep = layer.mask_of(candidates.keep_top(self.press.rank(candidates), quota))
        return keep

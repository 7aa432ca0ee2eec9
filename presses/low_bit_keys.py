"""Selection by 2-bit keys, after YAKV (arXiv 2604.08426)."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cache

import torch
from torch import Tensor

from kvcomp import (
    ContextKeys,
    MinMaxCodec,
    Pages,
    QueryView,
    Selection,
    SelectorPress,
    check_count,
)

_CODEC = MinMaxCodec(2, exact_ends=True)  # ends in the model's dtype, so that none can overflow
_OUTER_LEVEL = 1.5  # in standard deviations: that of the four even levels that suit a Gaussian best


@dataclass
class LowBitKeysPress(SelectorPress):
    """Score every entry by a 2-bit copy of its key, and let each KV head read the best.

    The query heads of a group average their softmaxes. The paper's budget is 1/32 of the context
    plus the window. It stores the entries in 4 bits, as `TurboQuantPress(4)` before this one does.

    Args:
        window: The number of newest entries that are always read, within the budget.
    """

    _: KW_ONLY
    window: int = 64
    on_host: bool = True
    in_bulk = True
    takes_any_size = True
    differs_from_paper = "scalar codes, not HIGGS"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window)

    def tables(self, context: ContextKeys) -> dict[str, Tensor]:
        counts = (context.positions >= 0).sum(1, keepdim=True).clamp(min=1)
        mean = context.keys.sum(1, dtype=torch.float32) / counts
        return {"mean": mean.to(context.keys.dtype)}

    def index(self, pages: Pages) -> dict[str, Tensor]:
        keys = pages.keys[:, :, :, 0]
        rotated = _rotated(keys.float() - pages.tables["mean"][:, :, None])
        limit = _OUTER_LEVEL * rotated.square().mean(3, keepdim=True).sqrt()
        vectors = rotated.clamp(-limit, limit).to(keys.dtype).flatten(0, 1)
        encoded = _CODEC.encode(vectors, torch.zeros_like(vectors[..., 0], dtype=torch.long))
        assert encoded.scales is not None
        lines = {"codes": encoded.codes, "ends": encoded.scales}
        return {name: x.unflatten(0, keys.shape[:2]) for name, x in lines.items()}

    def select(self, step: QueryView) -> Selection:
        # The mean key adds the same to all logits of a query, so the softmax does not need it.
        logits = step.coded_logits(_rotated(step.queries.float()), "codes", "ends", _CODEC.bits)
        return step.top(step.softmax(logits).mean(2, keepdim=True), window=self.window)


def _rotated(vectors: Tensor) -> Tensor:
    """With their products unchanged, and channels that look like draws from one Gaussian."""
    return vectors @ _rotation(vectors.shape[-1], vectors.device)


@cache
@torch.inference_mode(False)
def _rotation(size: int, device: torch.device) -> Tensor:
    """`[size, size]`: scattered signs, and then a cosine transform. Saved codes depend on it."""
    channels = torch.arange(size, device=device)
    signs, odd = 1 - 2 * (channels**3 % 257 % 2), 2 * channels + 1
    angles = (odd[:, None] * odd % (8 * size)).float() * (math.pi / (4 * size))
    return signs[:, None] * angles.cos() * math.sqrt(2 / size)

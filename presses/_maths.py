"""Formulas that several methods share."""

import hashlib
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView

_TILE_ELEMENTS = 2**24


def decimal(number: float) -> Fraction:
    """The number as it was typed, so that 0.1 of 30 is exactly 3."""
    return Fraction(str(number))


def box(values: Tensor, width: int) -> Tensor:
    """The mean over `width` neighbours along the last axis of `[H, T]`, with zeros outside."""
    return F.avg_pool1d(values, width, stride=1, padding=width // 2)


def standardised(values: Tensor) -> Tensor:
    spread = values.std().clamp(min=1e-6) if values.numel() > 1 else 1.0
    return (values - values.mean()) / spread


def attention_sum(layer: LayerView, last: int | None = None) -> Tensor:
    """`[H, T]`: the attention from the `last` queries, summed, and averaged over the group."""
    return layer.attention_sums(last).mean(1)


def mean_over_heads(values: Tensor, layer: LayerView) -> Tensor:
    """`[H, T]`, by position, as heads may hold different tokens. One that lacks a token adds 0."""
    places = layer.positions + 1
    return values.new_zeros(len(values), layer.seen + 1).scatter_(1, places, values).mean(0)[places]


def entries_per_head(layer: LayerView) -> int:
    """On average."""
    return int((layer.positions >= 0).sum()) // len(layer.positions)


def projected_norms(layer: LayerView, order: int) -> Tensor:
    """`[H, G, T]`: the norm of each value after each query head's output projection."""
    blocks = layer.output_projection
    norms = torch.empty(*blocks.shape[:2], layer.values.shape[1], device=layer.values.device)
    for head, values in enumerate(layer.values):
        weights = blocks[head].float()
        for rows in tiles(len(values), weights.shape[0] * weights.shape[2]):
            norms[head, :, rows] = (values[rows].float() @ weights).norm(p=order, dim=-1)
    return norms


def tiles(rows: int, width: int) -> list[slice]:
    """Slices of `rows` that bound the memory of a result `width` wide."""
    step = max(1, _TILE_ELEMENTS // max(1, width))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def generator(seed: int | None, layer: LayerView) -> torch.Generator | None:
    """A CPU stream for this seed and this view, so that no device or batch changes the draw."""
    if seed is None:
        return None
    key = f"{seed} {layer.index} {layer.heads.start} {int(layer.positions.max())}"
    return torch.Generator().manual_seed(int(hashlib.sha256(key.encode()).hexdigest()[:15], 16))

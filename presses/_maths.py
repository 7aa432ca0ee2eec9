"""Formulas that several methods share."""

import hashlib
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import LayerView, check_count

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
    total = torch.zeros(layer.positions.shape, device=layer.keys.device)
    for tile in layer.attention_weights(last):
        total += tile.sum(2).mean(1)
    return total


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


def check_seed(seed: int | None) -> None:
    if seed is not None:
        check_count("seed", seed)


def check_odd(name: str, width: int) -> None:
    check_count(name, width, least=1)
    if width % 2 == 0:
        raise ValueError(f"{name} must be odd, to have a centre; got {width}.")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        bounds = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise ValueError(f"{name} must be a number, {bounds}; got {value!r}.")

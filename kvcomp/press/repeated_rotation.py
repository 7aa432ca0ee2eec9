"""Turning 16-bit keys again and again, with an error that does not grow.

A turn by one position changes most channels by less than 16 bits can show, so it would be lost
every time: after 1,000 steps, a slow channel would not have turned at all. Instead, a key is turned
back to position 0 and put on a grid that is coarser than any one rounding. Every later round finds
the same point of the grid again, and turns that. No second copy of the key is stored.
"""

import torch
from torch import Tensor

from kvcomp.model.rope import Rope


def turned_again(rope: Rope, keys: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Turn `[H, T, D]` from position ids `old` to `new`. What does not move keeps its bits."""
    zero = torch.zeros_like(old)
    unturned = rope.move(keys.float(), old, zero)
    one_step = rope.mean_rotation(old.new_ones(1), keys)
    mixing, partners = one_step.abs().fill_diagonal_(0).max(1)  # [D]: the channel it turns with
    on_grid = _on_grid(unturned, partners, torch.finfo(keys.dtype).eps)
    moves = (old != new)[..., None] & (mixing > 0)
    return rope.move(on_grid, zero, new).to(keys.dtype).where(moves, keys)


def _on_grid(keys: Tensor, partners: Tensor, eps: float) -> Tensor:
    """The grid's spacing is twice the dtype's own at the length of each pair of channels.

    Rounding moves either channel by at most half of the dtype's spacing. After any rotation that
    comes to at most 0.71 of it in one channel, which is less than half of the grid's.
    """
    with torch.no_grad():  # a gradient passes through unchanged
        _, exponents = torch.frexp(torch.hypot(keys, keys[..., partners]).clamp(min=1e-30))
        spacing = torch.ldexp(torch.full_like(keys, eps), exponents)
        change = (keys / spacing).round() * spacing - keys
    return keys + change

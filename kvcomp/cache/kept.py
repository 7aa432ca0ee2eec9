"""The entries that survived compression, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Kept:
    """One layer's kept entries. Never written, so rows, forks and beams share one copy.

    Head `h` of context `s` owns `offsets[i]:offsets[i + 1]`, with `i = s * heads + h`,
    in position order.
    """

    keys: Tensor  # [N, D]
    values: Tensor  # [N, D]
    positions: Tensor  # [N] int32
    offsets: Tensor  # [S * H + 1] int32
    lengths: tuple[int, ...]  # S * H; on the host, so that no step waits for the device
    heads: int

    @classmethod
    def build(
        cls, keys: Tensor, values: Tensor, positions: Tensor, lengths: Sequence[int], heads: int
    ) -> "Kept":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=keys.device)
        return cls(keys, values, positions.int(), offsets, tuple(lengths), heads)

    @classmethod
    def pack(cls, keys: Tensor, values: Tensor, positions: Tensor, keep: Tensor) -> "Kept":
        """Copy out the entries of `[..., H, T, D]` tensors that `keep` `[..., H, T]` marks."""
        where = keep.nonzero(as_tuple=True)
        lengths = keep.sum(-1).flatten().tolist()
        # Detached, as an autograd graph would hold on to the evicted entries.
        keys, values = keys.detach()[where], values.detach()[where]
        return cls.build(keys, values, positions[where], lengths, keep.shape[-2])

    @classmethod
    def join(cls, parts: Sequence["Kept"]) -> "Kept":
        """The contexts of all parts, in one buffer."""
        if len(parts) == 1:
            return parts[0]
        return cls.build(
            torch.cat([part.keys for part in parts]),
            torch.cat([part.values for part in parts]),
            torch.cat([part.positions for part in parts]),
            list(chain.from_iterable(part.lengths for part in parts)),
            parts[0].heads,
        )

    @property
    def contexts(self) -> int:
        return len(self.lengths) // self.heads

    @property
    def is_even(self) -> bool:
        return min(self.lengths) == max(self.lengths)

    def context(self, index: int) -> "Kept":
        """One context, as a view of this buffer."""
        first = index * self.heads
        lengths = self.lengths[first : first + self.heads]
        start = sum(self.lengths[:first])
        own = slice(start, start + sum(lengths))
        return self.build(
            self.keys[own], self.values[own], self.positions[own], lengths, self.heads
        )

    def select(self, indices: Sequence[int]) -> "Kept":
        """The given contexts, holding no memory for the others."""
        if list(indices) == list(range(self.contexts)):
            return self
        chosen = self.join([self.context(index) for index in indices])
        return chosen.to(self.keys.device, copy=len(indices) == 1)

    def to(self, device: torch.device, copy: bool = False) -> "Kept":
        keys, values, positions, offsets = (
            tensor.to(device, copy=copy)
            for tensor in (self.keys, self.values, self.positions, self.offsets)
        )
        return Kept(keys, values, positions, offsets, self.lengths, self.heads)

    def padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values `[S, H, T, D]`, and positions, with -1 where a head starts late."""
        longest = max(self.lengths)
        keys, values, positions = self.keys, self.values, self.positions
        if not self.is_even:
            slots = self.offsets[1:, None] + torch.arange(-longest, 0, device=keys.device)
            absent = (slots < self.offsets[:-1, None]).flatten()
            slots = slots.flatten().clamp(min=0)
            keys, values = keys.index_select(0, slots), values.index_select(0, slots)
            positions = positions[slots].masked_fill(absent, -1)
        shape = (self.contexts, self.heads, longest)
        return (
            keys.view(*shape, keys.shape[-1]),
            values.view(*shape, values.shape[-1]),
            positions.view(shape).long(),
        )

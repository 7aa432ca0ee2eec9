"""The queries and attention inputs that a press reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Recent:
    """One row's newest tokens in one layer, padding left out."""

    queries: Tensor  # [H, G, Q, D], after RoPE
    hidden_states: Tensor  # [Q, width]
    positions: Tensor  # [Q], consecutive

    def __len__(self) -> int:
        return len(self.positions)

    def last(self, count: int) -> "Recent":
        """A copy, which holds no memory for other tokens or rows."""
        own = slice(max(0, len(self) - count), None)
        parts = self.queries[:, :, own], self.hidden_states[own], self.positions[own]
        return Recent(*(part.detach().clone() for part in parts))

    @classmethod
    def join(cls, parts: Sequence["Recent"]) -> "Recent":
        if len(parts) == 1:
            return parts[0]
        return cls(
            torch.cat([part.queries for part in parts], dim=2),
            torch.cat([part.hidden_states for part in parts]),
            torch.cat([part.positions for part in parts]),
        )


def rolled(buffer: tuple[Recent, ...], new: Recent, limit: int | None) -> tuple[Recent, ...]:
    """The buffer with `new` at its end, holding at most `limit` tokens."""
    parts = [*buffer, new.last(len(new) if limit is None else limit)]
    excess = 0 if limit is None else sum(map(len, parts)) - limit
    while excess > 0:
        oldest = parts.pop(0)
        if len(oldest) > excess:
            parts.insert(0, oldest.last(len(oldest) - excess))
        excess -= len(oldest)
    return tuple(part for part in parts if len(part))

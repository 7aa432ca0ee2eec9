"""One layer's attention, stated once for every back end and for the presses."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvcomp.cache.kept import Kept

TILE_ELEMENTS = 2**24  # the most logits, or mask entries, to hold at once


@dataclass(frozen=True, eq=False)
class Rule:
    """How the model turns queries and keys into weights."""

    scale: float
    group: int  # query heads per KV head
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [H, G]: a logit per query head that takes weight but no value

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[..., Q, T]` from positions `[..., Q]` and `[..., T]`; -1 marks no token."""
        queries, keys = queries[..., :, None], keys[..., None, :]
        oldest = 0 if self.window is None else (queries - self.window + 1).clamp(min=0)
        return (keys <= queries) & (keys >= oldest)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[H, G, Q, T]` from `[H, G, Q, D]` and `[H, T, D]`, in at least float32, unmasked."""
        dtype = torch.promote_types(queries.dtype, torch.float32)
        logits = (queries.flatten(1, 2).to(dtype) * self.scale) @ keys.to(dtype).mT
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits.unflatten(1, queries.shape[1:3])

    def weights(self, logits: Tensor) -> Tensor:
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.repeat(len(logits) // len(self.sinks), 1)[..., None, None]
        return (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp()


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a forward call's tokens stand. Planned once, read by every layer."""

    queries: Tensor  # [B, Q] positions; -1 for padding
    keys: Tensor  # [B, T] positions in the tail; -1 for padding and unused slots
    span: int  # no position reaches this
    padded: bool  # some position may be -1
    fixed: bool  # the tail has a fixed shape, so its last slots need not be the queries

    def to(self, device: torch.device) -> "Layout":
        if self.keys.device == device:
            return self
        return replace(self, queries=self.queries.to(device), keys=self.keys.to(device))


@dataclass(frozen=True, eq=False)
class Problem:
    """New queries against the kept entries, which precede them all, and the tail."""

    queries: Tensor  # [B, H, G, Q, D]
    keys: Tensor  # [B, H, T, D], the tail
    values: Tensor
    kept: Kept | None
    layout: Layout
    rule: Rule
    ahead: Tensor | None = None  # [B, Q, Q] later tokens that are visible too; first call only
    allowed: Tensor | None = None  # [B, H, T] the kept entries that each row may see; S is 1

    @property
    def windowed(self) -> bool:
        """Whether the window may hide anything."""
        return self.rule.window is not None and self.layout.span > self.rule.window

    @property
    def contexts(self) -> int:
        return len(self.queries) if self.kept is None else self.kept.contexts

    def by_context(self, tensor: Tensor) -> Tensor:
        """`[B, H, G, Q, D]` as `[S * H, G, rows * Q, D]`: rows that share keys read them once."""
        return tensor.unflatten(0, (self.contexts, -1)).movedim(1, 3).flatten(3, 4).flatten(0, 1)

    def by_row(self, tensor: Tensor) -> Tensor:
        """The inverse of `by_context`."""
        tensor = tensor.unflatten(0, (self.contexts, -1)).unflatten(3, (-1, self.queries.shape[3]))
        return tensor.movedim(3, 1).flatten(0, 1)

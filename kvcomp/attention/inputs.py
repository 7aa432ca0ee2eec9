"""What every kernel is given: queries, the rule of their layer, and what each row reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kvcomp.attention.plan import AttentionPlan, Shape
from kvcomp.model.projections import LatentMaps, joined_keys

# The most logits, or mask entries, to hold at once. A GPU needs more to be worth its launches.
_TILE_ELEMENTS = {"cpu": 2**24, "other": 2**26}

_Found = TypeVar("_Found")


@dataclass(frozen=True, eq=False)
class AttentionRule:
    """How a layer turns queries and keys into weights, stated once for all kernels and presses."""

    scale: float
    group: int  # query heads per KV head
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [H, G]: a logit per query head that takes weight but no value
    # The window does not slide: the text is cut into chunks of its size, and a query sees its own.
    chunked: bool = False
    latent: LatentMaps | None = None  # if the layer stores latents

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[..., Q, T]` from positions `[..., Q]` and `[..., T]`; -1 marks no token."""
        queries, keys = queries[..., :, None], keys[..., None, :]
        oldest = (
            0 if self.window is None else (queries - self._earlier_positions(queries)).clamp(min=0)
        )
        return (keys <= queries) & (keys >= oldest)

    def oldest_visible(self, position: int) -> int:
        """The first position that a query at `position` sees."""
        return 0 if self.window is None else max(0, position - self._earlier_positions(position))

    def _earlier_positions(self, position: Any) -> Any:
        """How many earlier positions a query sees, for a number or a tensor of positions."""
        assert self.window is not None
        return position % self.window if self.chunked else self.window - 1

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
    """Where a forward call's tokens stand. It is made once, and read by every layer."""

    query_positions: Tensor  # [B, Q]; -1 for padding
    tail_positions: Tensor  # [B, T]; -1 for padding and unused slots
    span: int  # no position reaches this
    padded: bool  # some position may be -1
    static: bool = False  # the tail is a StaticCache's, whose last slots need not be the queries

    def to(self, device: torch.device) -> "Layout":
        if self.tail_positions.device == device:
            return self
        return replace(
            self,
            query_positions=self.query_positions.to(device),
            tail_positions=self.tail_positions.to(device),
        )

    def once(self, key: Hashable, work: Callable[..., _Found], *arguments: Any) -> _Found:
        """`work(*arguments)`, done by the first layer of the call that asks under this key."""
        if key not in self._found:
            self._found[key] = work(*arguments)
        return self._found[key]

    @cached_property
    def _found(self) -> dict[Hashable, Any]:
        return {}


@dataclass(frozen=True, eq=False)
class AttentionInput:
    """A row attends to its segments, which precede all its queries, and to its tail.

    The tail holds the queries' own keys. A kernel returns `[B, H, G, Q, D]`.
    """

    queries: Tensor  # [B, H, G, Q, D]
    tail_keys: Tensor  # [B, H, T, D]
    tail_values: Tensor
    layout: Layout
    rule: AttentionRule
    plan: AttentionPlan
    layer: int  # which segment of each stack is read
    future_mask: Tensor | None = None  # [B, Q, Q] later tokens that are visible; first call only

    @property
    def has_segments(self) -> bool:
        return bool(self.plan.reads)

    @property
    def shape(self) -> Shape:
        queries, channels = self.queries, (self.tail_keys.shape[3], self.tail_values.shape[3])
        return Shape._make((*queries.shape, *channels, queries.dtype, queries.device))

    @property
    def kind(self) -> Hashable:
        """Layers of one call get the same kernel if this is equal for them."""
        rule, keys, values = self.rule, self.tail_keys, self.tail_values
        absent = rule.softcap is None, rule.sinks is None, self.future_mask is None
        tails = keys.shape[2], keys.dtype, values.dtype
        return self.plan, self.shape, tails, rule.window, rule.chunked, absent

    def tensors(self) -> list[Tensor]:
        """All that the output is computed from, the stored entries and their bias included."""
        tensors = [self.queries, self.tail_keys, self.tail_values]
        for read in self.plan.reads:
            tensors += [x for own in read.segments(self.layer) for x in own.tensors(links=True)]
        return tensors if self.rule.sinks is None else [*tensors, self.rule.sinks]

    @property
    def needs_gradient(self) -> bool:
        """If so, a kernel that has no backward pass must decline."""
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors())

    @property
    def needs_derivative(self) -> bool:
        """In backward or in forward mode. If so, a kernel that reads addresses must decline."""
        if torch.compiler.is_compiling():
            return self.needs_gradient
        backward = torch.is_grad_enabled()
        given = self.queries, self.tail_keys, self.tail_values, self.rule.sinks
        return any(
            (backward and x.requires_grad) or unpack_dual(x).tangent is not None
            for x in (self.tensors() if backward else given)
            if x is not None
        )

    @property
    def windowed(self) -> bool:
        """Whether the window may hide anything."""
        return self.rule.window is not None and self.layout.span > self.rule.window

    @property
    def absorbed(self) -> bool:
        """Whether the queries are longer than the keys, and go on over the values: the latents."""
        return self.queries.shape[4] > self.tail_keys.shape[3]

    def whole_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """What the queries are multiplied with, from stored keys and values."""
        return joined_keys(keys, values) if self.absorbed else keys

    def asked_by(self, queries: Tensor, rule: AttentionRule) -> "AttentionInput":
        """The same entries for another layer, whose queries may be of the last tokens only."""
        count, layout, future_mask = queries.shape[3], self.layout, self.future_mask
        if count < self.queries.shape[3]:
            layout = replace(layout, query_positions=layout.query_positions[:, -count:])
            future_mask = None if future_mask is None else future_mask[:, -count:]
        return replace(self, queries=queries, rule=rule, layout=layout, future_mask=future_mask)


def tile_elements(like: Tensor) -> int:
    return _TILE_ELEMENTS["cpu" if like.is_cpu else "other"]


def fold_rows(tensor: Tensor) -> Tensor:
    """`[rows, H, G, Q, D]` as `[H, G, rows * Q, D]`, so that shared keys are read once."""
    return tensor.movedim(0, 2).flatten(2, 3)


def unfold_rows(tensor: Tensor, rows: int) -> Tensor:
    """The inverse of `fold_rows`."""
    return tensor.unflatten(2, (rows, -1)).movedim(2, 0)

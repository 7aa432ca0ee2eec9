"""What lies behind a view: one layer of one row or, in bulk, several layers of several rows.

In bulk the heads lie row after row, and within a row layer after layer. Each such layer of a row
is a *member* of the view.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule
from kvcomp.cache.gradients import gradients_on
from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.rope import Rope
from kvcomp.model.tokens import Tokens
from kvcomp.press.checks import Checks
from kvcomp.press.memo import Memo


class RowFacts(NamedTuple):
    key: int  # the `id` of its `Row`, by which a check that is read late finds it
    seen: int  # its tokens so far
    rope_offset: int  # the next position id, less `seen`
    tokens: Tokens | None = None  # all of them, where they are known
    prompt_length: int | None = None  # as in `Row`


@dataclass(frozen=True, eq=False)
class RecentTokens:
    """The rows' newest tokens, padding left out. They are gathered only if a press reads them."""

    count: int
    queries: Callable[[], Tensor]  # [heads, G, Q, D], after RoPE
    hidden_states: Callable[[], Tensor]  # [members, Q, width]


@dataclass(frozen=True, eq=False)
class LayerInputs:
    parts: ModelParts
    backend: str
    layers: tuple[int, ...]
    rows: tuple[RowFacts, ...]
    rule: AttentionRule  # with the sinks of all the heads
    new: int  # the tokens that this call fed to each row
    known_recent: RecentTokens | None = None
    future_mask: Tensor | None = None  # [Q, Q] later tokens that the queries saw
    ends_turn: bool = False
    memo: Memo | None = None  # where several presses look at this layer
    checks: Checks = field(default_factory=Checks)
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)  # in the model's call

    @cached_property
    def seen(self) -> int:
        """Of the longest row. They differ only for a press that `takes_any_length`."""
        return max(row.seen for row in self.rows)

    @property
    def rope_offset(self) -> int:
        return self.rows[0].rope_offset

    @property
    def members(self) -> int:
        return len(self.rows) * len(self.layers)

    def member(self, number: int, heads: slice) -> "LayerInputs":
        """Of one member, which has these of the heads."""
        if self.members == 1:
            return self
        row, layer = divmod(number, len(self.layers))
        rule, own = self.rule, None
        if (recent := self.known_recent) is not None:
            own = RecentTokens(
                recent.count,
                lambda: recent.queries()[heads],
                lambda: recent.hidden_states()[number, None],
            )
        return replace(
            self,
            layers=(self.layers[layer],),
            rows=(self.rows[row],),
            rule=rule if rule.sinks is None else replace(rule, sinks=rule.sinks[heads]),
            known_recent=own,
        )

    @property
    def tokens(self) -> Tokens:
        return self.tokens_by_row[0]

    @property
    def tokens_by_row(self) -> list[Tokens]:
        known = [row.tokens for row in self.rows if row.tokens is not None]
        if len(known) < len(self.rows):
            raise UnsupportedError(
                "Token ids and spans are known in a prefill, not while decoding."
            )
        return known

    @property
    def recent(self) -> RecentTokens:
        if self.known_recent is None:
            raise UnsupportedError(
                "Queries and hidden states are gone once the prefill is over. "
                "Put what `finish` needs into `layer.notes`, in `compress`."
            )
        return self.known_recent

    @property
    def rope(self) -> Rope:
        return self.parts.layers[self.layers[0]].rope

    def common_rope(self, like: Tensor) -> Rope:
        """For turning the vectors of all layers at once. `like` is any of them."""
        if len({self.parts.layers[layer].rope.turns(like) for layer in self.layers}) > 1:
            raise UnsupportedError(
                f"Layers {list(self.layers)} look alike, but only some of them have RoPE. "
                "Set `press.in_bulk = False` to have the press see them one by one."
            )
        return self.rope

    @cached_property
    def before_rope(self) -> tuple[Tensor, Tensor]:
        """Queries `[heads, G, Q, D]` and keys `[heads, Q, D]`, from each layer's own module."""
        with gradients_on(self.has_gradients):  # whoever happens to ask first
            states, stop = self.recent.hidden_states(), self.seen + self.rope_offset
            ids = torch.arange(stop - self.recent.count, stop, device=states.device)
            found = [
                self.parts.layers[layer].rope.before_rope(own, ids)
                for layer, own in zip(self.layers * len(self.rows), states, strict=True)
            ]
            if len(found) == 1:
                return found[0]
            queries, keys = map(torch.cat, zip(*found, strict=True))
            return queries, keys

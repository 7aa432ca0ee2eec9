"""What lies behind the views of one row of one layer."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from kvcomp.attention.rule import AttentionRule
from kvcomp.errors import UnsupportedError
from kvcomp.model.parts import ModelParts
from kvcomp.model.rope import Rope
from kvcomp.model.tokens import Tokens
from kvcomp.press.checks import Checks
from kvcomp.press.gradients import gradients_on
from kvcomp.press.memo import Memo


@dataclass(frozen=True, eq=False)
class RecentTokens:
    """The row's newest tokens, padding left out."""

    queries: Tensor  # [H, G, Q, D], after RoPE
    hidden_states: Tensor  # [Q, width]
    positions: Tensor  # [Q], consecutive


@dataclass(frozen=True, eq=False)
class LayerInputs:
    parts: ModelParts
    backend: str
    index: int
    rule: AttentionRule
    seen: int  # the row's tokens so far
    new: int  # of those, fed by this call
    rope_offset: int  # the next position id, less `seen`
    known_tokens: Tokens | None = None
    known_recent: RecentTokens | None = None
    future_mask: Tensor | None = None  # [Q, Q] later tokens that the queries saw
    ends_turn: bool = False
    memo: Memo | None = None  # where several presses look at this layer
    checks: Checks = field(default_factory=Checks)
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)  # in the model's call

    @property
    def tokens(self) -> Tokens:
        if self.known_tokens is None:
            raise UnsupportedError(
                "Token ids and spans are known in a prefill, not while decoding."
            )
        return self.known_tokens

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
        return self.parts.layers[self.index].rope

    @cached_property
    def before_rope(self) -> tuple[Tensor, Tensor]:
        with gradients_on(self.has_gradients):  # whoever happens to ask first
            return self.rope.before_rope(
                self.recent.hidden_states, self.recent.positions + self.rope_offset
            )

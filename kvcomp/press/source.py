"""What lies behind the views of one row of one layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from kvcomp.attention.problem import Rule
from kvcomp.cache.recent import Recent
from kvcomp.compat.model import ModelParts
from kvcomp.compat.rope import Rope
from kvcomp.errors import UnsupportedError
from kvcomp.tokens import Tokens


@dataclass(eq=False)
class Source:
    parts: ModelParts
    index: int
    rule: Rule
    seen: int  # the row's tokens so far
    new: int  # of those, fed by this call
    shift: int  # the next position id, less `seen`
    known_tokens: Tokens | None = None
    known_recent: Recent | None = None
    ahead: Tensor | None = None  # [Q, Q] later tokens that the queries saw
    ends_turn: bool = False
    memo: list[Any] | None = None  # in a sweep, what `shared` methods have returned

    @property
    def tokens(self) -> Tokens:
        if self.known_tokens is None:
            raise UnsupportedError(
                "Token ids and spans are known in a prefill, not while decoding."
            )
        return self.known_tokens

    @property
    def recent(self) -> Recent:
        if self.known_recent is None:
            raise UnsupportedError(
                "Queries and hidden states are gone once the prefill is over. "
                "Put what `finish` needs into `layer.notes`, in `compress`."
            )
        return self.known_recent

    @property
    def rope(self) -> Rope:
        return self.parts.ropes[self.index]

    @cached_property
    def before_rope(self) -> tuple[Tensor, Tensor]:
        return self.rope.before_rope(self.recent.hidden_states, self.recent.positions + self.shift)

    def visible(self, queries: slice, positions: Tensor) -> Tensor:
        """`[H, queries, T]`: the model's mask over entries at `positions`."""
        mask = self.rule.visible(self.recent.positions[queries], positions)
        if self.ahead is not None:
            mask |= self.ahead[queries][:, positions].movedim(0, 1) & (positions >= 0)[:, None]
        return mask

"""The state of one `with` block, and of one forward call within it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcomp.attention.problem import Layout, Rule
from kvcomp.cache.ledger import Ledger
from kvcomp.compat.model import ModelParts
from kvcomp.template import ChatTemplate
from kvcomp.tokens import Tokens

if TYPE_CHECKING:
    from kvcomp.press.base import Press

uncompiled = torch.compiler.disable(
    reason="kvcomp compiles only calls onto a compressed StaticCache of fixed capacity. "
    "Compress with the uncompiled model, or compile without fullgraph=True."
)


@dataclass(frozen=True, eq=False)
class Mode:
    backend: str
    press: "Press | None" = None
    template: ChatTemplate | None = None
    rows: Sequence[Tokens] | None = None  # each whole row; if given, the next call ends compressed
    bits: int | None = None  # for a cache that this block fills
    ends_turn: bool = False  # the call is a conversation's finished turn
    again: bool = False  # `compress` runs even though the cache is not empty


@dataclass(frozen=True)
class Progress:
    """How far a row has come, counting the call that is beginning."""

    calls: int  # since the prefill, or since `while_decoding` last ran
    tokens: int  # fed by those calls
    new: int  # fed by this call
    seen: int  # in all, evicted ones included


@dataclass(eq=False)
class Step:
    """A forward call onto a ragged cache. It hangs on the ledger while it lasts."""

    parts: ModelParts
    mode: Mode
    cache: Any
    ledger: Ledger
    depth: int  # of the model, in the stack, that was called
    past: Any  # slots seen before this call
    slots: Tensor  # [Q] where the new tokens go in the tail
    layout: Layout
    undo: Callable[[], None] | None = None  # None in a compiled step, which cannot be undone
    own_positions: bool = False  # the position ids are kvcomp's, not the caller's
    rules: dict[int, Rule] = field(default_factory=dict)  # of the layers that have run

    # Set if the press has a part in this call.
    press: "Press | None" = None
    prefills: bool = False  # it runs `compress`, not `while_decoding`
    due: Sequence[bool] = ()  # the rows that it runs on
    folds: bool = False  # every layer moves its tail into its kept entries
    rows: Sequence[Tokens] = ()
    switch: Any = None  # sets another mode for a block, as for a replay

    def abandon(self) -> None:
        self.ledger.step = None
        if self.undo is not None:
            self.undo()

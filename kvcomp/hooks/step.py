"""The state of one `with` block, and of one forward call within it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcomp.attention.problem import Layout
from kvcomp.cache.ledger import Ledger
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
    rows: Sequence[Tokens] | None = None


@dataclass(eq=False)
class Step:
    """A forward call onto a ragged cache. It hangs on the ledger while it lasts."""

    cache: Any
    ledger: Ledger
    depth: int  # of the model, in the stack, that was called
    past: Any  # slots seen before this call
    slots: Tensor  # [Q] where the new tokens go in the tail
    layout: Layout
    num_layers: int
    undo: Callable[[], None] | None = None  # None in a compiled step, which cannot be undone
    press: "Press | None" = None  # set if this call compresses
    rows: Sequence[Tokens] = ()  # if it does: each row so far
    own_positions: bool = False  # the position ids are kvcomp's, not the caller's
    windows: dict[int, int | None] = field(default_factory=dict)  # of the layers that have run

    def abandon(self) -> None:
        self.ledger.step = None
        if self.undo is not None:
            self.undo()

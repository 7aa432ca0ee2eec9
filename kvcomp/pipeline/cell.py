"""One press's version of a context, in a sweep."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvcomp.cache.kept import Kept
from kvcomp.cache.measure import held_bytes
from kvcomp.pipeline.contents import Contents
from kvcomp.pipeline.fanout import Choice, Outcome
from kvcomp.tokens import Tokens


@dataclass(frozen=True, eq=False)
class Cell:
    full: Contents  # shared with other cells; or, with no outcome, the cell's own cache
    outcome: Outcome | None
    held: Tokens  # the end of a question that was compressed with the context
    bits: int | None = None  # to store its outcome in

    def _kept(self, index: int) -> Kept:
        full = self.full.kept[index]
        return (full if self.outcome is None else self.outcome.kept(index, full)).quantized(
            self.bits
        )

    def contents(self) -> Contents:
        """The cache that this cell would have had alone."""
        kept = {index: self._kept(index) for index in self.full.kept}
        moved = None if self.outcome is None else self.outcome.next_position_id
        move = self.full.move if moved is None else moved - len(self.full) - self.full.shift
        return replace(self.full, kept=kept, move=move, bits=self.bits or self.full.bits)

    @property
    def is_choice(self) -> bool:
        """Whether masks over an even, full cache say all that there is to this cell."""
        if self.bits is not None:
            return False
        if self.outcome is None:
            return all(layer.is_even for layer in self.full.kept.values())
        layers = self.outcome.layers.values()
        return self.outcome.next_position_id is None and all(isinstance(x, Choice) for x in layers)

    def mask(self, index: int) -> Tensor:
        layer = None if self.outcome is None else self.outcome.layers[index]
        if isinstance(layer, Choice):
            return layer.mask
        full = self.full.kept[index]
        return torch.ones(full.heads, full.lengths[0], dtype=torch.bool, device=full.keys.device)

    @property
    def entries_seen(self) -> int:
        return len(self.full) * sum(layer.heads for layer in self.full.kept.values())

    @property
    def bytes_per_token(self) -> int:
        layers = self.full.kept.values()
        return sum(x.heads * sum(x.sizes) * x.dtype.itemsize for x in layers)

    @property
    def kept_fraction(self) -> float:
        return self._measured[0] / self.entries_seen

    @property
    def cache_bytes(self) -> int:
        return self._measured[1]

    @cached_property
    def _measured(self) -> tuple[int, int]:
        """Entries and bytes, from the tensors that it would hold: built one layer at a time."""
        entries, size = 0, held_bytes(self.full.states)
        for layer in map(self._kept, self.full.kept):
            entries, size = entries + sum(layer.lengths), size + held_bytes(layer)
        return entries, size

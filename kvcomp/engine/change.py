"""Whether a press has changed a row's cache at all, which the cache's size cannot tell.

A press may edit entries and save no byte. It may also return edited entries that equal the old
ones. Only the device knows that, and it is not asked until someone wants the answer.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from kvcomp.press.layer_view import LayerView


@dataclass(frozen=True, eq=False)
class Change:
    is_certain: bool = False
    # Otherwise there was one if `flags[row]` is true for any of these pairs.
    flags: tuple[tuple[Tensor, int], ...] = ()

    def __or__(self, other: "Change") -> "Change":
        if self.is_certain or other.is_certain:
            return CHANGED
        return Change(flags=self.flags + other.flags) if other.flags else self

    @cached_property
    def happened(self) -> bool:
        """It may wait for the device."""
        return self.is_certain or any(bool(flags[row]) for flags, row in self.flags)


CHANGED, UNCHANGED = Change(True), Change()


def edits_by_row(kept: LayerView, shown: LayerView | None, rows: int) -> list[Change]:
    """What a press that returned `kept` did beside evicting. `shown` is the view that it got."""
    if not kept._edited:
        return [UNCHANGED] * rows
    if shown is None or shown._edited or kept.keys.shape != shown.keys.shape:
        return [CHANGED] * rows
    differs = (kept.keys != shown.keys).any(2) | (kept.values != shown.values).any(2)
    if kept._bias is not shown._bias:
        differs |= kept.bias != shown.bias
    flags = differs.reshape(rows, -1).any(1)
    return [Change(flags=((flags, row),)) for row in range(rows)]

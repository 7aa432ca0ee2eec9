"""What `keep` returns at first: a mask over a view, with no entry copied yet.

Most views that `keep` returns are only stored. A sweep stores just the mask, and a single press
packs the entries straight from the source. Copying would also wait for a GPU, to learn how long
the heads are. So it happens only when a press reads the narrower view.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Selection:
    source: Any  # the `Entries` that it selects from
    mask: Tensor  # [H, T]; it marks no empty slot
    lengths: tuple[int, ...] | None  # what it marks in each head, if the host knows


class CopiedOnUse:
    """Stands for a field that a view lacks for as long as it is only a `Selection`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: Any, owner: type) -> Any:
        if view is None:
            return self
        selection = view._selection
        vars(view).update(vars(selection.source._copied(selection)), _selection=None)
        return vars(view)[self._name]

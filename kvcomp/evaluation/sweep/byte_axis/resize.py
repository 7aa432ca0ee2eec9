"""Setting the size of a press that is built, wherever its config follows `budget` or `ratio`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcomp.press.base import Press

_MARGIN = 1e-6  # of a token, so that a press which rounds down still comes to the budget


@dataclass(frozen=True)
class FoundSize:
    """One size for one context, in both of the forms that a press may take."""

    budget: int
    ratio: float

    @classmethod
    def of(cls, budget: int, tokens: int) -> "FoundSize":
        return cls(budget, max(0.0, 1 - (budget + _MARGIN) / tokens))


def resized(press: Press, options: Sequence[str], size: FoundSize) -> Press:
    """A copy with these options set, such as `presses.0.budget`. All else stays shared."""
    for option in options:
        press = _with_size(press, option.split("."), size)
    return press


def _with_size(holder: Any, path: list[str], size: FoundSize) -> Any:
    name, *rest = path
    if not rest:
        return holder.resized(**{name: size.budget if name == "budget" else size.ratio})
    if isinstance(holder, dict):
        return holder | {name: _with_size(holder[name], rest, size)}
    if isinstance(holder, list | tuple):
        items = list(holder)
        items[int(name)] = _with_size(items[int(name)], rest, size)
        return type(holder)(items)
    twin = copy.copy(holder)
    setattr(twin, name, _with_size(getattr(holder, name), rest, size))
    return twin

"""Computing a score once for all the cells of a sweep that differ only in their size."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from kvcomp.press.entries import Entries

_SIZE = ("compression_ratio", "budget")
Result = TypeVar("Result")


def shared(method: Callable[[Any, Any], Result]) -> Callable[[Any, Any], Result]:
    """Decorate a press's `method(self, view)`, so that a sweep reuses it across ratios.

    The result is reused only by presses of the same class and settings, on the same view, and
    only if the method read neither `compression_ratio` nor `budget`.
    """

    @wraps(method)
    def reusing(press: Any, view: Any) -> Result:
        memo = view._inputs.memo if isinstance(view, Entries) else view._memo
        if memo is None or (isinstance(view, Entries) and view.notes):
            return method(press, view)
        entries = (view.keys, view.values, view.length) if isinstance(view, Entries) else ()
        settings = {name: value for name, value in vars(press).items() if name not in _SIZE}
        key = [method, type(press), *entries, *settings, *settings.values()]
        for known, result in memo.results:
            if len(known) == len(key) and all(map(_same, known, key)):
                return result
        reads: list[str] = []
        result = method(_watched(press, reads), view)
        if not reads:
            memo.results.append((key, result))
        return result

    return reusing


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, str | int | float) and a == b)


def _watched(press: Any, reads: list[str]) -> Any:
    """A twin of the press that reports each look at its size."""

    def look(self: Any, name: str) -> Any:
        if name in _SIZE:
            reads.append(name)
        return object.__getattribute__(self, name)

    twin = copy.copy(press)
    twin.__class__ = type(type(press).__name__, (type(press),), {"__getattribute__": look})
    return twin

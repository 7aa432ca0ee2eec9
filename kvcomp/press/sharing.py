"""Computing a score once for all the cells of a sweep that differ only in their size."""

import copy
from collections.abc import Callable
from functools import wraps
from pathlib import PurePath
from typing import Any, TypeVar

from kvcomp.press.entries import Entries
from kvcomp.press.memo import Memo

_SIZE = ("compression_ratio", "budget")
Result = TypeVar("Result")


def shared(method: Callable[[Any, Any], Result]) -> Callable[[Any, Any], Result]:
    """Decorate a press's `method(self, view)`, so that a sweep reuses it across ratios.

    The result is reused only by presses of the same class and settings, on the same view, and
    only if the method read neither `compression_ratio` nor `budget`. Each gets a copy of its own.
    """

    @wraps(method)
    def reusing(press: Any, view: Any) -> Result:
        memo = _memo_of(view)
        if memo is None:
            return method(press, view)
        entries = (view.keys, view.values, view.length) if isinstance(view, Entries) else ()
        settings = _settings(press)
        key = [method, type(press), *entries, *settings, *settings.values()]
        for known, result in memo.results:
            if len(known) == len(key) and all(map(_same, known, key)):
                return _copied(result, view)
        reads: list[str] = []
        result = method(_watched(press, reads), view)
        if not reads:
            memo.results.append((key, _copied(result, view)))
        return result

    return reusing


def same_settings(a: Any, b: Any) -> bool:
    """Whether two presses differ in nothing but their size."""
    return _same(list(_settings(a).items()), list(_settings(b).items()))


def _settings(press: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(press).items() if name not in _SIZE}


def _memo_of(view: Any) -> Memo | None:
    """None for a view that a press has narrowed or noted on, since no other cell has that one."""
    if not isinstance(view, Entries):
        return view._memo
    return None if view.notes or view.keys.shape[1] < view.seen else view._inputs.memo


def _copied(result: Result, view: Any) -> Result:
    """So that a press may write to what it gets. The model behind a view is not copied."""
    views = [view] if isinstance(view, Entries) else vars(view).get("layers", {}).values()
    behind = [view, view.model, *(x._inputs for x in views)]
    return copy.deepcopy(result, {id(x): x for x in behind})


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, str | int | float | PurePath) and a == b


def _watched(press: Any, reads: list[str]) -> Any:
    """A twin of the press that reports each look at its size."""

    def look(self: Any, name: str) -> Any:
        if name in _SIZE:
            reads.append(name)
        return object.__getattribute__(self, name)

    twin = copy.copy(press)
    twin.__class__ = type(type(press).__name__, (type(press),), {"__getattribute__": look})
    return twin

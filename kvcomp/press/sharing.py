"""Computing a score once for all the cells of a sweep that differ only in their size."""

import copy
from collections.abc import Callable
from functools import wraps
from pathlib import PurePath
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kvcomp.press.base import Press, attributes
from kvcomp.press.entries import Entries
from kvcomp.press.layer_inputs import Memo

_SIZE = ("compression_ratio", "budget", "byte_fraction")
Result = TypeVar("Result")


def shared(method: Callable[[Any, Any], Result]) -> Callable[[Any, Any], Result]:
    """Decorate a press's `method(self, view)`, so that a sweep reuses it across ratios.

    The result is reused only by presses of the same class and settings, on the same view. Each
    gets a copy of its own. Nothing is reused of a call that reads `compression_ratio`, `budget` or
    `byte_fraction`, or that leaves a trace: a note, a change to the view or the press, or a draw
    from torch.
    """

    @wraps(method)
    def reusing(press: Any, view: Any) -> Result:
        memo = _memo_of(view)
        if memo is None:
            return method(press, view)
        entries: tuple[Any, ...]
        if not isinstance(view, Entries):
            layers = vars(view).get("layers", {}).values()
            entries = view._groups, *filter(None, map(_protected_in, layers))
        else:
            entries = view.keys, view.values, view.length, _protected_in(view)
            entries += view._bias, view._key_codes, view._value_codes
        settings = _settings(press)
        key = [method, _own_class(press), *entries, *settings, *settings.values()]
        checks = view._inputs.checks if isinstance(view, Entries) else view._checks
        put_off = [] if checks.put_off is None else checks.put_off
        for known, result, its_checks in memo.results:
            if len(known) == len(key) and all(map(same_value, known, key)):
                put_off += its_checks
                return _copied(result, view)
        earlier_checks = len(put_off)
        reads: list[str] = []
        twin, draws = _watched(press, reads), _generator_states()
        result = method(twin, view)
        assigned = _carry_over(twin, press, settings)
        drew = not all(map(torch.equal, draws, _generator_states()))
        if not (reads or assigned or drew) and _memo_of(view) is memo:
            memo.results.append((key, _copied(result, view), put_off[earlier_checks:]))
        return result

    return reusing


def same_settings(a: Any, b: Any) -> bool:
    """Whether two presses differ in nothing but their size."""
    return same_value(list(_settings(a).items()), list(_settings(b).items()))


def same_press(a: Any, b: Any, any_size: bool) -> bool:
    """Whether two presses and all inside them are known to be alike, if `any_size` but for that."""
    if a is b or type(a) is not type(b) or not isinstance(a, Press):
        return same_value(a, b)
    ours, theirs = (_settings(x) if any_size else attributes(x) for x in (a, b))
    return ours.keys() == theirs.keys() and all(
        same_press(value, theirs[name], any_size) for name, value in ours.items()
    )


def _settings(press: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes(press).items() if name not in _SIZE}


def _carry_over(twin: Any, press: Any, before: dict[str, Any]) -> bool:
    """Give the press what a method has assigned to its twin, and say whether there was any."""
    assigned = {k: x for k, x in _settings(twin).items() if k not in before or before[k] is not x}
    for name, value in assigned.items():
        setattr(press, name, value)
    return bool(assigned)


def _generator_states() -> list[Tensor]:
    return [x.get_state() for x in (torch.default_generator, *torch.cuda.default_generators)]


def _memo_of(view: Any) -> Memo | None:
    """None for a view that a press has narrowed or noted on, since no other cell has that one."""
    if not isinstance(view, Entries):
        return view._memo if view._is_untouched else None
    return None if view.notes or view.keys.shape[1] < view.seen else view._inputs.memo


def _protected_in(view: Entries) -> Any:
    return view._protection and view._protection.sections


def _copied(result: Result, view: Any) -> Result:
    """So that a press may write to what it gets. The model behind a view is not copied."""
    if isinstance(result, Tensor):
        return cast(Result, result.clone())
    views = [view] if isinstance(view, Entries) else vars(view).get("layers", {}).values()
    behind = [view, view.model, *(x._inputs for x in views)]
    return copy.deepcopy(result, {id(x): x for x in behind})


def same_value(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    return isinstance(a, str | int | float | PurePath) and a == b


def _watched(press: Any, reads: list[str]) -> Any:
    """A twin of the press that reports each look at its size."""
    inherited: Any = type(press).__getattribute__  # the press may be a twin itself

    def look(self: Any, name: str) -> Any:
        if name in _SIZE:
            reads.append(name)
        return inherited(self, name)

    twin, members = copy.copy(press), {"__getattribute__": look, "_twin_of": _own_class(press)}
    twin.__class__ = type(type(press).__name__, (type(press),), members)
    return twin


def _own_class(press: Any) -> type:
    return vars(type(press)).get("_twin_of", type(press))

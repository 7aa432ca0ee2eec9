"""Twins of a press that holds a selector: ones that never or always select, or are watched.

A twin is a copy whose selector is of a subclass, so the press's own code runs unchanged.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from kvcomp.press.base import Press
from kvcomp.press.query_view import QueryView, Selection
from kvcomp.press.selector import Pages, SelectorPress

_WAITING = {
    "item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__",
    "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "equal",
    "allclose",
}  # fmt: skip
_UPLOADS = ("to", "cuda", "type_as", "copy_")
_KVCOMP, _TORCH = str(Path(__file__).parents[1]) + "/", str(Path(torch.__file__).parent) + "/"


def reading_everything(press: Press) -> Press:
    """A twin that stores what the press stores, and whose queries read all of that."""
    twin = copy.deepcopy(press)
    for part in [x for x in twin.walk() if isinstance(x, SelectorPress)]:
        _subclass(part, query_selector=None, _check_inside=Press._check_inside)
    return twin


def always_selecting(press: Press) -> Press:
    """A twin that has no dense question, so that any call shows what it selects."""
    if not press.query_selector.dense_question:
        return press
    twin = copy.deepcopy(press)
    _subclass(twin.query_selector, dense_question=property(lambda _: False, lambda *_: None))
    return twin


def watched(press: Press) -> Press:
    """A twin whose selector reports to the `Watch` that is open."""
    twin = copy.deepcopy(press)
    for part in list(twin.query_selector.walk()):
        _subclass(part, __getattribute__=_noting_sizes)
    _subclass(twin.query_selector, index=_watched_index, select=_watched_select)
    return twin


def _subclass(press: Press, **members: Any) -> None:
    """What its class has declared still holds."""
    own = type(press)
    flags = ("in_bulk", "takes_any_size", "takes_any_length", "skips_encoded")
    members |= {name: vars(own)[name] for name in flags if name in vars(own)}
    press.__class__ = type(own.__name__, (own,), {"__slots__": (), **members})


class Choice(NamedTuple):
    """One call of `select`."""

    step: QueryView
    selection: Selection
    least: int  # the entries that it has told `top` to read whatever the budget


@dataclass
class Watch:
    """What a selector does while this is open."""

    on_choice: Callable[[Choice], None]
    on_pages: Callable[[Pages, Callable[[Pages], Mapping[str, Tensor]]], None]  # with `index`
    selector: Any = None  # the copy that really runs
    method: str | None = None  # that is running
    # Where it first did each of these.
    waited: str | None = None
    left_on_host: str | None = None
    drew: str | None = None
    read_size: str | None = None

    @contextmanager
    def open(self) -> Iterator["Watch"]:
        before = _watch.set(self)
        try:
            yield self
        finally:
            _watch.reset(before)

    @contextmanager
    def running(self, selector: SelectorPress, method: str, layer: int) -> Iterator[None]:
        self.selector, self.method = selector, f"in layer {layer}, {method}"
        state = torch.get_rng_state()
        try:
            with _Operations(self):
                yield
            if not torch.get_rng_state().equal(state):
                self.drew = self.drew or f"{self.method} draws from it"
        finally:
            self.method = None


_watch: ContextVar[Watch] = ContextVar("kvcomp_watch")


def _noting_sizes(press: Any, name: str) -> Any:
    is_size = name in ("budget", "compression_ratio")
    if is_size and (watch := _watch.get(None)) is not None and watch.method is not None:
        watch.read_size = watch.read_size or f"{watch.method} reads self.{name}{_place()}"
    return object.__getattribute__(press, name)


def _watched_index(press: Any, pages: Pages) -> Any:
    index, watch = super(type(press), press).index, _watch.get()
    if watch.method is not None:  # `select` itself calls it
        return index(pages)
    with watch.running(press, "index", pages.layer):
        lines = index(pages)
    watch.on_pages(pages, index)
    return lines


def _watched_select(press: Any, step: QueryView) -> Any:
    select, watch, least = super(type(press), press).select, _watch.get(), [0]
    if watch.method is not None:
        return select(step)

    def top(*arguments: Any, **options: Any) -> Selection:
        selection = QueryView.top(step, *arguments, **options)
        size, edges = selection.page_size or 1, options.get("sinks", 0) + options.get("window", 0)
        least.append(max(options.get("least_pages", 1) * size, edges + 2 * size))
        return selection

    vars(step)["top"] = top
    with watch.running(press, "select", step.layer):
        selection = select(step)
    del vars(step)["top"]
    watch.on_choice(Choice(step, selection, max(least)))
    return selection


class _Operations(TorchFunctionMode):
    """Notes the press's own calls of torch that a GPU would wait for, or would refuse.

    A tensor is taken to be on the device, unless it was made from nothing and with no `device`.
    """

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch, self._on_host = watch, WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name == "__get__" or not (place := _place()):
            return result
        watch, given = self._watch, tree_leaves((args, kwargs))
        on_host = [x for x in given if isinstance(x, Tensor) and x in self._on_host]
        others = [x for x in given if isinstance(x, Tensor) and x not in self._on_host]
        if others and (what := _waits(name, args, kwargs or {})):
            watch.waited = watch.waited or f"{watch.method} {what}{place}"
        if others and name not in _UPLOADS and any(x.ndim for x in on_host):
            watch.left_on_host = (
                watch.left_on_host or f"{watch.method} uses one from the CPU{place}"
            )
        if not (others or name == "cuda" or any(isinstance(x, torch.device) for x in given)):
            self._on_host.update({x: True for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result


def _waits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if name in _WAITING or (name == "where" and len(args) + len(kwargs) == 1):
        return "uses a tensor as a condition" if name == "__bool__" else f"calls {name.strip('_')}"
    indices = tree_leaves(args[1]) if name == "__getitem__" else ()
    if any(isinstance(x, Tensor) and x.dtype == torch.bool for x in indices):
        return "indexes by a mask"
    return None


def _place() -> str:
    """Of the call that led here, or nothing if that is kvcomp's own."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith((__file__, _TORCH)):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(_KVCOMP):
        return ""
    return f", at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"

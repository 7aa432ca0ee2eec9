"""A press among others: beside the other cells of a sweep, and inside wrappers."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvcomp.cache.dense import DenseLayer, unpack
from kvcomp.conformance.trial import Require, Trial, first, gap, stored_difference
from kvcomp.engine.context import Context
from kvcomp.engine.engine import Engine
from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import ChatTemplate
from kvcomp.press.base import Press
from kvcomp.press.context_view import ContextView
from kvcomp.press.layer_view import LayerView
from kvcomp.prompt.builder import Prompt

_SHARED = ("keys", "values", "positions", "queries", "hidden_states", "query_positions")


class _Witness(Press):
    """A cell that keeps everything, and remembers what all the cells were given."""

    def __init__(self) -> None:
        self.views: list[LayerView] = []
        self._given: list[tuple[int, str, Tensor, Tensor]] = []

    def compress(self, layer: LayerView) -> LayerView:
        self.views.append(layer)
        self._remember(layer, _SHARED)
        return layer

    def finish(self, context: ContextView) -> None:
        for layer in context.layers.values():
            self._remember(layer, _SHARED[:3])

    def check_unwritten(self, require: Require) -> None:
        for index, name, now, then in self._given:
            size = gap(now, then)
            require(
                f"it must not write to layer.{name}, which other cells share",
                f"in layer {index}, it changes them by up to {size:.3g}" if size else None,
            )

    def _remember(self, layer: LayerView, names: tuple[str, ...]) -> None:
        tensors = {name: getattr(layer, name) for name in names}
        self._given += [(layer.index, name, x, x.clone()) for name, x in tensors.items()]


def check_among_others(
    trial: Trial, ids: Tensor, alone: dict[int, DenseLayer], require: Require
) -> list[str]:
    """`alone` is what the press stored of `ids` by itself. Gives a line for each check."""
    press, witness = trial.press, _Witness()
    unsized = _unsized(press)
    template = None if trial.tokenizer is None else ChatTemplate(trial.tokenizer)
    try:  # the press's second cell reuses what its first has shared
        whole, one, other, *resized = Engine(trial.parts).compress(
            Prompt(trial.tokens(ids)), [witness, press, press, *unsized], template=template
        )
    finally:  # the engine has an error of its own for some such writes
        witness.check_unwritten(require)
    for cell in (one, other):
        found = first(stored_difference(i, x, _stored(cell, i)) for i, x in alone.items())
        require("in a sweep it must store what it stores alone", found)
    if press._has_own_hook:
        return [
            "In a sweep it stores what it stores alone, from a prefill of its own.",
            "Not checked inside wrappers, which refuse a press with its own forward_hook.",
        ]
    checked = ["In a sweep it stores what it stores alone, and leaves the other cells as they are."]
    if resized and one.stack.entries < whole.stack.entries:
        counts = ", ".join(
            f"{_entries(resized[0], i)} of {_entries(whole, i)} in layer {i}" for i in alone
        )
        grows = resized[0].stack.entries > one.stack.entries
        require(
            "it must follow the size that `resized` gives it (did it keep the old one?)",
            None if grows else f"resized to remove nothing, it keeps {counts}",
        )
        checked.append("It follows another size, as sweeps and wrappers set it.")
    if press.decodes or press.has_finish:
        when = "while decoding" if press.decodes else "after the whole prefill"
        return [*checked, f"Not checked inside wrappers that go layer by layer: it acts {when}."]
    return [*checked, *_check_wrapped(press, witness.views, require)]


def _unsized(press: Press) -> list[Press]:
    """The press with its size taken away, if it has one to take."""
    sized = getattr(press, "compression_ratio", None) or getattr(press, "budget", None)
    if press.decodes or not sized:
        return []
    try:
        return [press.resized()]
    except TypeError:  # its ratio is only nominal
        return []


def _check_wrapped(press: Press, views: list[LayerView], require: Require) -> Iterator[str]:
    """Hand the press the kinds of view that wrappers make."""
    for place, variants in (("after a head-wise press", _survivors), ("on a section", _sections)):
        try:
            for view in views:
                one, other = (_pressed(press, x, place, require) for x in variants(view))
                require(
                    f"inside a wrapper, {place}, it must read only the entries that it is given "
                    "(slots at position -1 are empty)",
                    stored_difference(view.index, one, other),
                )
        except UnsupportedError as error:
            yield f"Inside a wrapper, {place}, it refuses to run: {error}"
        else:
            yield f"Inside a wrapper, {place}, it reads only the entries that it is given."


def _survivors(view: LayerView) -> list[LayerView]:
    """Heads of unequal length, twice, with different contents in the empty slots."""
    heads = torch.arange(len(view.keys), device=view.keys.device)[:, None]
    return _with_other_filling(view.keep((view.positions % 4 != 1) | (heads % 2 == 0)))


def _sections(view: LayerView) -> list[LayerView]:
    return [x.section(view.seen // 2, view.seen) for x in _survivors(view)]


def _with_other_filling(view: LayerView) -> list[LayerView]:
    empty = (view.positions < 0)[..., None]
    keys, values = view.keys.masked_fill(empty, 9.0), view.values.masked_fill(empty, 9.0)
    return [view, replace(view, keys=keys, values=values)]


def _pressed(press: Press, view: LayerView, place: str, require: Require) -> DenseLayer:
    kept = press.compress(replace(view, notes={}))
    known = (kept.positions < 0) | kept.mask_of(view) | (kept.positions == view.seen - 1)
    require(
        f"inside a wrapper, {place}, it must not bring back evicted entries",
        None if known.all() else f"in layer {view.index}, it brings back {int((~known).sum())}",
    )
    return DenseLayer(kept.keys, kept.values, kept.positions, kept._bias)


def _stored(context: Context, index: int) -> DenseLayer:
    return unpack(context.stack.segments(index))


def _entries(context: Context, index: int) -> int:
    return sum(len(segment.keys) for segment in context.stack.segments(index))

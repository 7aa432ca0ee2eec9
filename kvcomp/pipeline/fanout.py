"""One prefill for many presses.

A press acts after its layer has attended, so the prefill does not depend on it. The cache keeps
everything, and each press's choice is held as a mask over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.kept import Kept
from kvcomp.hooks.finish import finished_layers
from kvcomp.press.apply import run
from kvcomp.press.base import Press
from kvcomp.press.context import ContextView
from kvcomp.press.memo import Memo
from kvcomp.press.view import LayerView


@dataclass(frozen=True, eq=False)
class Choice:
    """The entries of the full layer that a press kept unchanged."""

    mask: Tensor  # [H, T]
    notes: dict[str, Tensor]  # each [kept]

    def of(self, full: Kept) -> Kept:
        if not self.mask.all():
            keys, values, positions = full.padded()
            full = Kept.pack(keys[0], values[0], positions[0], self.mask)
        return replace(full, notes=self.notes)


@dataclass(eq=False)
class Outcome:
    """What one press made of the context."""

    press: Press
    layers: dict[int, Choice | Kept] = field(default_factory=dict)
    next_position_id: int | None = None
    error: Exception | None = None

    def kept(self, index: int, full: Kept) -> Kept:
        layer = self.layers[index]
        return layer.of(full) if isinstance(layer, Choice) else layer


def can_share(press: Press) -> bool:
    """A hook of a press's own may change what the model computes."""
    own_hook = any(part._has_own_hook for part in press.walk())
    return not (own_hook or press.having("decodes") or press.having("cascades"))


class Fanout(Press):
    """Runs presses on one row, and evicts nothing. Unlike a real press, it serves one run."""

    def __init__(self, presses: Sequence[Press]) -> None:
        self.outcomes = [Outcome(press) for press in presses]

    def prepare(self, model: Any) -> None:
        def prepare(outcome: Outcome) -> None:
            for part in outcome.press.walk():
                part.prepare(model)

        self._each(prepare)

    def compress(self, layer: LayerView) -> LayerView:
        layer._source.memo = Memo()
        versions = _versions(layer)

        def compress(outcome: Outcome) -> None:
            view = run(outcome.press, replace(layer, notes={}), prefills=True)
            outcome.layers[layer.index] = _stored(view, layer)

        self._each(compress)
        if _versions(layer) != versions:
            raise RuntimeError(
                f"A press wrote to layer {layer.index}'s keys or values in place, and the other "
                "cells of the sweep share them. Return layer.edit(...) instead."
            )
        layer._source.memo = None
        return layer

    def finish(self, context: ContextView) -> None:
        full, memo = context._views(), Memo()

        def finish(outcome: Outcome) -> None:
            def views() -> dict[int, LayerView]:
                return {i: _view_of(outcome.layers[i], layer) for i, layer in full.items()}

            def kept() -> dict[int, Kept]:
                return {index: view._packed() for index, view in views().items()}

            # Extra passes depend on the cache, so only presses that left it whole share them.
            whole = all(isinstance(x, Choice) and x.mask.all() for x in outcome.layers.values())
            replay = context._replay if whole else lambda *args: context._replay(*args, kept())
            own = ContextView(
                context._parts, context._indices, context._tokens, context._given_template, views,
                replay, memo if whole else None,
            )  # fmt: skip
            edited = {i for i, layer in outcome.layers.items() if isinstance(layer, Kept)}
            outcome.press.finish(own)
            outcome.next_position_id = own._next_position_id
            for index, view in finished_layers(outcome.press, own) if "layers" in vars(own) else ():
                outcome.layers[index] = (
                    view._packed() if index in edited else _stored(view, full[index])
                )

        self._each(finish)

    def _each(self, work: Callable[[Outcome], Any]) -> None:
        for outcome in self.outcomes:
            if outcome.error is None:
                try:
                    work(outcome)
                except Exception as error:
                    outcome.error = error


def _stored(view: LayerView, full: LayerView) -> Choice | Kept:
    if view._edited:
        return view._packed()
    # The full layer, once stored, has lost what a sliding window has left.
    mask = full.mask_of(view)[:, full.reachable[0]]
    return Choice(mask, {name: note[view.reachable].float() for name, note in view.notes.items()})


def _view_of(layer: Choice | Kept, full: LayerView) -> LayerView:
    if isinstance(layer, Choice):
        view = full if layer.mask.all() else full.keep(layer.mask)
        blank, present = view.positions * torch.nan, view.positions >= 0
        return replace(
            view, notes={k: blank.masked_scatter(present, x) for k, x in layer.notes.items()}
        )
    keys, values, positions = (tensor[0] for tensor in layer.padded())
    notes = {name: note[0] for name, note in layer.padded_notes().items()}
    return replace(
        full, keys=keys, values=values, positions=positions, notes=notes, _channels=layer.channels
    )


def _versions(layer: LayerView) -> list[int]:
    return [0 if x.is_inference() else x._version for x in (layer.keys, layer.values)]

"""A press of its own for each row, as a press for kvpress may carry state from layer to layer.

There, one batch passes through all the layers before the next begins. Here a layer's rows are
pressed one by one, so the second row would overwrite what the first has left for the next layer.
The first row of a call therefore uses the press itself. Each other row uses a copy of the press
as it was when the call began.
"""

import copy
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from kvcomp.attention.inputs import AttentionRule
from kvcomp.integrations.kvpress.call import refusal
from kvcomp.press.base import Press, attributes
from kvcomp.press.entries import write_counts
from kvcomp.press.layer_view import LayerView


class _Call:
    """One forward call of a model, as one press has seen it so far."""

    def __init__(self, press: Press, layer: LayerView) -> None:
        self.rules: dict[int, AttentionRule] = {}  # by layer, which makes one anew in each call
        self.turns: Counter[tuple[int, int]] = Counter()  # by layer, and the id of a row's tokens
        self.first_row = id(layer._inputs.tokens), 1
        self.at_start = copied(press)
        self.tensors = [x for x in _contents(self.at_start, set()) if isinstance(x, Tensor)]
        self.writes = write_counts(self.tensors)
        self.copies: dict[tuple[int, int], Press] = {}

    def goes_on_with(self, layer: LayerView) -> bool:
        return self.rules.get(layer.index, layer._inputs.rule) is layer._inputs.rule


_calls: dict[tuple[int, int], _Call] = {}  # by the ids of a press and of a model


def press_of_row(press: Press, layer: LayerView) -> Any:
    """The press that is to see this layer: `press` itself, or the copy of the layer's row."""
    key = id(press), id(layer.model)
    if key not in _calls:
        weakref.finalize(press, _calls.pop, key)
    if key not in _calls or not _calls[key].goes_on_with(layer):
        _calls[key] = _Call(press, layer)
    call, tokens = _calls[key], id(layer._inputs.tokens)
    call.rules[layer.index] = layer._inputs.rule
    call.turns[layer.index, tokens] += 1
    if (row := (tokens, call.turns[layer.index, tokens])) == call.first_row:
        return press
    if write_counts(call.tensors) != call.writes:
        raise refusal(
            f"{type(press).__name__} writes in place to a tensor that it holds, which the "
            "contexts of a batch would share. Assign a new tensor instead."
        )
    own = call.copies.pop(row, None) or copied(call.at_start)
    if len(call.rules) < len(layer._inputs.parts.layers):
        call.copies[row] = own
    return own


def copied(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """With its own containers, arrays and inner presses. Tensors and modules stay shared."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(copied(item, copies) for item in value)
    if not isinstance(value, Press | dict | list | set | np.ndarray):
        return value
    twin = copies.setdefault(id(value), copy.copy(value))
    if isinstance(value, Press):
        for name, item in attributes(value).items():
            object.__setattr__(twin, name, copied(item, copies))
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = copied(item, copies)
    return twin


def state_of(press: Press) -> list[Any]:
    """All that the press holds, to tell by identity whether a call has changed any of it."""
    return list(_contents(press, set()))


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    yield value
    if not isinstance(value, Press | dict | list | set | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Press):
        value = attributes(value)
    for item in value.values() if isinstance(value, dict) else value:
        yield from _contents(item, seen)

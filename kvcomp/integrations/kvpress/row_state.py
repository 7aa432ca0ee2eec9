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

from kvcomp.integrations.kvpress.call import refusal
from kvcomp.press.base import Press, attributes
from kvcomp.press.entries import write_counts
from kvcomp.press.layer_inputs import Checks
from kvcomp.press.layer_view import LayerView


class _RowCopies:
    """Of one press, in one forward call."""

    def __init__(self, press: Press, first_row: int) -> None:
        self._press, self._first_turn = press, (first_row, 1)
        self._at_start = copied(press)
        self._tensors = [x for x in state_of(self._at_start) if isinstance(x, Tensor)]
        self._writes = write_counts(self._tensors)
        self._turns: Counter[tuple[int, int]] = Counter()  # by layer and row
        self._copies: dict[tuple[int, int], Press] = {}  # by row and turn

    def next_for(self, layer: int, row: int, is_last_layer: bool) -> Press:
        """A row has several turns at a layer if several cells of a sweep hold the press."""
        self._turns[layer, row] += 1
        if (turn := (row, self._turns[layer, row])) == self._first_turn:
            return self._press
        if write_counts(self._tensors) != self._writes:
            raise refusal(
                f"{type(self._press).__name__} writes in place to a tensor that it holds, which "
                "the contexts of a batch would share. Assign a new tensor instead."
            )
        own = self._copies.pop(turn, None) or copied(self._at_start)
        if not is_last_layer:
            self._copies[turn] = own
        return own


# By forward call, which has one `Checks`, and then by the id of a press that the value holds.
_by_call = weakref.WeakKeyDictionary[Checks, dict[int, _RowCopies]]()


def press_of_row(press: Press, layer: LayerView) -> Any:
    """The press that is to see this layer: `press` itself, or the copy of the layer's row."""
    inputs = layer._inputs
    by_press, row = _by_call.setdefault(inputs.checks, {}), inputs.rows[0].key
    if id(press) not in by_press:
        by_press[id(press)] = _RowCopies(press, row)
    return by_press[id(press)].next_for(layer.index, row, layer.index == max(inputs.parts.layers))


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

"""Keeping one press from changing what another cell, or another context, gets.

torch counts the writes that it makes itself, and looking at that count is free. A write through
NumPy, `.data`, DLPack or a kernel shows only in the numbers. Those are read again after a press
that is not built in, and compared on the device, so that the host need not wait.
"""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from kvcomp import keys
from kvcomp.press.base import Press, attributes
from kvcomp.press.entries import write_counts
from kvcomp.press.layer_view import LayerView
from kvcomp.press.sharing import same_value

# The modules that have presses.
_BUILT_IN = (
    "presses.",
    "kvcomp.press.coded.",
    "kvcomp.press.protected.",
    "kvcomp.evaluation.sweep.",
)


class SharedWriteError(RuntimeError):
    """It fails the whole call. A sweep then makes the call again, until the press is alone."""


def own_code_in(press: Press | None) -> list[Press]:
    """The parts of a press that run code which is not kvcomp's, and so was not tested here."""
    return [
        part
        for part in (() if press is None else press.walk())
        if not f"{type(part).__module__}.".startswith(_BUILT_IN)
        or any(inspect.isfunction(getattr(type(part), name, None)) for name in vars(part))
    ]


class _Watched(NamedTuple):
    what: str
    tensor: Tensor
    writes: list[int]
    checksum: Tensor | None


class SharedTensors:
    """Those that several presses are shown in turn."""

    def __init__(self, by_content: bool) -> None:
        self._by_content = by_content
        self._watched: dict[int, _Watched] = {}

    def watch(self, name: str, layer: int, tensor: Tensor) -> Tensor:
        """Call this before a press can reach the tensor."""
        if id(tensor) not in self._watched:
            checksum = keys.checksums(tensor) if self._by_content else None
            what = f"layer.{name} in layer {layer}"
            self._watched[id(tensor)] = _Watched(what, tensor, write_counts([tensor]), checksum)
        return tensor

    def watch_entries(self, view: LayerView) -> LayerView:
        for name in ("keys", "values", "positions"):
            self.watch(name, view.index, getattr(view, name))
        return view

    def faults(self, press: Press | None, by_content: bool) -> Iterator[tuple[Tensor, str]]:
        """After a press: a count `[1]` that must be 0 for each tensor, and the error if it is not.

        A write that torch has counted is raised at once.
        """
        for what, tensor, writes, checksum in self._watched.values():
            message = (
                f"{type(press).__name__} wrote to {what} in place, and other presses share it. "
                "Work on a copy, or return layer.edit(...)."
            )
            if write_counts([tensor]) != writes:
                raise SharedWriteError(message)
            if by_content and checksum is not None:
                yield (keys.checksums(tensor) != checksum).sum()[None], message


_ASSIGNED: dict[int, set[str]] = {}  # by the id of a press: what runs have assigned to it


@contextmanager
def keeping_no_state(presses: Sequence[Press]) -> Iterator[None]:
    """A run may assign to an attribute once, as to load weights or to move them to the device."""
    before = [(x, attributes(x)) for x in presses if not getattr(x, "_has_row_copies", False)]
    yield
    for press, old in before:
        for name, value in attributes(press).items():
            if name in old and same_value(old[name], value):
                continue
            if id(press) not in _ASSIGNED:
                weakref.finalize(press, _ASSIGNED.pop, id(press))
            if name in (assigned := _ASSIGNED.setdefault(id(press), set())):
                raise ValueError(
                    f"{type(press).__name__} keeps changing self.{name}, but one press serves many "
                    "contexts in turn, so one of them would read another's. Put it into "
                    "layer.notes, or run one context at a time with one press."
                )
            assigned.add(name)


# A model that a press has changed serves no further sweep, until it is as it was.
_SPOILED = weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, str], set[str]]]()


class ModelWatch:
    """A press that changes the model changes every later answer, and that cannot be undone."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # The model's keys, and the presses that may have run since those were last compared.
        self._keys, self._suspects = _SPOILED.pop(model, ({}, set()))
        self.check()

    def expect(self, press: Press | None) -> None:
        """Call this before any of the press's code runs."""
        if own := own_code_in(press):
            self._keys = self._keys or self._read()
            self._suspects.update(type(part).__name__ for part in own)

    def check(self) -> None:
        """It reads every weight, and does nothing if only built-in presses have run."""
        if not self._suspects:
            return
        then, now = self._keys, self._read()
        changed = [x for x in then if x in now and then[x] != now[x]]  # libraries add attributes
        if changed:
            _SPOILED[self._model] = then, set(self._suspects)
            raise RuntimeError(
                f"{' or '.join(sorted(self._suspects))} changed the model's {changed[0]}, and so "
                "the answers of every cell. Have it work on a copy, and load the model again."
            )
        self._suspects.clear()

    def _read(self) -> dict[str, str]:
        """Hooks are only counted, as those that the model came with may read what changes."""
        found, count = keys.of_model(self._model, unreadable=""), 0
        if found.pop("code", None):
            count = 1 + sum(
                len(x._forward_hooks) + len(x._forward_pre_hooks) + ("forward" in vars(x))
                for x in self._model.modules()
            )
        return found | {"hooks or code": str(count)}

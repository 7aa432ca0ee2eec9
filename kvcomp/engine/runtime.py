"""What every part of one engine shares: the model, and how to run it."""

import _thread
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from kvcomp.model.calls import evaluating, modules_in_training
from kvcomp.model.identity import Identity
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, prepare_press
from kvcomp.press.selector import selecting_layers


class FairLock(_thread.RLock):  # type: ignore[misc]
    """An `RLock` that a thread cannot take again at once while another waits for it."""

    def __init__(self) -> None:
        self._gate = threading.Lock()  # held by the thread that is next

    def __enter__(self) -> bool:  # type: ignore[override]
        with nullcontext() if self.is_mine else self._gate:
            return self.acquire()

    @property
    def is_mine(self) -> bool:
        return self._is_owned()  # type: ignore[attr-defined]

    @property
    def is_wanted(self) -> bool:
        return self._gate.locked()


_LOCKS: "WeakKeyDictionary[Any, FairLock]" = WeakKeyDictionary()


def lock_of(parts: ModelParts) -> FairLock:
    """Hooks are on the model, not on a thread, so threads take turns, a step at a time."""
    return _LOCKS.get(parts.decoder) or _LOCKS.setdefault(parts.decoder, FairLock())


@dataclass(eq=False)
class Runtime:
    parts: ModelParts
    backend: str
    keep_going: bool  # whether an error ends only the requests that it belongs to
    cuda_graphs: bool  # whether steps are replayed from graphs where they can be
    counts_reads: bool = False  # whether each answer says how many bytes it read
    write: Callable[..., list[list[int]]] | None = None  # as in `Phase`
    _prepared: "WeakValueDictionary[int, Press]" = field(
        default_factory=WeakValueDictionary, init=False
    )

    @cached_property
    def model_identity(self) -> Identity:
        return Identity(self.parts, lock_of(self.parts))

    @cached_property
    def training_modules(self) -> list[nn.Module]:
        """Each step puts them in evaluation mode, and back."""
        return modules_in_training(self.parts.root)

    @contextmanager
    def using_model(self) -> Iterator[None]:
        """The model is this thread's, in evaluation mode, and its GPU is the current device.

        That is where pinned memory, Triton's launches and a press's `device="cuda"` go.
        """
        device = self.parts.input_device
        current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with lock_of(self.parts), evaluating(self.training_modules), current:
            yield

    def prepare(self, press: Press | None) -> None:
        if press is not None and id(press) not in self._prepared:
            prepare_press(press, self.parts.root)
            if press.query_selector is not None:
                selecting_layers(press.query_selector, self.parts)
            self._prepared[id(press)] = press

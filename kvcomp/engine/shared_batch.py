"""One scheduler for the calls of all threads, so that they share prefills and steps.

It has no thread of its own. Of the callers that wait for an answer, one *drives*: it runs steps
for all, until it has something to do itself, and then wakes another. The rest sleep until they do.
The batch is freed with its last caller.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from kvcomp.engine.callers import Caller, Callers
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import Runtime, lock_of
from kvcomp.engine.scheduler import Scheduler
from kvcomp.errors import Failure

_BATCHES: "WeakSet[_SharedBatch]" = WeakSet()
_JOINING = threading.Lock()


def shared_answers(caller: Caller) -> Iterator[tuple[Request, Answer | Failure]]:
    """As iterating over a `Scheduler`."""
    runtime, batch = caller.runtime, None
    if lock_of(runtime.parts).is_mine:  # as in a press or a streamer, for which the batch waits
        yield from Scheduler(*_scheduling(caller), Callers(caller))
        return
    try:
        while not caller.is_done():
            batch = batch or _SharedBatch.joined_by(caller)
            batch.wait_for_news(caller)
            while caller.ended:
                yield caller.take()
            while batch.wants_requests(caller):
                caller.read()
        caller.raise_any_error()
    finally:
        caller.leave()
        del batch  # an error keeps this frame


def _scheduling(caller: Caller) -> tuple[Runtime, MemoryPlan]:
    runtime = replace(caller.runtime, keep_going=False)
    return runtime, MemoryPlan(runtime.parts, caller.max_rows, None)


class _SharedBatch:
    def __init__(self, first: Caller, state: "_ThreadState") -> None:
        self._runtime, self._memory = _scheduling(first)
        self._state, self._callers = state, Callers(first)
        self._scheduler = Scheduler(self._runtime, self._memory, self._callers)
        self._model_lock = lock_of(self._runtime.parts)
        self._present: dict[Caller, threading.Event] = {}  # those in `wait_for_news`
        self._driver: Caller | None = None
        self._choosing = threading.Lock()

    @classmethod
    def joined_by(cls, caller: Caller) -> "_SharedBatch":
        """Nobody joins a batch whose callers are all away, between two of their answers.

        The model may have been changed meanwhile, as to another adapter, and their rows must not
        go on until it has been changed back.
        """
        state = _ThreadState.now(caller.runtime.parts.input_device)
        with _JOINING:
            batch = next((x for x in _BATCHES if x._present and x._suits(caller, state)), None)
            if batch is None:
                _BATCHES.add(batch := cls(caller, state))
            else:
                batch._callers.joined.append(caller)
            batch._present[caller] = threading.Event()
        return batch

    def _suits(self, caller: Caller, state: "_ThreadState") -> bool:
        ours, theirs = self._runtime, caller.runtime
        options = ("backend", "cuda_graphs", "counts_reads")
        return (
            ours.parts.root is theirs.parts.root
            and all(getattr(ours, x) == getattr(theirs, x) for x in options)
            and self._state == state
        )

    def wants_requests(self, caller: Caller) -> bool:
        """Another thread must not run the caller's stream, so among others it reads ahead."""
        return len(self._callers.joined) > 1 and caller.runs_short(self._memory.max_tokens)

    def wait_for_news(self, caller: Caller) -> None:
        try:
            if self._model_lock.is_mine:
                raise RuntimeError(
                    "A press or a streamer has asked for the next answer of a call that began "
                    "outside it. That call cannot go on until this step has ended."
                )
            woken = self._present.setdefault(caller, threading.Event())
            while not self._has_news(caller):
                with self._choosing:
                    self._driver = self._driver or caller
                if self._driver is caller:
                    self._drive(caller)
                else:
                    woken.wait()
                    woken.clear()
        finally:
            self._present.pop(caller, None)
            if self._driver is caller:
                self._driver = None
            if self._driver is None:  # whoever is woken drives, or passes this on
                for woken in list(self._present.copy().values())[-1:]:
                    woken.set()

    def _drive(self, caller: Caller) -> None:
        with self._state.restored(self._runtime.parts.input_device):
            while not self._has_news(caller):
                self._scheduler.step(self._is_awaited)
                for other, woken in self._present.copy().items():
                    if other is not caller and self._has_news(other):
                        woken.set()

    def _has_news(self, caller: Caller) -> bool:
        return bool(caller.ended) or caller.is_dismissed or self.wants_requests(caller)

    def _is_awaited(self) -> bool:
        return len(self._callers.joined) > 1 or self._model_lock.is_wanted


class _ThreadState(NamedTuple):
    """What torch keeps for each thread, and a step would depend on. Steps set their grad mode."""

    autocast: dict[str, torch.dtype | None]  # by the type of device
    in_inference_mode: bool
    default_device: torch.device
    stream: Any

    @classmethod
    def now(cls, device: torch.device) -> "_ThreadState":
        autocast = {
            x: torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None
            for x in filter(torch.amp.is_autocast_available, {"cpu", device.type})
        }
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return cls(autocast, torch.is_inference_mode_enabled(), torch.get_default_device(), stream)

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        """A caller may come for its next answer from within another `with` block."""
        now = self.now(device)
        with ExitStack() as undo:
            if now.in_inference_mode != self.in_inference_mode:
                undo.enter_context(torch.inference_mode(self.in_inference_mode))
            for kind, dtype in self.autocast.items() - now.autocast.items():
                undo.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if now.default_device != self.default_device:
                undo.enter_context(self.default_device)
            if now.stream != self.stream:
                undo.enter_context(torch.cuda.stream(self.stream))
            yield

"""Keeping a block's hooks on the model until other threads' calls have ended."""

import logging
import threading

log = logging.getLogger(__name__)

GENERATE = -1  # as a depth: it lies outside every forward call


class CallingThreads:
    """The threads that are inside a call of one model."""

    def __init__(self, lock: threading.RLock) -> None:
        self._changed = threading.Condition(lock)
        self._depths: dict[threading.Thread, int] = {}  # of each one's outermost call

    def enter(self, depth: int) -> None:
        thread = threading.current_thread()
        with self._changed:
            self._depths[thread] = min(depth, self._depths.get(thread, depth))

    def leave(self, depth: int) -> None:
        thread = threading.current_thread()
        with self._changed:
            if self._depths.get(thread) == depth:
                del self._depths[thread]
                self._changed.notify_all()

    def wait_for_others(self) -> None:
        with self._changed:
            if others := self._others():
                log.warning(
                    f"A `with` block is ending while {others[0].name} is still calling the model. "
                    "It waits for that call. Join the thread inside the block."
                )
            while self._others():
                self._changed.wait(timeout=1)  # a thread that is killed tells nobody

    def _others(self) -> list[threading.Thread]:
        return [x for x in self._depths if x is not threading.current_thread() and x.is_alive()]

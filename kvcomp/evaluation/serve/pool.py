"""The compressed contexts of recent conversations, within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvcomp.engine.context import Context

_MOST_ENTRIES = 4096


class _Entry(NamedTuple):
    context: Context | None  # None once a later turn has taken its place
    size: int = 0
    is_fork: bool = False  # conversations part here, so no later turn takes its place


class Found(NamedTuple):
    parts: int  # how many of the conversation's parts the context holds
    context: Context | None
    fork: int | None  # a later part that another conversation has gone on from, if any


class Pool:
    """A conversation is given by its `keys`, one for each part with all before it.

    A context gives way to that of a later turn, so a hundred turns hold what one does. If it is
    asked for again, conversations share it, and it then stays until it is the least recently used.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.held_bytes = most_bytes, 0
        self._entries = OrderedDict[str, _Entry]()  # the least recently used first
        self._lock = threading.Lock()

    def find(self, keys: Sequence[str]) -> Found:
        fork = None
        with self._lock:
            for number in reversed(range(len(keys))):
                if (entry := self._entries.get(keys[number])) is None:
                    continue
                if entry.context is not None:
                    self._entries.move_to_end(keys[number])
                    return Found(number + 1, entry.context, fork)
                if fork is None and number < len(keys) - 1:
                    fork = number
        return Found(0, None, fork)

    def store(
        self, keys: Sequence[str], wanted: Mapping[int, Context | None], fork: int | None = None
    ) -> None:
        """Keep the `wanted` parts, and no other of these keys. None leaves a part as it is."""
        sizes = {i: bytes_of(x) for i, x in wanted.items() if x is not None}
        if not self.most_bytes or sizes.get(len(keys) - 1, 0) > self.most_bytes:
            return
        with self._lock:
            for number, key in enumerate(keys):
                old = self._entries.get(key, _Entry(None))
                if sizes.get(number, self.most_bytes + 1) <= self.most_bytes:
                    is_fork = old.is_fork or number == fork
                    self._put(key, _Entry(wanted[number], sizes[number], is_fork))
                elif number not in wanted and old.context is not None and not old.is_fork:
                    self._put(key, _Entry(None))
            while self.held_bytes > self.most_bytes or len(self._entries) > _MOST_ENTRIES:
                self.held_bytes -= self._entries.popitem(last=False)[1].size

    def _put(self, key: str, entry: _Entry) -> None:
        self.held_bytes += entry.size - self._entries.pop(key, _Entry(None)).size
        self._entries[key] = entry


def bytes_of(context: Context) -> int:
    """All that it keeps alive. What it shares with another context is counted for each."""
    tokens = context.prompt.tokens
    said = tokens.ids.nbytes + tokens.spans.nbytes + tokens.roles.nbytes
    return context.stack.layer_bytes + context.state_bytes + context.index_bytes + said

"""Whose requests a scheduler serves, and whose turn it is.

A sweep's scheduler has one caller. That of `shared_batch.py` has one for each call in any thread.
Only a caller's own thread reads its stream and takes its answers. All else is done in a step.
"""

import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, zip_longest

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.memory import MOST_ROWS
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import Runtime
from kvcomp.errors import Failure

_TURNS = count()


@dataclass(eq=False)
class Ticket:
    """A request that has been read. A stream may give the same request several times."""

    request: Request
    streamed: int = 0  # tokens that are not repeated if it starts again


class Caller:
    """One stream of requests. Each goes from `waiting` to `started`, and then to `ended`."""

    def __init__(
        self,
        runtime: Runtime,
        requests: Iterable[Request],
        max_rows: int | None = None,
        keeps_going: bool = False,
    ) -> None:
        self.runtime, self.max_rows, self.keeps_going = runtime, max_rows or MOST_ROWS, keeps_going
        self.waiting, self.started = deque[Ticket](), dict[Ticket, None]()
        self.ended = deque[tuple[Request, Answer | Failure]]()
        self.turn = next(_TURNS)
        self.is_stopped = False  # no more work is done for it
        self.is_dismissed = False  # and its rows have been freed
        self.has_left = False  # nobody will take its answers
        self._stream: Iterator[Request] | None = iter(requests)
        self._open = 0  # requests that have been read, and whose answers have not been taken
        self._cancels: dict[Ticket, threading.Event] = {}
        self._error: Exception | None = None

    # In the caller's own thread.

    def read(self) -> bool:
        """An error of the stream is held back, so that the requests before it are answered."""
        if self._stream is None:
            return False
        try:
            self.waiting.append(self._ticket(next(self._stream)))
            return True
        except StopIteration:
            pass
        except Exception as error:
            self._error = self._error or error
        self._stream = None
        return False

    def ask_next(self, requests: Sequence[Request]) -> None:
        self.waiting.extendleft(map(self._ticket, reversed(requests)))

    def _ticket(self, request: Request) -> Ticket:
        ticket = Ticket(request)
        if request.cancel is not None:
            self._cancels[ticket] = request.cancel
        self._open += 1
        return ticket

    def take(self) -> tuple[Request, Answer | Failure]:
        self._open -= 1
        return self.ended.popleft()

    def is_done(self) -> bool:
        """With nothing in flight, this reads a request to find out."""
        if self.is_stopped:
            return self.is_dismissed and not self.ended
        return not (self._open or self.read() or self.is_stopped)

    def raise_any_error(self) -> None:
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = self._stream = None  # the error's frames refer to this caller

    def leave(self) -> None:
        """The garbage collector may call this, in the middle of a step. So it takes no lock."""
        self.has_left, self._stream = True, None
        if self.is_dismissed:
            self._forget()

    def _forget(self) -> None:
        """A batch refers to a caller for as long as anyone holds one of its planned contexts."""
        self.waiting.clear()
        self.ended.clear()
        self._error = None

    def runs_short(self, tokens: int) -> bool:
        """Whether fewer requests wait than one prefill of so many tokens might serve."""
        if self._stream is None or self.is_stopped or len(self.waiting) >= self.max_rows:
            return False
        contexts = dict.fromkeys(x.request.context for x in self.waiting.copy())
        return sum(x.length for x in list(contexts)[:-1]) <= tokens

    # In a step.

    @property
    def is_cancelled(self) -> bool:
        return bool(self._cancels) and any(x.is_set() for x in self._cancels.copy().values())

    def start(self) -> Ticket:
        self.started[self.waiting[0]], self.turn = None, next(_TURNS)
        return self.waiting.popleft()

    def pass_turn(self) -> None:
        self.turn = next(_TURNS)

    def put_back(self, ticket: Ticket) -> None:
        if ticket not in self.waiting.copy():  # after Ctrl-C, it may be in both places
            self.waiting.appendleft(ticket)
        del self.started[ticket]

    def end(self, ticket: Ticket, outcome: Answer | Failure) -> None:
        try:
            if ticket.request.streamer is not None:
                ticket.request.streamer.end()
        except Exception as error:
            self.stop(error)
        self._cancels.pop(ticket, None)
        del self.started[ticket]
        self.ended.append((ticket.request, outcome))

    def stop(self, error: Exception) -> None:
        """The error is raised once the answers that have ended are taken."""
        if not self.is_stopped:
            self._error, self.is_stopped = error, True

    def dismiss(self) -> None:
        """Once its rows are gone. A thread that reads one of its streamers must not wait on."""
        for ticket in (*self.started, *self.waiting.copy()):
            if ticket.request.streamer is not None:
                with suppress(Exception):  # the caller has an error already
                    ticket.request.streamer.end()
        for tickets in (self.started, self.waiting, self._cancels):
            tickets.clear()
        self.is_dismissed = True
        if self.has_left:
            self._forget()


class Callers:
    """They take turns, a request each. One that does not fit keeps its turn, and never starves."""

    def __init__(self, first: Caller) -> None:
        self.joined = [first]  # any thread may add to these
        self.served = [first]  # those that had joined when the step began

    def take_in(self) -> bool:
        """Begin a step, and say whether anyone is new."""
        for caller in self.served:
            if caller.is_dismissed and caller in self.joined:
                self.joined.remove(caller)
        before, self.served = self.served, self.joined.copy()
        for caller in self.served:
            if caller.has_left:
                caller.is_stopped = True
            elif caller.is_cancelled:
                caller.stop(CancelledError("The call was cancelled."))
        return self.served[-1] is not before[-1] and self.served[-1] not in before

    @property
    def max_rows(self) -> int:
        """The calls of one engine, such as a server's, share the highest of their caps."""
        by_engine = {x.runtime: x.max_rows for x in sorted(self.served, key=lambda x: x.max_rows)}
        caps = by_engine.values()
        return min(sum(caps), max(MOST_ROWS, *caps))

    def in_turn(self) -> list[Caller]:
        """Those that have a request waiting, and may start it."""
        if len(self.served) == 1:  # so this is its own thread, and its cap is the batch's
            [caller] = self.served
            return [caller] if not caller.is_stopped and (caller.waiting or caller.read()) else []
        ready = [
            x
            for x in self.served
            if x.waiting and not x.is_stopped and len(x.started) + len(x.ended) < x.max_rows
        ]
        return sorted(ready, key=lambda x: x.turn)

    def ahead(self, in_turn: list[Caller]) -> Iterator[Request]:
        """Their requests in the order in which they would start, without taking any."""
        if len(self.served) > 1:
            rounds = zip_longest(*(list(x.waiting.copy())[: x.max_rows] for x in in_turn))
            yield from (x.request for x in chain.from_iterable(rounds) if x is not None)
            return
        [caller], number = in_turn, 0
        while number < len(caller.waiting) or caller.read():
            yield caller.waiting[number].request
            number += 1

    def owners(
        self, plans: list[PlannedContext], in_turn: list[Caller]
    ) -> dict[PlannedContext, Caller]:
        """For each plan, the first of them that waits for it."""
        found = dict.fromkeys(plans, in_turn[0])
        for caller in reversed(in_turn) if len(in_turn) > 1 else ():
            for past in {x.request.context for x in caller.waiting.copy()}:
                while isinstance(past, PlannedContext) and past.outcome is None:
                    if past in found:
                        found[past] = caller
                    past = past.past  # type: ignore[assignment]
        return found


def free_frames(error: BaseException) -> None:
    """Let go of the failed call's tensors. The traceback keeps its lines."""
    traceback.clear_frames(error.__traceback__)
    if error.__cause__ is not None:
        traceback.clear_frames(error.__cause__.__traceback__)

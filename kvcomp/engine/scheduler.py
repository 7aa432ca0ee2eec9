"""The one loop: which requests join the batch, which share a step, and what follows a failed call.

`next_prefill.py` chooses the contexts to compress, and `memory.py` says what fits. The work itself
is in `prefill.py` and `decode.py`.

On a GPU, a step is read only once the next one has been launched. So the device has work while the
host ends answers, gives the caller its turn and admits requests.
"""

import gc
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch

from kvcomp.engine import decode, prefill
from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.cuda_graphs import StepGraphs
from kvcomp.engine.decode import LaunchedStep, RunningRequest
from kvcomp.engine.isolation import ModelWatch
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.prefill import next_prefill
from kvcomp.engine.request import Answer, Request, RequestQueue
from kvcomp.engine.rows import RowTable
from kvcomp.engine.runtime import Runtime
from kvcomp.errors import Failure
from kvcomp.press.base import Press

log = logging.getLogger(__name__)  # every warning here is a fallback, which a test can forbid

Member = TypeVar("Member", PlannedContext, RunningRequest)


class Scheduler:
    """Iterate over it for each request with its answer, in the order in which they end."""

    def __init__(self, runtime: Runtime, memory: MemoryPlan, requests: Iterable[Request]) -> None:
        self._runtime, self._memory, self._queue = runtime, memory, RequestQueue(requests)
        self._table = RowTable()
        self._graphs = StepGraphs(runtime, self._table)
        self._running: dict[RunningRequest, int] = {}  # with the bytes set aside; the oldest first
        self._unread: LaunchedStep | None = None
        self._has_outgrown = False  # whether a row has come to hold more than was set aside
        self._ended = deque[tuple[Request, Answer | Failure]]()
        self._compressed = WeakSet[PlannedContext]()  # for as long as anyone may ask of them
        # Each context's copy on the model's devices; None if it lies there already.
        self._placed = WeakKeyDictionary[Context, Context | None]()
        self._streamed = WeakKeyDictionary[Request, int]()
        # Only a sweep has other cells, which a write to the model would change.
        self._watch = ModelWatch(runtime.parts.root) if runtime.keep_going else None

    def __iter__(self) -> Iterator[tuple[Request, Answer | Failure]]:
        while self._running or self._queue.first() is not None:
            try:
                with self._runtime.using_model():
                    try:
                        self._admit()
                    except Exception:
                        self._read_step()
                        raise
                    self._step()
            except Exception:
                self._check_model()
                yield from self._ended  # an error loses no answer that has ended
                raise
            self._check_model()
            while self._ended:  # no hook is on the model while the caller has its turn
                yield self._ended.popleft()
        if self._queue.stream_error is not None:
            raise self._queue.stream_error

    def _watch_model(self, *presses: Press | None) -> None:
        if self._watch is not None:
            for press in presses:
                self._watch.expect(press)

    def _check_model(self) -> None:
        """Before any answer is given out."""
        if self._watch is not None and self._ended:
            self._watch.check()
            self._watch_model(*{id(x.press): x.press for x in self._running}.values())

    def ask_next(self, requests: Sequence[Request]) -> None:
        """Put requests that follow from an answer ahead of those that wait."""
        self._queue.put_first(requests)

    # Filling the batch. Requests are admitted in order, while they fit; the first always does.

    def _admit(self) -> None:
        """A row whose last step has been launched has left the table, and is still running."""
        memory, tokens, logits = self._memory, 0, 0
        held: int | None = None
        while len(self._table) + len(self._ended) < memory.max_rows:
            if (request := self._queue.first()) is None:
                return
            if held is None:
                held = self._held_bytes()
                logits = sum(x.wanted_logits for x in self._running if x.steps_left)
            context = outcome_of(request.context)
            if context is None:
                # The caller gets the answer that made room before a prefill begins.
                if self._ended or len(self._running) >= memory.max_rows:
                    return
                parts, can_wait = self._runtime.parts, bool(self._running)
                if not (plans := next_prefill(parts, memory, self._queue, held, can_wait)):
                    return
                self._attempt(self._compress, plans)
                held = self._held_bytes()
            elif isinstance(context, Failure):
                self._end(self._queue.pop(), context)
            elif not request.needs_row:
                sizes = context.bytes_by_chunk or (context.cache_bytes,)
                answer = Answer(context, [], "max_new_tokens", max(sizes), fmean(sizes))
                self._end(self._queue.pop(), answer)
            else:
                given = min(len(request.forced_ids or ()), decode.FORCED_AT_ONCE)
                size = memory.row_bytes(request, context)
                count = len(request.question or ()) + given
                is_counted = context in self._placed or isinstance(request.context, PlannedContext)
                held += size if is_counted else size + context.cache_bytes
                too_long = tokens > 0 and tokens + count > memory.max_tokens
                tokens, logits = tokens + count, logits + given + 1
                if self._running and (too_long or not memory.fits(held, tokens, logits)):
                    return
                self._start(self._queue.pop(), context, size)

    def _start(self, request: Request, context: Context, size: int) -> None:
        with self._failing_alone(partial(self._end, request)):
            if context not in self._placed:
                placed = context.on_devices_of(self._runtime.parts)
                self._placed[context] = None if placed is context else placed
            context, streamed = self._placed[context] or context, self._streamed.get(request, 0)
            self._watch_model(request.decoding_press or context.decoding_press)
            running = RunningRequest(self._runtime, request, context, streamed)
            self._table.add(running.row)
            self._running[running] = size

    @contextmanager
    def _failing_alone(self, fail: Callable[[Failure], None]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._runtime.keep_going:
                raise
            fail(Failure.of(error))

    def _compress(self, plans: list[PlannedContext]) -> None:
        for plan in plans:  # what is known to fail must not cost the others their shared call
            past = None if plan.past is None else outcome_of(plan.past)
            plan.outcome = past if isinstance(past, Failure) else None
            with self._failing_alone(partial(setattr, plan, "outcome")):
                self._watch_model(plan.press)
                self._runtime.prepare(plan.press)
        if not (plans := [plan for plan in plans if plan.outcome is None]):
            return
        for row in prefill.by_row(plans):
            for plan in row:
                plan.has_shared = len(row) > 1
        for plan, outcome in zip(plans, prefill.compress(self._runtime, plans), strict=True):
            if isinstance(outcome, Failure) and outcome.out_of_memory:
                self._stop_sharing([plan], outcome)
            else:
                with self._failing_alone(partial(setattr, plan, "outcome")):
                    self._accept(plan, outcome)

    def _accept(self, plan: PlannedContext, outcome: Context | Failure) -> None:
        """Unless its review asks for another press, with which the plan then comes round again."""
        if plan.review and isinstance(outcome, Context) and (press := plan.review(outcome)):
            name = type(press).__name__
            log.warning(f"{name} kept too much of a context, which is compressed again.")
            plan.press = press
        else:
            plan.outcome, plan.past = outcome, None
            self._compressed.add(plan)

    def _held_bytes(self) -> int:
        """The contexts that are alive, and what the running rows may come to hold."""
        contexts = [x.outcome for x in self._compressed if isinstance(x.outcome, Context)]
        stacks = [x.stack for x in contexts] + [x.context.stack for x in self._running]
        shared = {id(stack.layers): stack.layer_bytes for stack in stacks}
        return sum(shared.values()) + sum(self._running.values())

    # Stepping.

    def _step(self) -> None:
        batch_keys = defaultdict[Hashable, list[RunningRequest]](list)
        for running in self._running:
            if running.steps_left:
                batch_keys[running.constant_batch_key or running.batch_key()].append(running)
        if not batch_keys:
            self._read_step()
        for members in batch_keys.values():
            self._attempt(partial(decode.step, self._runtime, self._table, self._graphs), members)

        if self._has_outgrown and not self._memory.fits(self._held_bytes()):
            self._read_step()
            while len(self._running) > 1 and not self._memory.fits(self._held_bytes()):
                log.warning("Rows have outgrown the memory planned for them. One will start again.")
                self._put_back(keep=len(self._running) - 1)
        self._has_outgrown = False

    def _follow_launch(self, launched: LaunchedStep) -> None:
        self._read_step(later=launched)
        if launched.can_wait:  # an end by length is known ahead, so the slot is free at once
            self._table.remove([x.row for x in launched.cache_bytes if not x.steps_left])
        else:
            self._read_step()

    def _read_step(self, later: LaunchedStep | None = None) -> None:
        """Read the step that is unread, if any. A `later` one then takes its place."""
        step, self._unread = self._unread, later
        if step is None or not step.cache_bytes:
            return
        ends: Mapping[RunningRequest, Answer | Exception]
        try:
            ends = step.read(later)
        except Exception as error:  # such as a fault of the device, which shows only now
            ends = dict.fromkeys(step.cache_bytes, error)
        for running in [x for x in self._running if x in step.cache_bytes]:
            if running.request.streamer is not None:
                running.stream()
            if running.press is not None:
                self._memory.watch(running.press, running.peak_bytes)
                if running.cache_bytes > self._running[running]:
                    self._running[running], self._has_outgrown = running.cache_bytes, True
            if running in ends:
                if isinstance(end := ends[running], Exception) and not self._runtime.keep_going:
                    raise end
                self._end(running.request, end if isinstance(end, Answer) else Failure.of(end))
        self._remove(list(ends))

    def _end(self, request: Request, outcome: Answer | Failure) -> None:
        if request.streamer is not None:
            request.streamer.end()
        self._ended.append((request, outcome))

    def _remove(self, leaving: list[RunningRequest]) -> None:
        self._table.remove([running.row for running in leaving])
        for running in leaving:
            del self._running[running]
            if self._unread is not None:
                self._unread.discard(running)

    # The one retry.

    def _attempt(
        self, run: Callable[[list[Member]], LaunchedStep | None], members: list[Member]
    ) -> None:
        """Run a prefill or a step. If memory runs out, make room and leave the work to come round
        again. For another error, split the call until the member that causes it stands alone.
        """
        if not (members := self._still_there(members)):
            return
        try:
            launched = run(members)
        except Exception as error:
            failure, count = Failure.of(error), len(self._running)
            # Rows that turn out to have ended may have caused it, or held the memory.
            self._read_step()
            if len(self._still_there(members)) < len(members):
                return
            if failure.out_of_memory and len(self._running) < count:
                return
            can_make_room = failure.out_of_memory and (
                self._is_crowded(members) or any(x.has_shared for x in _plans_of(members))
            )
            if not (can_make_room or self._runtime.keep_going):
                raise
        else:
            if launched is not None:
                self._follow_launch(launched)
            return
        if can_make_room:
            self._make_room(members, failure)
        elif len(members) > 1:
            log.warning(f"A call for {len(members)} failed, and is split in two. {failure.message}")
            self._attempt(run, members[: len(members) // 2])
            self._attempt(run, members[len(members) // 2 :])
        else:
            self._give_up(members[0], failure)

    def _still_there(self, members: list[Member]) -> list[Member]:
        return [x for x in members if x in self._running or isinstance(x, PlannedContext)]

    def _give_up(self, member: PlannedContext | RunningRequest, failure: Failure) -> None:
        if failure.out_of_memory:  # it does not fit even alone, so the batch was not to blame
            self._memory.restore()
        if isinstance(member, PlannedContext):
            member.outcome = failure
        else:
            self._end(member.request, failure)
            self._remove([member])

    def _is_crowded(self, members: list[Member]) -> bool:
        """Whether more than one row, or a context that they do not need, takes memory."""
        prefilled = _prefill_rows(members)
        return len(self._running) + len(prefilled) > 1 or bool(self._idle_contexts(members))

    def _idle_contexts(self, members: list[Member]) -> list[PlannedContext]:
        """Those that can be compressed again later. A turn cannot: its past has been freed."""
        needed = {x.request.context for x in self._running} | {x.past for x in _plans_of(members)}
        held = (x for x in self._compressed if isinstance(x.outcome, Context))
        return [plan for plan in held if plan not in needed and not plan.is_turn]

    def _make_room(self, members: list[Member], failure: Failure) -> None:
        self._graphs.release()
        if self._is_crowded(members):
            prefilled = _prefill_rows(members)
            self._memory.shrink(
                self._held_bytes() + sum(map(self._memory.prefill_bytes, prefilled))
            )
            log.warning(
                f"Out of memory. The batch shrinks to {self._memory.cache_limit / 1e9:.3g} GB of "
                "cache, and the run goes on."
            )
            if not prefilled:  # a prefill need only wait for the running rows to end
                self._put_back(keep=max(1, len(self._running) // 2))
        else:
            self._put_back(keep=0)
            self._stop_sharing([x for x in _plans_of(members) if x.has_shared], failure)
        for plan in self._idle_contexts(members):
            plan.outcome = None
        gc.collect()
        torch.cuda.empty_cache()

    def _stop_sharing(self, plans: list[PlannedContext], failure: Failure) -> None:
        log.warning(f"A shared prefill does not fit, so its presses run alone. {failure.message}")
        for plan in plans:
            plan.outcome, plan.may_share, plan.has_shared = None, False, False

    def _put_back(self, keep: int) -> None:
        """The newest rows give up their memory, and will start again from their questions."""
        leaving = list(self._running)[keep:]
        self._streamed.update({x.request: x.streamed for x in leaving})
        self._queue.put_first([x.request for x in leaving])
        self._remove(leaving)


def _prefill_rows(members: Sequence[PlannedContext | RunningRequest]) -> list[list[PlannedContext]]:
    return prefill.by_row(x for x in members if isinstance(x, PlannedContext))


def _plans_of(members: Sequence[PlannedContext | RunningRequest]) -> list[PlannedContext]:
    contexts = [x if isinstance(x, PlannedContext) else x.request.context for x in members]
    return [x for x in contexts if isinstance(x, PlannedContext)]

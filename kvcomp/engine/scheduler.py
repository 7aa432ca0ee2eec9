"""The engine's one loop, whose step is: schedule, run, postprocess.

`Scheduler` decides, and `_Recovery` deals with a call that fails. The work itself is in
`prefill.py` and `decode.py`. `batch.py` holds what is in flight, `callers.py` says whose turn it
is, and `memory.py` what fits.

On a GPU, a step is read only once the next one has been launched. So the device has work while the
host ends answers, gives the caller its turn and admits requests.
"""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TypeVar

import torch

from kvcomp.engine import decode, prefill
from kvcomp.engine.batch import Batch
from kvcomp.engine.callers import Caller, Callers
from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.decode import LaunchedStep, RunningRequest
from kvcomp.engine.isolation import ModelWatch
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import Runtime
from kvcomp.errors import Failure
from kvcomp.press.base import Press

log = logging.getLogger(__name__)  # every warning here is a fallback, which a test can forbid

Member = TypeVar("Member", PlannedContext, RunningRequest)  # of a prefill, or of a step
Result = TypeVar("Result")


class Scheduler:
    """With one caller, iterate over it for each request with its answer, as they end."""

    def __init__(self, runtime: Runtime, memory: MemoryPlan, callers: Callers) -> None:
        self._runtime, self._memory, self._callers = runtime, memory, callers
        self._batch = Batch(runtime, memory, callers)
        self._recovery = _Recovery(memory, self._batch)
        # Only a sweep has other cells, which a write to the model would change.
        self._watch = ModelWatch(runtime.parts.root) if runtime.keep_going else None
        self._is_in_step = False

    def __iter__(self) -> Iterator[tuple[Request, Answer | Failure]]:
        """No hook is on the model while the caller has its turn."""
        [caller] = self._callers.served
        while not caller.is_done():
            self.step()
            if self._watch is not None and caller.ended:
                self._watch.check()
                for press in {id(x.press): x.press for x in self._batch.running}.values():
                    self._watch.expect(press)
            while caller.ended:
                yield caller.take()
        caller.raise_any_error()

    def ask_next(self, requests: Sequence[Request]) -> None:
        """Put requests that follow from an answer ahead of those that wait."""
        [caller] = self._callers.served
        caller.ask_next(requests)

    def step(self, is_awaited: Callable[[], bool] = bool) -> None:
        """While another thread `is_awaited`, a step has one prefill at most."""
        batch = self._batch
        with self._runtime.using_model():
            if self._is_in_step:
                log.warning("A step was interrupted, so the answers of other calls start again.")
                batch.start_again()
            self._is_in_step, batch.ended = True, 0
            if self._callers.take_in():
                batch.renew_memory_plan()
            self._memory.max_rows = self._callers.max_rows
            if not batch.dismiss_stopped():  # they are told before a prefill begins
                self._step(is_awaited)
            self._is_in_step = False

    def _step(self, is_awaited: Callable[[], bool] = bool) -> None:
        for rows in self._schedule(is_awaited):
            for launched in self._recovery.attempt(self._run, rows):
                self._postprocess(launched)
        self._recovery.make_room_for_growth()

    def _schedule(self, is_awaited: Callable[[], bool]) -> list[list[RunningRequest]]:
        """Fill the batch, and return the rows of each forward call. Most models need only one."""
        try:
            self._admit(is_awaited)
        except Exception as error:  # of the request whose turn it is
            self._batch.stop((self._batch.in_turn() or self._callers.served)[0], error)
        calls = defaultdict[Hashable, list[RunningRequest]](list)
        for running in self._batch.running:
            if running.steps_left:
                calls[running.constant_batch_key or running.batch_key()].append(running)
        if not calls:
            self._batch.read_step()
        return list(calls.values())

    def _run(self, rows: list[RunningRequest]) -> LaunchedStep:
        return decode.step(self._runtime, self._batch.table, self._batch.graphs, rows)

    def _postprocess(self, launched: LaunchedStep) -> None:
        """Read the step before this one, and this one too unless the device is still busy."""
        batch = self._batch
        batch.read_step(later=launched)
        if launched.can_wait:  # an end by length is known ahead, so the slot is free at once
            batch.table.remove([x.row for x in launched.cache_bytes if not x.steps_left])
        else:
            batch.read_step()

    # Admission.

    def _admit(self, is_awaited: Callable[[], bool] = bool) -> None:
        """Take requests in order for as long as they fit. In an empty batch, the first does."""
        batch, memory, tokens, logits = self._batch, self._memory, 0, 0
        held: int | None = None
        has_prefilled = False
        while len(batch.table) + batch.ended < memory.max_rows:
            if not (in_turn := batch.in_turn()):
                return
            caller = in_turn[0]
            request = caller.waiting[0].request
            if held is None:
                held = batch.held_bytes()
                logits = sum(x.wanted_logits for x in batch.running if x.steps_left)
            context = outcome_of(request.context)
            if context is None:
                if has_prefilled and (is_awaited() or caller.is_cancelled):
                    return
                if not self._compress_next(in_turn, held):
                    return
                if outcome_of(request.context) is None:  # a long conversation holds nobody up
                    caller.pass_turn()
                held, has_prefilled = batch.held_bytes(), True
            elif isinstance(context, Failure):
                batch.end(caller, caller.start(), context)
            elif not request.needs_row:
                sizes = context.bytes_by_chunk or (context.cache_bytes,)
                answer = Answer(context, [], "max_new_tokens", max(sizes), fmean(sizes))
                batch.end(caller, caller.start(), answer)
            else:
                given = min(len(request.forced_ids or ()), decode.FORCED_AT_ONCE)
                size = memory.row_bytes(request, context)
                count = len(request.question or ()) + given
                is_counted = context in batch.placed or isinstance(request.context, PlannedContext)
                on_host = memory.host_bytes(context)
                held += size if is_counted else size + context.cache_bytes - on_host
                if context.selector is not None:
                    held += batch.lane_bytes((request, context)) - batch.lane_bytes()
                too_long = tokens > 0 and tokens + count > memory.max_tokens
                tokens, logits = tokens + count, logits + given + 1
                if batch.running and (too_long or not memory.fits(held, tokens, logits)):
                    return
                if batch.waits_for_host(on_host * ((not is_counted) + context.is_rounded_later)):
                    return
                ticket = caller.start()
                with self._recovery.failing_alone(caller, partial(batch.end, caller, ticket)):
                    self._watch_model(request.decoding_press or context.decoding_press)
                    batch.start(caller, ticket, context, size)

    def _compress_next(self, in_turn: list[Caller], held: int) -> bool:
        """Prefill the first request's context, and any that fit beside it. False if it waits."""
        batch, memory, recovery = self._batch, self._memory, self._recovery
        # The caller gets the answer that made room before a prefill begins.
        if batch.ended or len(batch.running) >= memory.max_rows:
            return False
        parts, can_wait = self._runtime.parts, bool(batch.running)
        plans = prefill.next_prefill(parts, memory, self._callers.ahead(in_turn), held, can_wait)
        if batch.waits_for_host(memory.prefill_host_bytes(plans)):
            return False
        batch.owners.update(self._callers.owners(plans, in_turn).items())
        for outcomes in recovery.attempt(self._prefill, plans):
            for plan, outcome in outcomes:
                if isinstance(outcome, Failure) and outcome.out_of_memory:
                    recovery.stop_sharing([plan], outcome)
                else:
                    with recovery.failing_plan(plan):
                        self._accept(plan, outcome)
        return bool(plans)

    def _prefill(
        self, plans: list[PlannedContext]
    ) -> Iterable[tuple[PlannedContext, Context | Failure]]:
        for plan in plans:  # what is known to fail must not cost the others their shared call
            past = None if plan.past is None else outcome_of(plan.past)
            plan.outcome = past if isinstance(past, Failure) else None
            with self._recovery.failing_plan(plan):
                self._watch_model(plan.press)
                self._batch.owners[plan].runtime.prepare(plan.press)
        if not (plans := self._recovery.still_there([x for x in plans if x.outcome is None])):
            return []
        for row in prefill.by_row(plans):
            for plan in row:
                plan.has_shared = len(row) > 1
        return zip(plans, prefill.compress(self._runtime, plans), strict=True)

    def _accept(self, plan: PlannedContext, outcome: Context | Failure) -> None:
        """Unless its review asks for another press, with which the plan then comes round again."""
        runtime = self._batch.owners[plan].runtime
        if runtime is not self._runtime and isinstance(outcome, Context):
            outcome = replace(outcome, model=runtime.model_identity)
        if plan.review and isinstance(outcome, Context) and (press := plan.review(outcome)):
            name = type(press).__name__
            log.warning(f"{name} missed its size on a context, which is compressed again.")
            plan.press = press
        else:
            plan.outcome, plan.past = outcome, None
            self._batch.compressed.add(plan)

    def _watch_model(self, press: Press | None) -> None:
        if self._watch is not None:
            self._watch.expect(press)


class _Recovery:
    """A call changes no row until it has succeeded, so one that fails can be made again."""

    def __init__(self, memory: MemoryPlan, batch: Batch) -> None:
        self._memory, self._batch = memory, batch

    def attempt(
        self, run: Callable[[list[Member]], Result], members: list[Member]
    ) -> Iterator[Result]:
        """Run a prefill or a step, and yield the result of each call that succeeds.

        If memory runs out, make room and leave the work to come round again. For another error,
        split the call until the member that causes it stands alone, or the caller that it stops.
        """
        batch = self._batch
        if not (members := self.still_there(members)):
            return
        try:
            result = run(members)
        except Exception as error:
            failure, count = Failure.of(error), len(batch.running)
            # Rows that turn out to have ended may have caused it, or held the memory.
            batch.read_step()
            if len(self.still_there(members)) < len(members):
                return
            if failure.out_of_memory and len(batch.running) < count:
                return
            can_make_room = failure.out_of_memory and (
                self._is_crowded(members) or any(x.has_shared for x in _plans_of(members))
            )
            caller, *others = {batch.owners[x] for x in members}
            if not (can_make_room or others or caller.keeps_going):
                self._restore_limit(failure)
                batch.stop(caller, error)
                return
        else:
            yield result
            return
        # By now the error has let go of the failed call's tensors.
        if can_make_room:
            self._make_room(members, failure)
        elif len(members) > 1:
            log.warning(f"A call for {len(members)} failed, and is split in two. {failure.message}")
            yield from self.attempt(run, members[: len(members) // 2])
            yield from self.attempt(run, members[len(members) // 2 :])
        else:
            self._give_up(members[0], failure)

    @contextmanager
    def failing_alone(self, caller: Caller, fail: Callable[[Failure], None]) -> Iterator[None]:
        """For the work of one request or one context, whose error need not end the run."""
        try:
            yield
        except Exception as error:
            if caller.keeps_going:
                fail(Failure.of(error))
            else:
                self._batch.stop(caller, error)

    def failing_plan(self, plan: PlannedContext) -> AbstractContextManager[None]:
        return self.failing_alone(self._batch.owners[plan], partial(setattr, plan, "outcome"))

    def make_room_for_growth(self) -> None:
        """Under a decoding press, rows may come to hold more than was set aside for them."""
        batch, memory = self._batch, self._memory
        if batch.has_outgrown and not memory.fits(batch.held_bytes()):
            batch.read_step()
            while len(batch.running) > 1 and not memory.fits(batch.held_bytes()):
                log.warning("Rows have outgrown the memory planned for them. One will start again.")
                batch.put_back(keep=len(batch.running) - 1)
        batch.has_outgrown = False

    def stop_sharing(self, plans: list[PlannedContext], failure: Failure) -> None:
        log.warning(f"A shared prefill does not fit, so its presses run alone. {failure.message}")
        for plan in plans:
            plan.outcome, plan.may_share, plan.has_shared = None, False, False

    def _make_room(self, members: list[Member], failure: Failure) -> None:
        batch, memory = self._batch, self._memory
        batch.graphs.release()
        if self._is_crowded(members):
            prefilled = _prefill_rows(members)
            memory.shrink(batch.held_bytes() + sum(map(memory.prefill_bytes, prefilled)))
            log.warning(
                f"Out of memory. The batch shrinks to {memory.cache_limit / 1e9:.3g} GB of cache, "
                "and the run goes on."
            )
            if not prefilled:  # a prefill need only wait for the running rows to end
                batch.put_back(keep=max(1, len(batch.running) // 2))
        else:
            batch.put_back(keep=0)
            self.stop_sharing([x for x in _plans_of(members) if x.has_shared], failure)
        for plan in self._idle_contexts(members):
            plan.outcome = None
        batch.table.lanes.drop_idle(at_once=True)
        gc.collect()
        torch.cuda.empty_cache()

    def _restore_limit(self, failure: Failure) -> None:
        if failure.out_of_memory:  # it does not fit even alone, so the batch was not to blame
            self._memory.restore()

    def _give_up(self, member: PlannedContext | RunningRequest, failure: Failure) -> None:
        self._restore_limit(failure)
        if isinstance(member, PlannedContext):
            member.outcome = failure
        else:
            self._batch.end_row(member, failure)
            self._batch.remove([member])

    def still_there(self, members: list[Member]) -> list[Member]:
        batch = self._batch
        members = [x for x in members if x in batch.running or isinstance(x, PlannedContext)]
        if any(x.is_stopped for x in batch.callers.served):
            return [x for x in members if not batch.owners[x].is_stopped]
        return members

    def _is_crowded(self, members: list[Member]) -> bool:
        """Whether more than one row, or a context that they do not need, takes memory."""
        rows = len(self._batch.running) + len(_prefill_rows(members))
        return rows > 1 or bool(self._idle_contexts(members))

    def _idle_contexts(self, members: list[Member]) -> list[PlannedContext]:
        """Those that can be compressed again later. A turn cannot: its past has been freed."""
        batch = self._batch
        needed = {x.request.context for x in batch.running} | {x.past for x in _plans_of(members)}
        held = (x for x in batch.compressed if isinstance(x.outcome, Context))
        return [plan for plan in held if plan not in needed and not plan.is_turn]


def _prefill_rows(members: Sequence[PlannedContext | RunningRequest]) -> list[list[PlannedContext]]:
    return prefill.by_row(x for x in members if isinstance(x, PlannedContext))


def _plans_of(members: Sequence[PlannedContext | RunningRequest]) -> list[PlannedContext]:
    contexts = [x if isinstance(x, PlannedContext) else x.request.context for x in members]
    return [x for x in contexts if isinstance(x, PlannedContext)]

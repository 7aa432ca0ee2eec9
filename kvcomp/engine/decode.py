"""A request while it is being answered, and the step that advances many of them together.

A step has two halves. `step` gives the device its work, and moves the rows on as if no answer
ended there. `LaunchedStep.read` takes the tokens, and tells which did. In between, the next step
may be launched. A row that had ended then runs one spare step, which is never read for it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.cache.aging import aged
from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.cache.stack import SegmentStack
from kvcomp.cache.transfer import Download
from kvcomp.engine.compression import Compression, Phase
from kvcomp.engine.context import CHANGED, UNCHANGED, Change, Context, placed_for
from kvcomp.engine.cuda_graphs import StepGraphs
from kvcomp.engine.forward import (
    BatchKey,
    ForwardCall,
    RowInput,
    batch_key,
    has_constant_batch_key,
    places_of,
)
from kvcomp.engine.position_span import (
    check_next_call,
    check_position_span,
    closes_gaps_while_decoding,
)
from kvcomp.engine.press_runner import PressRunner
from kvcomp.engine.recorded_step import GraphCall
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.rows import Remembered, RowTable, lookback_limit
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.sampling import (
    ChosenTokens,
    Likelihood,
    MeasuredLikelihoods,
    StopReason,
    TokenChooser,
)
from kvcomp.engine.selection.call import RunOutcome
from kvcomp.engine.selection.reads import ReadCounter
from kvcomp.press.layer_inputs import CheckOutcomes
from kvcomp.press.roles import RowRoles
from kvcomp.prompt.questions import check_question

# Of a given answer, in one step, which bounds its logits. No less than a tail holds, as tokens that
# do not fit into the tail must find it empty.
FORCED_AT_ONCE = 4 * TAIL_LIMIT


@torch.inference_mode()
def step(
    runtime: Runtime, table: RowTable, graphs: StepGraphs, running: Sequence["RunningRequest"]
) -> "LaunchedStep":
    """One forward call for requests of one `batch_key`. If it raises, none of them has advanced."""
    # Plan.
    compressions = {
        x: compression
        for x in running
        if (x.press is not None or x.row.tail_length + len(x.input.ids) >= x.tail_limit)
        and (compression := x.plan_compression()) is not None
    }
    selecting = [x for x in running if x.context.selector is not None]
    for x in selecting:
        x.take_lane(table)
    if table.lanes.groups:
        table.lanes.drop_idle()
    press, graph = running[0].press, None
    if graphs.is_on and (press is None or not press._has_own_hook):
        remembers = bool([x for x in running if x.press is not None])
        graph = graphs.ready_for({x.input: x.steps_left for x in running}, remembers)
    if graph is None:
        table.compact()
    running = _in_call_order(running)
    row_inputs, runner = [x.input for x in running], None
    if compressions:
        places = zip(running, places_of(row_inputs), strict=True)
        pressed = {compressions[x]: place for x, place in places if x in compressions}
        runner = PressRunner(runtime.parts, runtime.backend, pressed)

    # Run.
    on_layer = None if runner is None else runner.add_layer
    call = (
        ForwardCall(runtime.parts, runtime.backend, row_inputs, table, press, on_layer)
        if graph is None
        else GraphCall(graph, row_inputs, table, on_layer)
    )
    logits = call.logits([x.wanted_logits for x in running])
    checks, selections = [] if runner is None else runner.finish_step(), call.selections()
    checks += [check for outcome in selections for check in outcome.checks()]
    stored = {x: x.stored_by(compression) for x, compression in compressions.items()}
    remembered, states = call.remembered(), {}
    if isinstance(call, ForwardCall) and runtime.parts.recurrent:
        states = {x.row: call.recurrent_states(number) for number, x in enumerate(running)}
    launched = LaunchedStep(running, logits, CheckOutcomes(checks))
    if runtime.counts_reads and selections:
        launched.count_selected(selecting, selections)

    # Advance.
    launched.cache_bytes = {x: x.advance(remembered.get(x.row), stored.get(x)) for x in running}
    for row, own in states.items():
        row.recurrent_states = own
    launched.feed_next(table)
    return launched


class _Stored(NamedTuple):
    """What a row reads once its press has run, or its tail has become a segment."""

    stacks: tuple[SegmentStack, ...]
    press_rope_offset: int
    was_pressed: bool
    was_rounded: bool
    change: Change


class RunningRequest:
    """Its tokens come from its `chooser`, or else they are `given`."""

    def __init__(self, runtime: Runtime, request: Request, context: Context, streamed: int) -> None:
        """The input is checked here, and not at each step.

        A request that starts again has `streamed` some tokens already, which are not repeated.
        """
        question, parts = request.question, runtime.parts
        assert question is not None
        check_question(question, "The question")
        self._parts, self.request, self.context, self.streamed = parts, request, context, streamed
        self.press = press = request.decoding_press or context.decoding_press
        self.steps_left = request.most_new_tokens  # to launch, at most
        span = context.position_span
        check_position_span(parts, "The context", span, len(question), self.steps_left, press)
        self._closes_gaps = closes_gaps_while_decoding(press)
        runtime.prepare(press)
        runtime.prepare(context.selector)
        self._lookback = 0 if press is None else press.lookback

        self.row = row = context.new_row(request.seed)
        ids = question.plain_ids().tolist()
        roles = RowRoles(context.prompt.tokens, question)
        row.press_state = replace(row.press_state, prompt_length=row.seen + len(ids), roles=roles)
        interval = row.press_state.rounding_interval
        self.tail_limit, self.wanted_logits = interval or TAIL_LIMIT, 1
        self.chooser: TokenChooser | None = None
        self.given: _GivenTokens | None = None
        if request.forced_ids is None:
            assert request.decoding is not None
            said, device = context.prompt.tokens, parts.input_device
            self.chooser = TokenChooser(
                request.decoding, said, question, request.seed, device, request.top_tokens
            )
        else:
            # A decoding press must see the calls that decoding would make, and entries must be
            # rounded after the same tokens.
            self.given = _GivenTokens(request, (interval or FORCED_AT_ONCE) if press is None else 1)
            if press is None and not (context.selector and context.selector.dense_question):
                ids += (first := self.given.take(beside=len(ids) if interval else 0))
                self.wanted_logits += len(first)
            self.steps_left = 1 + self.given.steps_left
        self.input = RowInput(row, ids, question, len(ids) <= TAIL_LIMIT, self._lookback)
        self.constant_batch_key = self.batch_key() if has_constant_batch_key(parts, press) else None

        self._token_bytes = context.stack.bytes_per_token
        self._stored_bytes = context.cache_bytes  # of all but its tail and its lookback
        self._more_stored = 0  # entries in a head, beyond those of the context
        self._changes = deque([UNCHANGED])  # before each unread step, and before the next one
        # These count only the steps that have been read.
        self._steps = self._summed_bytes = self.peak_bytes = self.cache_bytes = 0
        self._change = UNCHANGED
        self.reads = ReadCounter(parts) if runtime.counts_reads else None

    def batch_key(self) -> BatchKey:
        return batch_key(self._parts, self.row.seen, len(self.input.ids), self.press)

    # Planning a step. It may fail and be planned again, so the row does not change.

    def take_lane(self, table: RowTable) -> None:
        """Of a row that has a selector."""
        row, own = self.row, self.input
        if row.press_state.selects(is_question=row.seen == self.context.length):
            own.lane = table.lane_for(row, len(own.ids), self._parts)

    def plan_compression(self) -> Compression | None:
        """If the press runs in this step, or the tail becomes a segment."""
        row, press, count = self.row, self.press, len(self.input.ids)
        if self._closes_gaps:
            check_next_call(self._parts, row, count)
        state, seen, goes_on = row.press_state, row.seen + count, self.steps_left > 1
        is_due = press is not None and goes_on and state.is_due(press, count, seen)
        self.input.lookback = lookback_limit(self._lookback, is_due)
        if is_due:
            return Compression(row, count, [press], Phase(seed=self.request.seed))
        if goes_on and (row.tail_length + count >= TAIL_LIMIT or state.is_rounding_due(seen)):
            # The tail joins the row's own segment. The first one stays shared, if it can.
            is_shared = row.stacks[0] is self.context.stack and not self.context.is_rounded_later
            own = row.stacks[1:] if is_shared or not state.rounding_interval else row.stacks
            compression = Compression(replace(row, stacks=own), count, [None], Phase())
            if len(own) == 1:
                compression.leave_encoded_alone(self._parts.windowed_layers)
            return compression
        return None

    def stored_by(self, compression: Compression) -> _Stored:
        """The answer's entries are rounded at intervals, and in `bits` whenever the press runs."""
        [result], state = compression.results, self.row.press_state
        shared = self.row.stacks[: len(self.row.stacks) - len(compression.past)]
        stack, was_pressed = compression.stack_of(result), result.press is not None
        change = compression.change_by(result, stack)
        rounds = state.is_rounding_due(compression.seen)
        if rounds and (rounded := aged(stack, state.rounding, compression.seen, shared)):
            stack, change = rounded, CHANGED
        if state.bits is not None and (rounds or was_pressed):
            stack = stack.copied_out(state.bits, shared)
        if not shared and state.selector is not None:  # it is the row's own copy of the context
            stack = placed_for(state.selector.press, self._parts, stack)
        return _Stored((*shared, stack), result.press_rope_offset, was_pressed, rounds, change)

    # Once the step has been launched. Nothing here needs the device, or can fail.

    def advance(self, remembered: Remembered | None, stored: _Stored | None) -> int:
        """Returns the bytes that the row held as the model attended."""
        row, row_input = self.row, self.input
        count = len(row_input.ids)
        row.seen += count
        row.tail_length += count
        self.steps_left -= 1
        held = self._stored_bytes + row.tail_length * self._token_bytes
        if self.context.index is not None:
            held += self.context.index.grown_bytes(self._more_stored + row.tail_length)
        if self.reads is not None:
            selected = () if row_input.lane is None else row_input.lane.group.layers
            self.reads.add_call(row.stacks, selected, row.tail_length, row.seen, self.wanted_logits)
        if not row_input.into_tail:  # the tokens are in a segment by now, or this was the last step
            row.tail_length = 0
        row_input.tokens, row_input.into_tail, row_input.lane = None, True, None
        if self.press is not None:
            held += row.press_state.lookback.nbytes
            was_pressed = stored is not None and stored.was_pressed
            row.press_state = row.press_state.after_call(count, row.seen, was_pressed, remembered)
        self._changes.append(self._changes[-1])
        if stored is not None:
            row.stacks, row.press_rope_offset = stored.stacks, stored.press_rope_offset
            row.tail_length = 0
            if stored.was_rounded:
                row.press_state = row.press_state.after_rounding(row.seen)
            self._changes[-1] |= stored.change
            first = self.context.stack
            self._more_stored = (sum(x.entries for x in row.stacks) - first.entries) // first.heads
            others = self.context.state_bytes + self.context.index_bytes
            self._stored_bytes = sum(x.own_bytes for x in row.stacks) + others
        return held

    def feed_given(self, logits: list[Tensor]) -> None:
        """`logits` are all that it holds so far, along a given answer."""
        assert self.given is not None
        self.given.logits = logits
        self.given.scored += self.wanted_logits
        self.input.ids = ids = self.given.take()
        self.input.into_tail = self.row.tail_length + len(ids) <= TAIL_LIMIT
        self.wanted_logits = len(ids)

    # Reading a step.

    def count_step(self, cache_bytes: int) -> None:
        self.cache_bytes, self._change = cache_bytes, self._changes.popleft()
        self._steps += 1
        self._summed_bytes += cache_bytes
        if cache_bytes > self.peak_bytes:
            self.peak_bytes = cache_bytes

    def stream(self) -> None:
        """As `generate` does, but with an empty prompt, so that the context is never printed."""
        streamer = self.request.streamer
        for token in () if self.chooser is None else self.chooser.ids[self.streamed :]:
            if self.streamed == 0:
                streamer.put(torch.empty(1, 0, dtype=torch.long))
            self.streamed += 1
            streamer.put(torch.tensor([token]))

    def answer(self, stop_reason: StopReason) -> Answer:
        request, given, logits, likelihood = self.request, self.given, None, None
        if given is None:
            assert self.chooser is not None
            ids = self.chooser.ids[: -1 if stop_reason == "end_token" else None]
            if request.top_tokens is not None:
                likelihood = Likelihood.joined(self.chooser.likelihoods)
        elif request.continuation is not None:
            ids, likelihood = list(request.continuation), Likelihood.joined(given.likelihoods)
        else:
            ids, [logits] = list(request.given_answer or ()), given.logits
        sizes = self.peak_bytes, self._summed_bytes / self._steps
        read = None if self.reads is None else self.reads.total(self._steps)
        change = self._change if self.context.selector is None else CHANGED
        end = self.chooser.ids[-1] if self.chooser and stop_reason == "end_token" else None
        return Answer(self.context, ids, stop_reason, *sizes, logits, likelihood, change, read, end)


class _GivenTokens:
    """A given answer or a continuation, which is fed up to `at_once` tokens in a step."""

    def __init__(self, request: Request, at_once: int) -> None:
        self._waiting, self._at_once = deque(request.forced_ids or ()), at_once
        self.logits: list[Tensor] = []  # along a given answer; its last step joins them
        self.scored = 0  # tokens of a continuation, by the steps that have been launched
        self.likelihoods: list[Likelihood] = []  # from the steps that have been read

    @property
    def steps_left(self) -> int:
        return -(-len(self._waiting) // self._at_once)

    def take(self, beside: int = 0) -> list[int]:
        """For a call that feeds so many other tokens `beside` them."""
        count = min(self._at_once - beside, len(self._waiting))
        return [self._waiting.popleft() for _ in range(count)]


class LaunchedStep:
    """What a step's logits come to, until the host has read it."""

    def __init__(
        self, running: Sequence[RunningRequest], logits: Tensor, check_outcomes: CheckOutcomes
    ) -> None:
        self._check_outcomes = check_outcomes  # of the checks on the work of the step's presses
        self._choosers = {x: x.chooser for x in running if x.chooser is not None}
        self._scoring: dict[RunningRequest, int] = {}  # each with its place in `_measured`
        self._measured: MeasuredLikelihoods | None = None
        self._given_logits: dict[RunningRequest, list[Tensor]] = {}
        if len(self._choosers) < len(running):
            logits = self._measure_given(running, logits)
        choosers = list(self._choosers.values())
        self._chosen = ChosenTokens(choosers, logits) if choosers else None
        # Whether the next step may be launched first. Only a GPU works while the host goes on.
        self.can_wait = logits.is_cuda and not (self._chosen and self._chosen.reads_history)
        self.cache_bytes: dict[RunningRequest, int] = {}  # of the rows that it is read for
        self._last_given: list[RunningRequest] = []
        self._selected: tuple[Download, dict[RunningRequest, slice]] | None = None

    def count_selected(
        self, selecting: Sequence[RunningRequest], outcomes: Sequence[RunOutcome]
    ) -> None:
        """Fetch the bytes that each query read, and note which of them give an answer's tokens."""
        by_row = {id(x.row): x for x in selecting}
        sizes, places, done = [], {}, 0
        for outcome in outcomes:
            assert outcome.bytes_read is not None
            sizes.append(outcome.bytes_read.flatten())
            for key in outcome.keys:
                if (x := by_row.get(key)) is not None:
                    end = done + len(x.input.ids)
                    places[x] = slice(end - x.wanted_logits, end)
                done += outcome.bytes_read.shape[1]
        self._selected = Download(torch.cat(sizes)), places

    def _measure_given(self, running: Sequence[RunningRequest], logits: Tensor) -> Tensor:
        """Returns the logits of the rows that choose their tokens."""
        own = dict(zip(running, logits.split([x.wanted_logits for x in running]), strict=True))
        predicted: list[Sequence[int]] = []
        for x in running:
            if x.given is None:
                continue
            if (continuation := x.request.continuation) is not None:
                self._scoring[x] = len(predicted)
                predicted.append(continuation[x.given.scored : x.given.scored + x.wanted_logits])
            elif x.steps_left > 1:
                self._given_logits[x] = [*x.given.logits, own[x].clone()]
            else:
                self._given_logits[x] = [torch.cat([*x.given.logits, own[x]])]
        if predicted:
            scored = [own[x] for x in self._scoring]
            top_tokens = [x.request.top_tokens for x in self._scoring]
            self._measured = MeasuredLikelihoods.of_given(scored, predicted, top_tokens)
        return torch.cat([logits[:0], *(own[x] for x in self._choosers)])

    def feed_next(self, table: RowTable) -> None:
        """Give each row its next tokens. Those that were chosen are known only by their places."""
        for place, (request, chooser) in enumerate(self._choosers.items(), -len(self._choosers)):
            request.input.ids = [place]
            if chooser.decoding.samples:
                chooser.draw_again()
        table.newest_ids = None if self._chosen is None else self._chosen.on_device
        for request in (*self._scoring, *self._given_logits):
            request.feed_given(self._given_logits.pop(request, []))
            if not request.steps_left:
                self._last_given.append(request)

    def discard(self, request: RunningRequest) -> None:
        """The step was a spare one for this row, and must not keep its context alive."""
        selected = {} if self._selected is None else self._selected[1]
        for by_request in (self.cache_bytes, self._choosers, self._scoring, selected):
            by_request.pop(request, None)
        if request in self._last_given:
            self._last_given.remove(request)

    def read(self, later: "LaunchedStep | None") -> dict[RunningRequest, Answer | Exception]:
        """The rows that end with this step. A `later` one may have been launched meanwhile."""
        for request, held in self.cache_bytes.items():
            request.count_step(held)
        if self._selected is not None:
            sizes = self._selected[0].tolist()
            for request, own in self._selected[1].items():
                assert request.reads is not None
                request.reads.add_selected(sum(sizes[own]))
        ends: dict[RunningRequest, StopReason | Exception] = {}
        if self._choosers:
            assert self._chosen is not None
            stops, fed = self._chosen.read(), {} if later is None else later.cache_bytes
            for request, chooser in self._choosers.items():
                if chooser in stops:
                    ends[request] = stops[chooser]
                elif request not in fed:
                    request.input.ids = chooser.ids[-1:]
        for request in self._last_given:
            ends[request] = "max_new_tokens"
        found = [] if self._measured is None else self._measured.read()
        for request, place in self._scoring.items():
            if isinstance(likelihood := found[place], ValueError):
                ends[request] = likelihood
            else:
                assert request.given is not None
                request.given.likelihoods.append(likelihood)
        if errors := {
            row: error for _, row, error in reversed(list(self._check_outcomes.errors()))
        }:
            ends |= {x: errors[id(x.row)] for x in self.cache_bytes if id(x.row) in errors}
        return {x: end if isinstance(end, Exception) else x.answer(end) for x, end in ends.items()}


def _in_call_order(running: Sequence[RunningRequest]) -> list[RunningRequest]:
    """Rows that feed one token, then the others that fit their tails, and then the rest."""
    by_slot = sorted(running, key=attrgetter("row.slot"))
    if not (several := [x for x in by_slot if len(x.input.ids) > 1]):
        return by_slot
    several.sort(key=lambda x: not x.input.into_tail)
    return [x for x in by_slot if len(x.input.ids) == 1] + several

"""A request while it is being answered, and the step that advances many of them together."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.recent import Lookback
from kvcomp.cache.row_table import TAIL_LIMIT, RowTable
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.compression import Compression, Occasion
from kvcomp.engine.context import Context
from kvcomp.engine.forward import Feed, ForwardCall, company, places_of
from kvcomp.engine.likelihood import Likelihood, likelihoods
from kvcomp.engine.press_runner import PressRunner
from kvcomp.engine.reach import check_next_call, check_reach, closes_gaps_while_decoding
from kvcomp.engine.recorded_step import ReplayedCall
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.sampling import StopReason, TokenChooser, choose_tokens
from kvcomp.engine.step_graphs import StepGraphs
from kvcomp.press.base import Progress
from kvcomp.prompt.builder import check_question

# Of a given answer, in one step, which bounds its logits. No less than a tail holds, as tokens that
# do not fit into the tail must find it empty.
FORCED_AT_ONCE = 4 * TAIL_LIMIT


class RunningRequest:
    def __init__(self, runtime: Runtime, request: Request, context: Context, streamed: int) -> None:
        """The input is checked here, and not at each step.

        A request that starts again has `streamed` some tokens already, which are not repeated.
        """
        question, parts = request.question, runtime.parts
        assert question is not None
        check_question(question, "The question")
        self._runtime, self.request, self.context = runtime, request, context
        self.press = request.decoding_press or context.decoding_press
        self._most_new_tokens = request.most_new_tokens  # which copies a continuation
        sizes = len(question), self._most_new_tokens
        check_reach(parts, "The context", context.reach, *sizes, self.press)
        self._closes_gaps = closes_gaps_while_decoding(self.press)
        runtime.prepare(self.press)
        self.row, self.streamed = context.new_row(), streamed
        self.next_ids: list[int] = question.plain_ids().tolist()
        self.chooser, self._given = None, deque(request.forced_ids or ())
        self.wanted_logits = 1
        if request.forced_ids is None:
            assert request.decoding is not None
            self.chooser = TokenChooser(
                request.decoding, context.prompt.tokens, question, request.seed, parts.input_device
            )
        elif self.press is None:  # a decoding press must see the calls that decoding would make
            self.next_ids += (forced := self._take_forced())
            self.wanted_logits += len(forced)
        self._logits: list[Tensor] = []
        self._likelihoods: list[Likelihood] = []  # one for each step
        self._scored = 0
        self._progress = Progress(calls=0, tokens=0, new=0, seen=context.length)
        self._steps = self._summed_bytes = self.peak_bytes = self.cache_bytes = 0
        self.answer: Answer | None = None
        # The step in progress, as `feed` plans it.
        self._step, self._pressed, self._kept_stacks = self._progress, False, self.row.stacks
        self.compression: Compression | None = None
        self._press_rope_offset = self.row.press_rope_offset

    @property
    def company(self) -> Hashable:
        return company(self._runtime.parts, self.row.seen, len(self.next_ids), self.press)

    @property
    def fits_tail(self) -> bool:
        return self.row.tail_length + len(self.next_ids) <= TAIL_LIMIT

    @property
    def scored_ids(self) -> Sequence[int]:
        """The tokens of the continuation that this step's logits predict."""
        return (self.request.continuation or ())[self._scored : self._scored + self.wanted_logits]

    @property
    def steps_left(self) -> int:
        """At most, this one included."""
        return self._most_new_tokens - self._steps + (self.chooser is None)

    @property
    def _is_last_step(self) -> bool:
        if self.chooser is None:
            return not self._given
        return len(self.chooser.ids) + 1 == self._most_new_tokens

    def feed(self) -> Feed:
        """Plan this step: whether the press runs, and whether the tail becomes a segment."""
        row, press, count = self.row, self.press, len(self.next_ids)
        if self._closes_gaps:
            check_next_call(self._runtime.parts, row, count)
        before = self._progress
        self._step = Progress(before.calls + 1, before.tokens + count, count, row.seen + count)
        self._pressed = press is not None and not self._is_last_step and press.due(self._step)
        # Under a decoding press, the answer's entries are stored in `bits` too.
        rounds = press is not None and self.context.bits is not None
        self.compression, self._kept_stacks = None, row.stacks
        if not self._is_last_step and (
            self._pressed or rounds or row.tail_length + count >= TAIL_LIMIT
        ):
            # A full tail joins the row's own segment. The first one stays shared.
            self._kept_stacks = () if self._pressed else row.stacks[:1]
            self.compression = Compression(
                replace(row, stacks=row.stacks[len(self._kept_stacks) :]),
                count,
                [press if self._pressed else None],
                Occasion(seed=self.request.seed),
            )
        lookback = 0 if press is None else press.lookback
        return Feed(
            row,
            self.next_ids,
            self.request.question if self._steps == 0 else None,
            self.fits_tail,
            0 if lookback is None and self._pressed else lookback,
        )

    def new_stacks(self) -> tuple[SegmentStack, ...] | None:
        """After the call. It may need memory, so it is done before any row is changed."""
        compression, self.compression = self.compression, None
        if compression is None:
            return None
        stack = compression.stack_of(compression.results[0])
        self._press_rope_offset = compression.results[0].press_rope_offset
        return (*self._kept_stacks, stack.copied_out(self.context.bits if self.press else None))

    def end_step(
        self, call: ForwardCall | ReplayedCall, feed: Feed, stacks: tuple[SegmentStack, ...] | None
    ) -> None:
        row, count = self.row, len(feed.ids)
        self._measure(count)
        if self._pressed and self.press is not None and self.press.lookback is None:
            row.lookback = Lookback()
        row.lookback = call.lookback_after(feed, row.lookback)
        row.seen, row.tail_length = row.seen + count, row.tail_length + count
        if stacks is not None:
            row.stacks, row.tail_length = stacks, 0
            row.press_rope_offset = self._press_rope_offset
        self._progress = replace(self._step, calls=0, tokens=0) if self._pressed else self._step

    def _measure(self, new: int) -> None:
        row = self.row
        self.cache_bytes = (
            sum(stack.own_bytes for stack in row.stacks)
            + (row.tail_length + new) * self.context.stack.bytes_per_token
            + self.context.state_bytes
            + row.lookback.nbytes
        )
        self.peak_bytes = max(self.peak_bytes, self.cache_bytes)
        self._steps, self._summed_bytes = self._steps + 1, self._summed_bytes + self.cache_bytes

    def take_token(self, token: int, stop_reason: StopReason | None) -> None:
        assert self.chooser is not None
        self.chooser.accept(token)
        self.next_ids = [token]
        if stop_reason is not None:
            ids = self.chooser.ids
            self._end(ids[:-1] if stop_reason == "end_token" else ids, stop_reason)

    def take_logits(self, logits: Tensor) -> None:
        self._logits.append(logits)
        if not self._feeds_more():
            logits = self._logits[0] if len(self._logits) == 1 else torch.cat(self._logits)
            self._end(list(self.request.given_answer or ()), "max_new_tokens", logits=logits)

    def take_likelihood(self, likelihood: Likelihood) -> None:
        self._likelihoods.append(likelihood)
        self._scored += len(likelihood.log_probabilities)
        if not self._feeds_more():
            ids = list(self.request.continuation or ())
            self._end(ids, "max_new_tokens", likelihood=Likelihood.joined(self._likelihoods))

    def _feeds_more(self) -> bool:
        if not self._given:
            return False
        self.next_ids = self._take_forced()
        self.wanted_logits = len(self.next_ids)
        return True

    def _take_forced(self) -> list[int]:
        count = FORCED_AT_ONCE if self.press is None else 1
        return [self._given.popleft() for _ in range(min(count, len(self._given)))]

    def stream(self) -> None:
        """As `generate` does, but with an empty prompt, so that the context is never printed."""
        streamer = self.request.streamer
        if streamer is None or self.chooser is None:
            return
        for token in self.chooser.ids[self.streamed :]:
            if self.streamed == 0:
                streamer.put(torch.empty(1, 0, dtype=torch.long))
            self.streamed += 1
            streamer.put(torch.tensor([token]))

    def _end(self, ids: list[int], stop_reason: StopReason, **measured: Any) -> None:
        mean = self._summed_bytes / self._steps
        self.answer = Answer(self.context, ids, stop_reason, self.peak_bytes, mean, **measured)


@torch.inference_mode()
def step(
    runtime: Runtime, table: RowTable, graphs: StepGraphs, running: Sequence[RunningRequest]
) -> None:
    """One forward call for requests of one `company`. If it raises, none of them has advanced."""
    running = sorted(running, key=lambda x: (not x.fits_tail, len(x.next_ids) > 1, x.row.slot))
    feeds, wanted = [x.feed() for x in running], [x.wanted_logits for x in running]
    press = running[0].press
    call: ForwardCall | ReplayedCall | None = None
    places = zip(running, places_of(feeds), strict=True)
    pressed = {x.compression: place for x, place in places if x.compression is not None}
    runner = PressRunner(runtime.parts, runtime.backend, pressed) if pressed else None
    if runner is None and (press is None or not press._has_own_hook):
        call = graphs.replay(feeds, [x.steps_left for x in running])
    if call is None:
        on_layer = None if runner is None else runner.add_layer
        call = ForwardCall(runtime.parts, runtime.backend, feeds, table, press, on_layer)
    logits = call.logits(wanted)
    if runner is not None:
        runner.finish({})

    choosing, given = [x for x in running if x.chooser is not None], {}
    scored: dict[RunningRequest, Likelihood] = {}
    if len(choosing) < len(running):
        by_request = dict(zip(running, logits.split(wanted), strict=True))
        scoring = [x for x in running if x.request.continuation is not None]
        found = likelihoods([by_request[x] for x in scoring], [x.scored_ids for x in scoring])
        scored = dict(zip(scoring, found, strict=True))
        given = {x: own.clone() for x, own in by_request.items() if not (x.chooser or x in scored)}
        logits = torch.cat([logits[:0], *(by_request[x] for x in choosing)])
    stacks = [x.new_stacks() for x in running]
    states = [call.recurrent_states(number) for number in range(len(running))]
    chosen = choose_tokens([x.chooser for x in choosing if x.chooser], logits) if choosing else []

    for request, feed, own_stacks, own_states in zip(running, feeds, stacks, states, strict=True):
        request.end_step(call, feed, own_stacks)
        request.row.recurrent_states = own_states
    for request, (token, stop_reason) in zip(choosing, chosen, strict=True):
        request.take_token(token, stop_reason)
    for request, own_logits in given.items():
        request.take_logits(own_logits)
    for request, likelihood in scored.items():
        request.take_likelihood(likelihood)

"""Compressing planned contexts: which of those that wait share a call, and that call itself.

Plans of one prompt are one row of the call, at which all their presses look.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import torch

from kvcomp.cache.aging import aged
from kvcomp.cache.appending import DividedPast, appended
from kvcomp.cache.layers import Layers
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.compression import Compression, Phase
from kvcomp.engine.context import CHANGED, UNCHANGED, Context, PlannedContext, outcome_of
from kvcomp.engine.forward import ForwardCall, RowInput, batch_key, places_of
from kvcomp.engine.memory import MemoryPlan, bytes_per_token
from kvcomp.engine.position_span import check_next_call, closes_gaps, room_for
from kvcomp.engine.press_runner import PressRunner
from kvcomp.engine.request import Request
from kvcomp.engine.rows import Row
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.sampling import Likelihood, MeasuredLikelihoods
from kvcomp.errors import Failure
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import rounding_after
from kvcomp.press.selector import SelectorPress
from kvcomp.prompt.builder import Prompt


@torch.inference_mode(False)  # in which a press's writes to shared tensors would go unseen
@torch.no_grad()
def compress(runtime: Runtime, plans: Sequence[PlannedContext]) -> list[Context | Failure]:
    """The plans have one `_call_key`, their presses are prepared, and their pasts compressed."""
    rows = [_PrefillRow(runtime, own) for own in by_row(plans)]
    for chunks in zip_longest(*(row.chunks() for row in rows)):
        fed = {row: chunk for row, chunk in zip(rows, chunks, strict=True) if chunk is not None}
        row_inputs = [row.input_of(chunk) for row, chunk in fed.items()]
        places = dict(zip((row.compression for row in fed), places_of(row_inputs), strict=True))
        runner = PressRunner(runtime.parts, runtime.backend, places)
        call = ForwardCall(
            runtime.parts,
            runtime.backend,
            row_inputs,
            press=plans[0].press,
            on_layer=runner.add_layer,
        )
        if plans[0].scores_tokens:
            _run_and_score(call, fed)
        else:
            processor = None if plans[0].template is None else plans[0].template.processor
            call.fill_cache(processor)
        states = {x: call.recurrent_states(number) for number, x in enumerate(places)}
        runner.finish(states)
        for row in fed:
            row.end_call(states[row.compression])
    for plan in plans:
        if plan.on_compressed is not None:
            plan.on_compressed()
    outcomes = {plan: x for row in rows for plan, x in zip(row.plans, row.outcomes, strict=True)}
    return [outcomes[plan] for plan in plans]


def _run_and_score(call: ForwardCall, fed: "dict[_PrefillRow, Tokens]") -> None:
    counts, ids = [len(chunk) for chunk in fed.values()], [row.predicted_ids for row in fed]
    logits = call.logits(counts).split(counts)
    scored = [x[: len(own)] for x, own in zip(logits, ids, strict=True)]
    top_tokens = [row.plans[0].top_tokens for row in fed]
    found = MeasuredLikelihoods.of_given(scored, ids, top_tokens).read_or_raise()
    for row, likelihood in zip(fed, found, strict=True):
        row.likelihoods.append(likelihood)


class _PrefillRow:
    """One prompt on its way through the model, for one plan or several."""

    def __init__(self, runtime: Runtime, plans: list[PlannedContext]) -> None:
        self._runtime, self.plans, first = runtime, plans, plans[0]
        self._row, self._prompt, self._bits = Row(), first.prompt, [plan.bits for plan in plans]
        self._change = UNCHANGED  # by the earlier turns and chunks
        self._selectors = [
            None if plan.press is None else plan.press.query_selector for plan in plans
        ]
        self._presses = [plan.press for plan in plans]
        # Of a turn that no press runs on: the past's entries that stay as they are, and all others.
        self._lasting: tuple[SegmentStack, ...] = ()
        self._changing: tuple[SegmentStack, ...] = ()
        self.outcomes: list[Context | Failure] = []  # of all that has been fed
        self._peak_bytes = 0
        if first.past is not None:
            past = outcome_of(first.past)
            assert isinstance(past, Context)
            self.outcomes, self._peak_bytes = [past], past.peak_bytes
            self._row, self._bits = past.for_prefill(runtime.parts).new_row(), [past.bits]
            self._change, self._selectors = past.change, [self._selectors[0] or past.selector]
            said = past.prompt.tokens + first.prompt.tokens
            self._prompt = replace(
                past.prompt, tokens=said, pending=first.prompt.pending, frame=first.prompt.frame
            )
            if first.press is None or first.press._stores_all_as_it_is:
                self._presses = [None]
                self._divide_past()
        self._phase = Phase(
            prefills=first.past is None or first.recompress,
            ends_turn=first.past is not None,
            tokens=self._prompt.tokens,
            template=first.template,
            seed=first.seed,
            write=runtime.write,
        )
        self._indexed: list[tuple[SegmentStack, Context]] = []  # each with the stack that it had
        self._scores = first.scores_tokens
        self.likelihoods: list[Likelihood] = []  # if it scores: for each chunk, as are the bytes
        self._bytes_by_chunk: list[int] = []

    def _divide_past(self) -> None:
        parts, [stack] = self._runtime.parts, self._row.stacks
        has_slid = parts.window is not None and self.plans[0].length >= parts.window
        windowed = parts.windowed_layers if has_slid else frozenset[int]()
        past = DividedPast.of(stack, windowed, bool(self._row.press_state.rounding))
        self._lasting, self._changing = ((SegmentStack(Layers(x)),) if x else () for x in past)

    def chunks(self) -> Iterator[Tokens]:
        """Each is cut only once the one before it has been fed."""
        tokens, size = self.plans[0].prompt.tokens, self._chunk_size()
        if size is None or size >= len(tokens):
            yield tokens
            return
        visual = (tokens.spans == Span.IMAGE).nonzero()
        stop = max(size, int(visual.max()) + 1 if len(visual) else 0)  # images go in the first call
        yield replace(tokens.cut(0, stop), images=tokens.images)
        while (start := stop) < len(tokens):
            stop += self._chunk_size() or size
            yield tokens.cut(start, stop)

    def _chunk_size(self) -> int | None:
        plan = self.plans[0]
        room = room_for(self._runtime.parts, self._row) if plan.is_fed_as_it_fits else None
        return plan.chunk_size if room is None else max(min(room, plan.chunk_size or room), 1)

    def input_of(self, chunk: Tokens) -> RowInput:
        runtime, presses, self._fed = self._runtime, self._presses, len(chunk)
        if self._row.seen and (self._row.press_rope_offset or closes_gaps(presses[0])):
            check_next_call(runtime.parts, self._row, len(chunk))
        if self._scores and self._row.seen and presses[0] and presses[0].decodes:
            self._phase = replace(self._phase, prefills=False, ends_turn=True)
        shown = replace(self._row, stacks=self._changing) if self._lasting else self._row
        self.compression = Compression(shown, len(chunk), presses, self._phase, runtime.keep_going)
        if self._is_last_chunk:
            for result, plan in zip(self.compression.results, self.plans, strict=True):
                result.on_finished = plan.on_compressed
        return RowInput(self._row, chunk.plain_ids().tolist(), chunk)

    @property
    def predicted_ids(self) -> list[int]:
        """The tokens that follow those of the chunk that is being fed."""
        start, next_token = self._row.seen + 1, self.plans[0].next_token
        # A virtual token has no id. Its score means nothing, and whoever reads them drops it.
        ids = self._prompt.tokens.ids[start : start + self._fed].clamp(min=0).tolist()
        return ids if next_token is None else [*ids, next_token][: self._fed]

    def end_call(self, states: RecurrentStates) -> None:
        self._row.recurrent_states = states
        kept = sum(x.cache_bytes for x in self.outcomes if isinstance(x, Context))
        held = kept + self._fed * bytes_per_token(self._runtime.parts)
        self._peak_bytes = max(self._peak_bytes, held - self._bytes_beyond_windows())
        if self._scores:
            self._bytes_by_chunk.append(held)
        self.outcomes = [
            stack if isinstance(stack, Failure) else self._context(index, stack)
            for index, stack in enumerate(self.compression.stacks())
        ]
        so_far = self.outcomes[0]
        if isinstance(so_far, Context):  # the next chunk, if there is one, goes on from it
            self._row = replace(so_far.new_row(), seen=self._row.seen + self._fed)
            self._change = so_far.change

    def _bytes_beyond_windows(self) -> int:
        """Of the tokens that were fed, what sliding layers would not store even with no press."""
        parts, reachable = self._runtime.parts, self.compression.reachable
        if not parts.windowed_layers:
            return 0
        kept = Counter[int]()
        for stack in self._row.stacks:
            for slab in stack.layers.slabs:
                kept.update(dict(zip(slab.layers, stack.entries_by_layer(slab), strict=True)))
        numbers = 0
        for index in parts.windowed_layers:
            layer = parts.layers[index]
            room = max(0, reachable[index] * layer.kv_heads - int(kept[index]))
            beyond = max(0, self._fed * layer.kv_heads - room)
            numbers += beyond * (layer.key_size + layer.value_size)
        return numbers * parts.root.dtype.itemsize

    def _context(self, index: int, stack: SegmentStack) -> Context | Failure:
        press, bits, tokens = self._presses[index], self._bits[index], self._prompt.tokens
        decoding_press = press if press is not None and press.decodes else None
        is_scored = self._scores and self._is_last_chunk  # joining at each chunk would be quadratic
        result = self.compression.results[index]
        seen, rounding = self._row.seen + self._fed, self._row.press_state.rounding
        change = self._change | self.compression.change_by(result, stack)
        if press is not None and self._phase.prefills:
            rounding = rounding_after(press, stack, seen, bits)
        elif self._phase.ends_turn and (rounded := aged(stack, rounding, seen, self._lasting)):
            stack, change = rounded, CHANGED  # what was said is rounded as in an answer
        stack = self._as_stored(stack, self.plans[index], bits)
        if self._lasting:
            self._changing = (stack,)
            stack = appended(self._lasting[0].layers.slabs, stack)
        context = Context(
            replace(self._prompt, tokens=replace(tokens, embeddings=(), images=())),  # no pixels
            stack,
            self._row.recurrent_states,
            self._row.model_rope_offset,
            result.press_rope_offset,
            self._runtime.model_identity,
            bits,
            None if decoding_press is None else type(decoding_press).__name__,
            decoding_press,
            self.compression.reachable,
            Likelihood.joined(self.likelihoods) if is_scored else None,
            tuple(self._bytes_by_chunk) if is_scored else (),
            change=self._change if is_scored else change,  # no scored token follows the last chunk
            answer_rounding=rounding,
            peak_bytes=self._peak_bytes,
        )
        if (selector := self._selectors[index]) is None or not self._is_last_chunk:
            return context
        try:
            return self._selected(context, selector, self.plans[index].in_16_bits)
        except Exception as error:
            if not self.compression.isolates:
                raise
            return Failure.of(error)

    def _selected(self, context: Context, press: SelectorPress, in_16_bits: bool) -> Context:
        """The sizes of one selector share an index, unless it has tables."""
        stored = context.stack
        for stack, other in self._indexed:
            if stack is stored and other.index_serves(press):
                context = replace(
                    context, stack=other.stack, index=other.index, selector=other.selector
                )
                break
        selected = context.selected_by(press, self._runtime.parts, in_16_bits)
        self._indexed.append((stored, selected))
        return selected

    @property
    def _is_last_chunk(self) -> bool:
        return self._row.seen + self._fed == self.plans[0].length

    def _as_stored(
        self, stack: SegmentStack, plan: PlannedContext, bits: int | None
    ) -> SegmentStack:
        # Between chunks, plain entries stay plain: a press could not encode them a second time.
        is_wide = next(stack.all_segments()).dtype.itemsize > 2
        if plan.in_16_bits and is_wide and (self._is_last_chunk or bits is not None):
            return stack.in_16_bits(bits, self._lasting)
        return stack if bits is None else stack.copied_out(bits, self._lasting)


def next_prefill(
    parts: ModelParts, memory: MemoryPlan, waiting: Iterable[Request], held: int, can_wait: bool
) -> list[PlannedContext]:
    """The context that the first request needs, and later ones for as long as they fit.

    `held` bytes are taken. If even the first does not fit, there are none while rows that
    `can_wait` are still running.
    """
    candidates = _candidates(memory, waiting)
    first_key = _call_key(parts, candidates[0].first)
    chosen: list[PlannedContext] = []
    tokens = 0
    for candidate in candidates:
        plan = candidate.first
        if _call_key(parts, plan) != first_key:
            continue
        tokens += _tokens_in_a_call(plan)
        held += memory.prefill_bytes(candidate.plans)
        if (chosen or can_wait) and not memory.fits(held, tokens, tokens * plan.scores_tokens):
            break
        if chosen and tokens > memory.max_tokens:
            break
        chosen += candidate.plans
        held += candidate.row_bytes
    return chosen


@dataclass
class _Candidate:
    """One row of a prefill."""

    first: PlannedContext
    plans: dict[PlannedContext, None] = field(default_factory=dict)  # all that share the row
    row_bytes: int = 0  # that their requests will need


def _tokens_in_a_call(plan: PlannedContext) -> int:
    return min(len(plan.prompt.tokens), plan.chunk_size or plan.length)


def _candidates(memory: MemoryPlan, waiting: Iterable[Request]) -> list[_Candidate]:
    """Look a whole batch ahead, so that one prefill serves many rows as they come free.

    The last prompt is followed to its last request, so that all its presses share the prefill.
    """
    found: dict[Hashable, _Candidate] = {}
    prompts: set[Prompt] = set()
    tokens = 0
    for number, request in enumerate(waiting):
        plan = _first_uncompressed(request.context)
        if plan is None or plan.prompt not in prompts:
            if number >= memory.max_rows or tokens > memory.max_tokens:
                break
            if plan is None:
                continue
            prompts.add(plan.prompt)
            tokens += _tokens_in_a_call(plan)
        candidate = found.setdefault(_row_key(plan), _Candidate(plan))
        candidate.plans[plan] = None
        candidate.row_bytes += memory.row_bytes(request)
    return list(found.values())


def _first_uncompressed(context: Context | PlannedContext) -> PlannedContext | None:
    """The plan itself, or the earliest of its pasts that is still to be compressed."""
    earliest = None
    past: Context | PlannedContext | None = context
    while isinstance(past, PlannedContext) and past.outcome is None:
        earliest, past = past, past.past
    return earliest


def _row_key(plan: PlannedContext) -> Hashable:
    """Plans with the same key are one row of the call, which all their presses look at."""
    own_hook = plan.press is not None and plan.press._has_own_hook  # it may change the prefill
    shares = plan.may_share and not own_hook and plan.past is None and plan.chunk_size is None
    return plan.prompt if shares and not plan.scores_tokens else plan


def by_row(plans: Iterable[PlannedContext]) -> list[list[PlannedContext]]:
    rows: dict[Hashable, list[PlannedContext]] = {}
    for plan in plans:
        rows.setdefault(_row_key(plan), []).append(plan)
    return list(rows.values())


def _call_key(parts: ModelParts, plan: PlannedContext) -> Hashable:
    """Plans with the same key may be in one call."""
    if plan.prompt.tokens.images or not plan.may_share:
        return _row_key(plan)
    count = len(plan.prompt.tokens)
    own = batch_key(parts, plan.length - count, count, plan.press)
    # Rows that go chunk by chunk must have one batch key at every chunk.
    if parts.rope_switch or own.tokens is not None:
        if plan.is_fed_as_it_fits:
            return _row_key(plan)
        if plan.chunk_size is not None:
            return own, plan.length, plan.chunk_size, plan.scores_tokens
    return own, plan.chunk_size, plan.scores_tokens

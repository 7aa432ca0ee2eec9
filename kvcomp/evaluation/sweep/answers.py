"""A job's pending samples as one stream of requests to the engine, and its answers as results."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.diagnostics import diagnose
from kvcomp.engine.engine import Engine
from kvcomp.engine.position_span import closes_gaps
from kvcomp.engine.request import Answer, Request, check_fits
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.sweep.build import FoundSize, resized
from kvcomp.evaluation.sweep.byte_fraction import Prober, Sizing
from kvcomp.evaluation.sweep.job_store import BASELINE, PendingSample, Result
from kvcomp.evaluation.sweep.measures import Measurer, diagnosis_columns, fidelity, likeliest
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.evaluation.sweep.plans import ContextPlans, Planned, with_turns
from kvcomp.evaluation.sweep.prompts import SamplePrompts, TokenizedSample, tokenize_ahead
from kvcomp.evaluation.sweep.read_fraction import ReadSearch
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.keys import digest
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import only_as_given
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import Press, check_repeatable
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.questions import Question

log = logging.getLogger(__name__)

_Measured = dict[str, Any] | Failure  # some columns of a row, or why it lacks them


class Answerer:
    def __init__(
        self,
        pipe: KVPressPipeline,
        presses: Sequence[Press | None],
        specs: Sequence[PressSpec],
        setting: Setting,
        on_compressed: Callable[[Sample, int], None],
    ) -> None:
        """`on_compressed` is told of a sample and a cell, once that has compressed the context."""
        self._presses, self._specs, self._setting = presses, specs, setting
        self._on_compressed = on_compressed
        self._parts, self._encoder = ModelParts.of(pipe.model), TextEncoder(pipe.tokenizer)
        self._processor = pipe.processor
        self._measurer = Measurer(self._encoder, pipe.model.config, bool(setting.turn_by_turn))
        self._past_baseline = 0  # samples that only a press that re-rotates keys can reach
        self._decodings: dict[str, Decoding] = {}
        self._refused: list[Result] = []  # what failed before it could become a request
        self._engine = Engine(
            self._parts,
            setting.model.backend,
            keep_going=True,
            cuda_graphs=setting.model.cuda_graphs,
            counts_reads=True,
        )
        prompts_of = partial(
            SamplePrompts, self._parts, self._encoder, self._processor, setting=setting
        )
        self._prober = Prober(self._engine, prompts_of, presses, specs)

    def run(self, pending: Sequence[Sequence[PendingSample]]) -> Generator[Result, None, None]:
        """`pending` has the samples of each context. Results come as they end, in any order."""
        setting, samples = self._setting, [[x.sample for x in own] for own in pending]
        contexts = tokenize_ahead(samples, self._parts, self._encoder, self._processor, setting)
        with closing(contexts):
            requests = (
                request
                for own, (template, tokenized) in zip(pending, contexts, strict=True)
                for request in self._requests(own, template, tokenized)
            )
            answers = self._engine.generate(
                requests, setting.batch_size, setting.memory_limit_bytes
            )
            for request, answer in answers:
                yield from self._take_refused()
                take = self._on_answer if request.given_answer is None else self._on_logits
                results, following = take(request, answer)
                answers.ask_next(following)
                del request, answer, following  # they hold contexts
                yield from results
            yield from self._take_refused()
        self._measurer.log_warnings()
        if self._past_baseline:
            log.warning(
                f"{self._past_baseline} samples are longer than the model's limit, so the "
                "uncompressed baseline has no row for them."
            )

    def _take_refused(self) -> list[Result]:
        refused, self._refused = self._refused, []
        return refused

    # From samples to requests.

    def _requests(
        self,
        pending: Sequence[PendingSample],
        template: ChatTemplate,
        tokenized: Sequence[TokenizedSample | Failure],
    ) -> Iterator[Request]:
        """For the samples of one context."""
        plans: ContextPlans | None = None
        for item, tokens in zip(pending, tokenized, strict=True):
            sample = item.sample
            if isinstance(tokens, Failure):
                self._refused += [Result(sample, cell, None, tokens) for cell in item.cells]
                continue
            try:
                if plans is None or tokens.prompt is not plans.prompt:
                    in_turns = bool(self._setting.turn_by_turn)
                    first_plan = partial(
                        self._planned, template, tokens.prompt, tokens.parts, sample
                    )
                    plans = ContextPlans(tokens.prompt, first_plan, in_turns)
                how = self._decoding(sample, tokens), self._seed(sample.id)
                refusals = self._start(running := _RunningSample(item, tokens, *how), plans)
                if BASELINE in refusals and any(map(closes_gaps, self._presses)):
                    del refusals[BASELINE]  # every job has it, whether or not it can stream
                    self._past_baseline += 1
                requests = running.requests(running.contexts)
            except Exception as error:
                refusals, requests = dict.fromkeys(item.cells, Failure.of(error)), []
            refused = (cell for cell in item.cells if cell in refusals)
            self._refused += [Result(sample, cell, None, refusals[cell]) for cell in refused]
            yield from requests

    def _planned(
        self,
        template: ChatTemplate,
        prompt: Prompt,
        parts: Sequence[Prompt],
        sample: Sample,
        cell: int,
        size: int | None,
    ) -> Planned:
        """A press runs after each of the prompt's `parts`. `size` is that of a `ReadSearch`.

        A context that is out of reach may fail already.
        """
        spec, tokens, streamed = self._specs[cell], len(prompt.tokens), sample.streamed_chunk_size
        sizing = Sizing(spec, tokens, self._prober.presses[cell], spec.byte_fraction)
        if size is not None and spec.read_paths:
            sizing.press = self._with_budget(cell, size, tokens)
        elif size is not None:
            sizing.target = size / tokens
        failure = None
        if spec.size_paths:
            failure = sizing.find_size(self._prober.models([cell], tokens)[cell])
        opening, *turns = parts if parts and cell != BASELINE else [prompt]
        context = PlannedContext(
            opening,
            sizing.press,
            spec.bits,
            streamed or self._setting.prefill_chunk_size,
            template,
            self._seed(sample.context),
            in_16_bits=spec.in_16_bits,
            scores_tokens=streamed is not None,
        )
        context = with_turns(context, turns, recompress=True)
        context.review, context.outcome = sizing.review, failure
        context.on_compressed = partial(self._on_compressed, sample, cell)
        return Planned(context, sizing)

    def _with_budget(self, cell: int, budget: int, tokens: int) -> Press:
        """The cell's press, with this size for its selector."""
        press = self._prober.presses[cell]
        assert press is not None
        return resized(press, self._specs[cell].read_paths, FoundSize.of(budget, tokens))

    def _start(self, running: "_RunningSample", plans: ContextPlans) -> dict[int, Failure]:
        """Give it a context for each cell. Returns, by cell, why one cannot answer this sample."""
        item, tokens, length = running.item, running.tokens, running.item.sample.max_new_tokens
        unfit = {cell: x for cell in item.needed if (x := self._unfit(cell, item.sample))}
        fit, found = [cell for cell in item.needed if cell not in unfit], {}
        sized = [cell for cell in fit if self._specs[cell].size_paths]
        self._prober.models(sized, len(tokens.prompt.tokens))  # in one call for all
        for cell in fit:
            spec, press = self._specs[cell], self._presses[cell]
            try:
                if press is not None and spec.read_fraction is not None:
                    running.searches[cell] = ReadSearch.of(spec, press, tokens, length, self._parts)
                    running.plans = plans
                context = running.take_plan(cell, plans)
                check_fits(self._parts, "The context", context, tokens.questions, length)
            except ValueError as error:
                found[cell] = Failure.of(error)
        if BASELINE in found and (item.fidelity or item.diagnostics):
            unmeasurable = ValueError(
                "Fidelity and diagnostics compare with the uncompressed model, and this sample is "
                "longer than its limit. Set fidelity=false and diagnostics=false."
            )
            found = dict.fromkeys(item.needed, Failure.of(unmeasurable)) | found
        found |= unfit
        running.contexts = {cell: x for cell, x in running.contexts.items() if cell not in found}
        return found

    def _unfit(self, cell: int, sample: Sample) -> Failure | None:
        """Why a cell's press cannot run in this setting, if it cannot."""
        press, setting = self._presses[cell], self._setting
        try:
            if setting.prefill_chunk_size is not None:
                check_repeatable(press, "prefill_chunk_size")
            if sample.streamed_chunk_size is not None:
                check_repeatable(press, "a text that is streamed in chunks")
                if self._specs[cell].read_fraction is not None or (press and press.query_selector):
                    raise ValueError(
                        "A streamed text is all prefill. It has no step in which a selector could "
                        "choose, or that read_fraction could size. Score a continuation instead."
                    )
            if press and not setting.query_aware and (needy := press.having("needs_question")):
                name = type(needy).__name__
                raise ValueError(f"{name} needs to see the question. Set query_aware=true.")
        except ValueError as error:
            return Failure.of(error)
        return None

    def _decoding(self, sample: Sample, tokens: TokenizedSample) -> Decoding | None:
        """None if texts are scored, and no answer is written."""
        if not tokens.questions or tokens.questions[0].continuation is not None:
            return None
        key = digest([sample.max_new_tokens, dict(sample.generation)])
        if key not in self._decodings:
            options = only_as_given(self._parts.root, sample.generation)
            self._decodings[key] = Decoding(
                self._parts,
                self._encoder.tokenizer,
                sample.max_new_tokens,
                options,
                self._processor,
            )
        return self._decodings[key]

    def _seed(self, name: str) -> int:
        return int(digest([self._setting.seed, name]), 16)

    # From answers to results, and to the requests that follow from them.

    def _on_answer(
        self, request: Request, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        running: _RunningSample
        running, cell, choice = request.tag
        if (answers := running.add_answer(cell, choice, answer)) is None:
            return [], []
        item, results, following = running.item, [], []
        if (search := running.searches.get(cell)) is not None:
            try:
                if (answers := self._reviewed(running, cell, answers)) is None:
                    return [], running.requests([cell])
            except Exception as error:
                answers = Failure.of(error)
            following = running.end_search(cell, answers)
        if cell in item.cells and isinstance(answers, Failure):
            results = [Result(item.sample, cell, None, answers)]
        elif cell in item.cells and isinstance(answers, list):
            how = running.tokens, running.decoding, running.sizings[cell], search
            results = running.add_columns(cell, self._measurer.columns(item.sample, *how, answers))
        if item.fidelity and cell == BASELINE:
            if isinstance(answers, Failure):
                results += running.fail_measure("fidelity", answers)
            else:
                following = [running.along_baseline(answers)]
        if item.diagnostics:
            outcome = answers if isinstance(answers, Failure) else answers[0].context
            running.answered_on[cell] = outcome
            if len(running.answered_on) == len(running.contexts):
                results += self._diagnosed(running)
        return results, following

    def _reviewed(
        self, running: "_RunningSample", cell: int, answers: list[Answer] | Failure
    ) -> list[Answer] | Failure | None:
        """None if they read too much or too little. The cell then has a context to try next."""
        search = running.searches[cell]
        if (outcome := search.review(answers)) is not None:
            return outcome
        if search.is_cheap and isinstance(context := outcome_of(running.contexts[cell]), Context):
            press = self._with_budget(cell, search.size, search.tokens)
            running.contexts[cell] = context.selected_by(
                press.query_selector, self._parts, in_16_bits=True
            )
        else:
            assert running.plans is not None
            running.take_plan(cell, running.plans)
        return None

    def _on_logits(
        self, request: Request, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        """For fidelity: the baseline's logits along its own answer, and then each other cell's."""
        running: _RunningSample
        running, cell = request.tag
        if isinstance(answer, Failure):
            if cell == BASELINE:
                return running.fail_measure("fidelity", answer), []
            return running.add_measure("fidelity", cell, answer), []
        baseline = answer.logits if cell == BASELINE else running.baseline_logits
        assert baseline is not None and answer.logits is not None
        try:
            measured = fidelity(baseline, answer.logits)
        except ValueError as error:
            return self._on_logits(request, Failure.of(error))
        following = []
        if cell == BASELINE:
            running.baseline_logits = baseline
            running.for_fidelity = replace(request, tag=None)
            waiting = {BASELINE, *running.searches}
            following = running.fidelity_requests([x for x in running.contexts if x not in waiting])
        return running.add_measure("fidelity", cell, measured), following

    def _diagnosed(self, running: "_RunningSample") -> list[Result]:
        """In one call for all the cells, once each has answered."""
        answered_on, running.answered_on = running.answered_on, {}
        if isinstance(whole := answered_on[BASELINE], Failure):
            return running.fail_measure("diagnostics", whole)
        contexts = {cell: x for cell, x in answered_on.items() if isinstance(x, Context)}
        tokens = running.attending()
        try:
            found = diagnose(self._engine.runtime, whole, list(contexts.values()), tokens)
        except Exception as error:
            return running.fail_measure("diagnostics", Failure.of(error))
        return [
            result
            for cell, diagnosis in zip(contexts, found, strict=True)
            for result in running.add_measure("diagnostics", cell, diagnosis_columns(diagnosis))
        ]


@dataclass(eq=False)
class _RunningSample:
    """One sample while its cells answer it: its requests, and what has come back."""

    item: PendingSample
    tokens: TokenizedSample
    decoding: Decoding | None
    seed: int
    # By cell, of those that are asked.
    contexts: dict[int, Context | PlannedContext] = field(default_factory=dict)
    sizings: dict[int, Sizing] = field(default_factory=dict)
    searches: dict[int, ReadSearch] = field(default_factory=dict)  # until each has ended
    plans: ContextPlans | None = None  # for a search
    # For diagnostics, by cell: the context that it answered on, or its failure.
    answered_on: dict[int, Context | Failure] = field(default_factory=dict)
    baseline_logits: Tensor | None = None  # for fidelity
    for_fidelity: Request | None = None  # that gave those
    # By cell, and then by the number of the choice, or by the name of the measure.
    _answers: dict[int, dict[int, Answer | Failure]] = field(default_factory=dict)
    _measures: dict[int, dict[str, _Measured]] = field(default_factory=dict)
    _columns: dict[int, dict[str, Any]] = field(default_factory=dict)

    def take_plan(self, cell: int, plans: ContextPlans) -> PlannedContext:
        size = self.searches[cell].size if cell in self.searches else None
        planned = plans.after(self.item.sample.history, self.tokens.turns, cell, size)
        self.contexts[cell], self.sizings[cell] = planned.context, planned.sizing
        return planned.context

    def end_search(self, cell: int, answers: list[Answer] | Failure) -> list[Request]:
        """Returns the request for fidelity that has waited for the cell's size, if any."""
        del self.searches[cell]
        if isinstance(answers, Failure):
            return []
        if isinstance(self.contexts[cell], Context):  # it may be that of a later try
            self.contexts[cell] = answers[0].context
        return self.fidelity_requests([cell])

    def fidelity_requests(self, cells: Iterable[int]) -> list[Request]:
        if (request := self.for_fidelity) is None:
            return []
        return [replace(request, context=self.contexts[x], tag=(self, x)) for x in cells]

    def requests(self, cells: Iterable[int]) -> list[Request]:
        questions: Sequence[Question | None] = self.tokens.questions or [None]
        return [
            Request.of(self.contexts[x], question, self.decoding, seed=self.seed, tag=(self, x, i))
            for x in cells
            for i, question in enumerate(questions)
        ]

    def along_baseline(self, answers: list[Answer]) -> Request:
        """For the baseline's logits along what it wrote, or the text that it found likeliest."""
        totals = [x.likelihood.total for x in answers if x.likelihood is not None]
        question = self.tokens.questions[likeliest(totals) if totals else 0]
        if question.continuation is not None:
            ids = question.continuation[:-1]
        else:  # the last logits are those of the end token, if the answer came to one
            ids = answers[0].ids[: max(self.item.sample.max_new_tokens - 1, 0)]
        context, tag = self.contexts[BASELINE], (self, BASELINE)
        return Request(context, question.lead, given_answer=ids, seed=self.seed, tag=tag)

    def attending(self) -> Tokens:
        """The tokens whose attention is diagnosed: the question, or the text of a perplexity."""
        first = self.tokens.questions[0]
        if first.continuation is None or self.item.sample.choices:
            return first.lead
        return first.lead + Tokens.of(first.continuation[:-1], Span.TEXT)

    def add_answer(
        self, cell: int, choice: int, answer: Answer | Failure
    ) -> list[Answer] | Failure | None:
        """The cell's answers in their order, or its first failure; None until all have come."""
        own = self._answers.setdefault(cell, {})
        own[choice] = answer
        if len(own) < len(self.tokens.questions):
            return None
        in_order = [x for _, x in sorted(self._answers.pop(cell).items())]
        failure = next((x for x in in_order if isinstance(x, Failure)), None)
        return failure or [x for x in in_order if isinstance(x, Answer)]

    def add_columns(self, cell: int, columns: dict[str, Any]) -> list[Result]:
        self._columns[cell] = columns
        return [Result(self.item.sample, cell, columns), *self._with_measures(cell)]

    def add_measure(self, name: str, cell: int, measured: _Measured) -> list[Result]:
        self._measures.setdefault(cell, {})[name] = measured
        return self._with_measures(cell)

    def fail_measure(self, name: str, failure: Failure) -> list[Result]:
        """In every cell, as when the baseline has failed."""
        return [x for cell in self.item.cells for x in self.add_measure(name, cell, failure)]

    def _with_measures(self, cell: int) -> list[Result]:
        """The cell's result again, once its answer and all that is measured on it are known."""
        columns, measures = self._columns.get(cell), self._measures.get(cell, {}).values()
        wanted = self.item.fidelity + self.item.diagnostics
        if columns is None or not wanted or len(measures) < wanted:
            return []
        failure = next((x for x in measures if isinstance(x, Failure)), None)
        measured = dict(x for own in measures if isinstance(own, dict) for x in own.items())
        return [Result(self.item.sample, cell, columns | measured, failure)]

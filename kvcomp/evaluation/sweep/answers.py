"""A job's pending samples as one stream of requests to the engine, and its answers as results."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.diagnostics import diagnose
from kvcomp.engine.engine import Engine
from kvcomp.engine.position_span import check_position_span, closes_gaps
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.final_answer import ReplyReader
from kvcomp.evaluation.sweep.byte_fraction import Prober, Sizing
from kvcomp.evaluation.sweep.job_store import BASELINE, PendingSample, Result
from kvcomp.evaluation.sweep.measures import (
    choice_columns,
    diagnosis_columns,
    fidelity,
    likeliest,
    perplexity_columns,
    press_columns,
)
from kvcomp.evaluation.sweep.prompts import SamplePrompts, Tokenised, TokenizedSample, tokenised
from kvcomp.evaluation.sweep.spec import PressSpec, Setting
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.keys import digest
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.generation import only_as_given
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import Press, check_repeatable
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import TextEncoder

# ---- One question while its cells answer it: what has come back, and the results that it makes.

Measured = dict[str, Any] | Failure  # some columns of a row, or why it lacks them


@dataclass(eq=False)
class Question:
    """For fidelity, the baseline answers, then gives its logits along that answer, and then every
    cell gives its own. Each of these is asked for when the one before has come.
    """

    work: PendingSample
    asking: TokenizedSample
    contexts: dict[int, PlannedContext]  # by press, of those that are asked
    sizings: dict[int, Sizing]  # of the context that the press compressed, before any later turn
    results: dict[int, Result] = field(default_factory=dict)  # of the cells that have answered
    # By press, and then by the number of the choice: a cell's answer is all of these.
    parts: dict[int, dict[int, Answer | Failure]] = field(default_factory=dict)
    # For diagnostics, by press: the context that it answered on, or its failure.
    answered_on: dict[int, Context | Failure] = field(default_factory=dict)
    # For fidelity: what precedes the baseline's answer, and the baseline's logits along it.
    lead: Tokens | None = None
    baseline_logits: Tensor | None = None
    _measures: dict[int, dict[str, Measured]] = field(default_factory=dict)  # by press and name

    def add_part(
        self, press: int, number: int, answer: Answer | Failure
    ) -> list[Answer] | Failure | None:
        """The cell's answers in their order, or its first failure; None until all have come."""
        own = self.parts.setdefault(press, {})
        own[number] = answer
        if len(own) < max(1, len(self.asking.continuations)):
            return None
        in_order = [x for _, x in sorted(self.parts.pop(press).items())]
        failure = next((x for x in in_order if isinstance(x, Failure)), None)
        return failure or [x for x in in_order if isinstance(x, Answer)]

    def add_result(self, result: Result) -> list[Result]:
        self.results[result.press] = result
        return [result, *self._with_measures(result.press)]

    def add_measure(self, name: str, press: int, measured: Measured) -> list[Result]:
        self._measures.setdefault(press, {})[name] = measured
        return self._with_measures(press)

    def fail_measure(self, name: str, failure: Failure) -> list[Result]:
        """In every cell, as when the baseline has failed."""
        return [x for press in self.work.presses for x in self.add_measure(name, press, failure)]

    def _with_measures(self, press: int) -> list[Result]:
        """The cell's result again, once its answer and all that is measured on it are known."""
        result, measures = self.results.get(press), self._measures.get(press, {}).values()
        wanted = self.work.fidelity + self.work.diagnostics
        if result is None or not wanted or len(measures) < wanted:
            return []
        if failure := next((x for x in measures if isinstance(x, Failure)), None):
            return [replace(result, failure=failure)]
        columns = [x for own in measures if isinstance(own, dict) for x in own.items()]
        return [replace(result, measures=dict(columns))]


# ---- A job's pending questions as one stream of requests to the engine, and its answers as results.

log = logging.getLogger(__name__)


class _Tag(NamedTuple):
    question: Question
    press: int
    choice: int = 0


class Answerer:
    def __init__(
        self,
        pipe: KVPressPipeline,
        presses: Sequence[Press | None],
        specs: Sequence[PressSpec],
        setting: Setting,
    ) -> None:
        self._presses, self._specs, self._setting = presses, specs, setting
        self._parts, self._encoder = ModelParts.of(pipe.model), TextEncoder(pipe.tokenizer)
        self._processor, self._reader = pipe.processor, ReplyReader(pipe.tokenizer)
        self._unfinished = 0  # replies that ended in their reasoning
        self._marked = 0  # replies with special tokens that are no known marks of reasoning
        self._past_baseline = 0  # questions that only a press that re-rotates keys can reach
        self._decodings: dict[str, Decoding] = {}
        self._refused: list[Result] = []  # what failed before it could become a request
        self._fallen_short: set[int] = set()  # cells that left much of their bytes unused
        self._engine = Engine(
            self._parts,
            setting.model.backend,
            keep_going=True,
            cuda_graphs=setting.model.cuda_graphs,
        )
        self._prober = Prober(self._engine, self._prompts, presses, specs)

    def run(self, pending: Sequence[Sequence[PendingSample]]) -> Generator[Result, None, None]:
        """`pending` has the questions of each context. Results come as they end, in any order."""
        contexts = tokenised(pending, self._parts, self._encoder, self._processor, self._setting)
        with closing(contexts):
            yield from self._results(x for context in contexts for x in self._requests(*context))
        self._log_warnings()

    def _results(self, requests: Iterable[Request]) -> Iterator[Result]:
        setting = self._setting
        answers = self._engine.generate(requests, setting.batch_size, setting.memory_limit_bytes)
        for request, answer in answers:
            yield from self._take_refused()
            question, press, choice = request.tag
            if request.given_answer is None:
                results, following = self._on_answer(question, press, choice, answer)
            else:
                results, following = self._on_logits(question, press, request, answer)
            answers.ask_next(following)
            del request, answer, question, following  # they hold contexts
            yield from results
        yield from self._take_refused()

    def _log_warnings(self) -> None:
        if self._unfinished:
            log.warning(
                f"{self._unfinished} replies ended after some reasoning and before any answer, and "
                "are graded as empty: see the column `ended_in_reasoning`. Raise "
                "benchmark.max_new_tokens."
            )
        if self._marked:
            log.warning(
                f"{self._marked} replies hold special tokens within their text: see the column "
                "`reply`. Marks of reasoning can be named in the tokenizer's response_template."
            )
        if self._past_baseline:
            log.warning(
                f"{self._past_baseline} samples are longer than the model's limit, so the "
                "uncompressed baseline has no row for them."
            )
        for press in sorted(self._fallen_short):
            log.warning(
                f"{self._specs[press]} left over a tenth of its bytes unused on some contexts: see "
                "the column `measured_byte_fraction`."
            )

    def _take_refused(self) -> list[Result]:
        refused, self._refused = self._refused, []
        return refused

    # From questions to requests.

    def _requests(self, template: ChatTemplate, questions: list[Tokenised]) -> Iterator[Request]:
        """For the questions of one context."""
        needed = sorted({press for x in questions for press in x.work.needed})
        planned_for: Prompt | None = None
        said: list[tuple[str, str]] = []
        contexts: dict[int, PlannedContext] = {}
        sizings: dict[int, Sizing] = {}
        for item, asking, turns in questions:
            sample, history = item.sample, list(item.sample.history)
            if isinstance(asking, Failure):
                self._refused += [Result(sample, x, None, asking) for x in item.presses]
                continue
            refusals = {x: found for x in item.needed if (found := self._refusal(x, sample))}
            try:
                if asking.prompt is not planned_for or history[: len(said)] != said:
                    contexts, sizings = self._planned(template, asking.prompt, sample, needed)
                    planned_for, said = asking.prompt, []
                for turn in turns[len(said) :]:
                    contexts = {
                        press: replace(past, prompt=turn, past=past, chunk_size=None, review=None)
                        for press, past in contexts.items()
                    }
                said = history
                refusals = self._too_long(item, asking, contexts) | refusals
                asked = {x: contexts[x] for x in item.needed if x not in refusals}
                if BASELINE in refusals and any(map(closes_gaps, self._presses)):
                    del refusals[BASELINE]  # every job has it, whether or not it can stream
                    self._past_baseline += 1
                requests = list(self._requests_of(Question(item, asking, asked, sizings)))
            except Exception as error:
                refusals, requests = dict.fromkeys(item.presses, Failure.of(error)), []
            refused = (x for x in item.presses if x in refusals)
            self._refused += [Result(sample, x, None, refusals[x]) for x in refused]
            yield from requests

    def _too_long(
        self, item: PendingSample, asking: TokenizedSample, contexts: dict[int, PlannedContext]
    ) -> dict[int, Failure]:
        """By press. It is checked before the prefill, which such a question should not cost."""
        found = {}
        for press in item.needed:
            plan = contexts[press]
            try:
                for lengths in sorted(asking.lengths(item.sample), key=sum, reverse=True):
                    check_position_span(
                        self._parts, "The context", plan.position_span, *lengths, plan.press
                    )
            except ValueError as error:
                found[press] = Failure.of(error)
        if BASELINE in found and (item.fidelity or item.diagnostics):
            unmeasurable = ValueError(
                "Fidelity and diagnostics compare with the uncompressed model, and this sample is "
                "longer than its limit. Set fidelity=false and diagnostics=false."
            )
            return dict.fromkeys(item.needed, Failure.of(unmeasurable)) | found
        return found

    def _requests_of(self, question: Question) -> Iterator[Request]:
        sample, asking = question.work.sample, question.asking
        seed = self._seed(sample.id)
        for press, context in question.contexts.items():
            if asking.continuations:
                for number, x in enumerate(asking.continuations):
                    tag = _Tag(question, press, number)
                    yield Request(context, x.lead, continuation=x.ids, seed=seed, tag=tag)
            else:
                decoding = None if asking.question is None else self._decoding(sample)
                tag = _Tag(question, press)
                yield Request(context, asking.question, decoding, seed=seed, tag=tag)

    def _prompts(self, first: Sample) -> SamplePrompts:
        return SamplePrompts(self._parts, self._encoder, self._processor, first, self._setting)

    def _planned(
        self, template: ChatTemplate, prompt: Prompt, sample: Sample, needed: Sequence[int]
    ) -> tuple[dict[int, PlannedContext], dict[int, Sizing]]:
        """A context whose byte fraction is known to be out of reach has failed already."""
        tokens, contexts, streamed = len(prompt.tokens), {}, sample.streamed_chunk_size
        sized = [x for x in needed if self._specs[x].size_paths and not self._refusal(x, sample)]
        models = self._prober.models(sized, tokens)
        sizings = {x: Sizing(self._specs[x], tokens, self._prober.presses[x]) for x in needed}
        failures = {press: sizings[press].find_size(model) for press, model in models.items()}
        seed = self._seed(sample.context)
        for press, sizing in sizings.items():
            contexts[press] = PlannedContext(
                prompt,
                sizing.press,
                sizing.spec.bits,
                streamed or self._setting.prefill_chunk_size,
                template,
                seed,
                in_16_bits=sizing.spec.in_16_bits,
                review=sizing.review,
                scores_tokens=streamed is not None,
            )
            contexts[press].outcome = failures.get(press)
        return contexts, sizings

    def _refusal(self, number: int, sample: Sample) -> Failure | None:
        """Why a press cannot run in this setting, if it cannot."""
        press, setting = self._presses[number], self._setting
        try:
            if setting.prefill_chunk_size is not None:
                check_repeatable(press, "prefill_chunk_size")
            if sample.streamed_chunk_size is not None:
                check_repeatable(press, "a text that is streamed in chunks")
            if press and not setting.query_aware and (needy := press.having("needs_question")):
                name = type(needy).__name__
                raise ValueError(f"{name} needs to see the question. Set query_aware=true.")
        except ValueError as error:
            return Failure.of(error)
        return None

    def _decoding(self, sample: Sample) -> Decoding:
        key = digest([sample.max_new_tokens, dict(sample.generation)])
        if key not in self._decodings:
            tokenizer, processor = self._encoder.tokenizer, self._processor
            options = only_as_given(self._parts.root, sample.generation)
            self._decodings[key] = Decoding(
                self._parts, tokenizer, sample.max_new_tokens, options, processor
            )
        return self._decodings[key]

    def _seed(self, name: str) -> int:
        return int(digest([self._setting.seed, name]), 16)

    # From answers to results, and to the requests that follow from them.

    def _on_answer(
        self, question: Question, press: int, choice: int, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        if (answers := question.add_part(press, choice, answer)) is None:
            return [], []
        work, results, following = question.work, [], []
        if press in work.presses and isinstance(answers, Failure):
            results = [Result(work.sample, press, None, answers)]
        elif press in work.presses and isinstance(answers, list):
            columns = self._columns(question, answers) | question.sizings[press].columns()
            columns |= press_columns(question.sizings[press].press, answers)
            if question.sizings[press].falls_short:
                self._fallen_short.add(press)
            results = question.add_result(Result(work.sample, press, columns))
        if work.fidelity and press == BASELINE:
            if isinstance(answers, Failure):
                results += question.fail_measure("fidelity", answers)
            else:
                following = [self._along_baseline(question, answers)]
        if work.diagnostics:
            question.answered_on[press] = (
                answers if isinstance(answers, Failure) else answers[0].context
            )
            if len(question.answered_on) == len(question.contexts):
                results += self._diagnosed(question)
        return results, following

    def _along_baseline(self, question: Question, answers: list[Answer]) -> Request:
        """Its answer is what it wrote, or the text that it found likeliest."""
        if scored := question.asking.continuations:
            chosen = scored[likeliest([x.likelihood.total for x in answers if x.likelihood])]
            question.lead, ids = chosen.lead, chosen.ids[:-1]
        else:  # the last logits are those of the end token, if the answer came to one
            question.lead = question.asking.question
            ids = answers[0].ids[: max(question.work.sample.max_new_tokens - 1, 0)]
        return self._along(question, BASELINE, ids)

    def _along(self, question: Question, press: int, ids: Sequence[int] | None) -> Request:
        seed, tag = self._seed(question.work.sample.id), _Tag(question, press)
        context = question.contexts[press]
        return Request(context, question.lead, given_answer=ids, seed=seed, tag=tag)

    def _on_logits(
        self, question: Question, press: int, request: Request, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        if isinstance(answer, Failure):
            if press == BASELINE:
                return question.fail_measure("fidelity", answer), []
            return question.add_measure("fidelity", press, answer), []
        baseline = answer.logits if press == BASELINE else question.baseline_logits
        assert baseline is not None and answer.logits is not None
        try:
            measured = fidelity(baseline, answer.logits)
        except ValueError as error:
            return self._on_logits(question, press, request, Failure.of(error))
        following = []
        if press == BASELINE:
            question.baseline_logits = baseline
            others = [x for x in question.contexts if x != BASELINE]
            following = [self._along(question, x, request.given_answer) for x in others]
        return question.add_measure("fidelity", press, measured), following

    def _diagnosed(self, question: Question) -> list[Result]:
        """In one call for all the cells, once each has answered."""
        answered_on, question.answered_on = question.answered_on, {}
        if isinstance(whole := answered_on[BASELINE], Failure):
            return question.fail_measure("diagnostics", whole)
        contexts = {press: x for press, x in answered_on.items() if isinstance(x, Context)}
        tokens = question.asking.attending(question.work.sample)
        try:
            found = diagnose(self._engine.runtime, whole, list(contexts.values()), tokens)
        except Exception as error:
            return question.fail_measure("diagnostics", Failure.of(error))
        return [
            result
            for press, diagnosis in zip(contexts, found, strict=True)
            for result in question.add_measure("diagnostics", press, diagnosis_columns(diagnosis))
        ]

    def _columns(self, question: Question, answers: list[Answer]) -> dict[str, Any]:
        sample, context = question.work.sample, answers[0].context
        likelihoods = [x.likelihood for x in answers if x.likelihood is not None]
        if context.likelihood is not None:
            spans = context.prompt.tokens.spans
            virtual = int((spans == Span.EMBEDDING).sum())
            start_tokens = int((spans[virtual:] == Span.TEMPLATE).cumprod(0).sum())
            scored_bytes = self._streamed_bytes(sample, context, virtual)
            skipped = virtual + max(start_tokens - 1, 0)  # the first token has no score
            columns = perplexity_columns(context.likelihood, scored_bytes, skipped)
        elif sample.continuation is not None:
            columns = perplexity_columns(likelihoods[0], len(sample.continuation.encode()))
        elif sample.choices:
            columns = choice_columns(sample, likelihoods)
        else:
            columns = self._reply_columns(sample, question.asking, answers[0])
        return columns | {
            "context_tokens": context.length,
            "kept_fraction": context.kept_fraction,
            "cache_bytes": context.cache_bytes,
            "peak_cache_bytes": max(x.peak_cache_bytes for x in answers),
            "mean_cache_bytes": fmean(x.mean_cache_bytes for x in answers),
            "evicts_while_decoding": context.decoding_press is not None,
            "rounds_long_answer": bool(context.bits or context.answer_rounding)
            and max(len(x.ids) for x in answers) > max(context.length, TAIL_LIMIT),
        }

    def _streamed_bytes(self, sample: Sample, context: Context, virtual: int) -> int:
        """Nothing predicts the first token. It is the text's own, unless the tokenizer adds one."""
        first = context.prompt.tokens.cut(virtual, virtual + 1)
        unscored = self._encoder.decode(first.ids.tolist()) if first.spans[0] == Span.TEXT else ""
        return max(1, len(sample.context.encode()) - len(unscored.encode()))

    def _reply_columns(
        self, sample: Sample, asking: TokenizedSample, answer: Answer
    ) -> dict[str, Any]:
        stops = self._decoding(sample).stop_strings
        stop_strings = () if stops is None else stops.strings
        reply = self._reader.read(answer.ids, asking.prompt_end, stop_strings)
        self._unfinished += reply.ended_in_reasoning
        self._marked += reply.has_unknown_marks
        return {
            "prediction": reply.final_answer,
            **({} if reply.whole == reply.final_answer else {"reply": reply.whole}),
            **({"ended_in_reasoning": True} if reply.ended_in_reasoning else {}),
            "generated_tokens": len(answer.ids),
            "stop_reason": answer.stop_reason,
        }

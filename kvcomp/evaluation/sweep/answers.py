"""A job's pending questions as one stream of requests to the engine, and its answers as results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.byte_axis.probe import Prober
from kvcomp.evaluation.sweep.byte_axis.sizing import Sizing
from kvcomp.evaluation.sweep.fidelity import fidelity
from kvcomp.evaluation.sweep.final_answer import ReplyReader
from kvcomp.evaluation.sweep.identity import digest
from kvcomp.evaluation.sweep.plan import PressSpec, Setting
from kvcomp.evaluation.sweep.prompts import SamplePrompts
from kvcomp.evaluation.sweep.work import BASELINE, Result, Work
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press, check_repeatable
from kvcomp.prompt.encoder import TextEncoder

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Question:
    """One question while its cells answer it.

    For fidelity, the baseline answers, then gives its logits along that answer, and then every
    cell gives its own. Each of these is asked for when the one before has come.
    """

    work: Work
    tokens: Tokens
    prompt_end: str  # the template's text and the answer prefix, which a reply goes on from
    contexts: dict[int, PlannedContext]  # by press
    sizings: dict[int, Sizing]  # of the context that the press compressed, before any later turn
    results: dict[int, Result] = field(default_factory=dict)  # of the cells that have answered
    fidelities: dict[int, dict[str, float] | Failure] = field(default_factory=dict)
    baseline_logits: Tensor | None = None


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
        self._decodings: dict[str, Decoding] = {}
        self._refused: list[Result] = []  # what failed before it could become a request
        self._fallen_short: set[int] = set()  # cells that left much of their bytes unused
        self._engine = Engine(
            self._parts, setting.model["backend"], keep_going=True, cuda_graphs=setting.cuda_graphs
        )
        self._prober = Prober(self._engine, self._prompts, presses, specs)

    def run(self, pending: Iterable[Sequence[Work]]) -> Iterator[Result]:
        """`pending` has the questions of each context. Results come as they end, in any order."""
        setting, gigabytes = self._setting, self._setting.memory_limit_gb
        requests = (request for work in pending for request in self._requests(work))
        limit = None if gigabytes is None else int(gigabytes * 1e9)
        answers = self._engine.generate(requests, setting.batch_size, limit)
        for request, answer in answers:
            yield from self._take_refused()
            question, press = request.tag
            if request.given_answer is None:
                results, following = self._on_answer(question, press, answer)
            else:
                results, following = self._on_logits(question, press, request, answer)
            answers.ask_next(following)
            del request, answer, question, following  # they hold contexts
            yield from results
        yield from self._take_refused()
        if self._unfinished:
            log.warning(
                f"{self._unfinished} replies ended after some reasoning and before any answer, and "
                "are graded as empty. Raise benchmark.max_new_tokens, or drop a stop string that "
                "the reasoning, or the line break after it, holds."
            )
        if self._marked:
            log.warning(
                f"{self._marked} replies hold special tokens within their text: see the column "
                "`reply`. If those set off reasoning, it has been graded as part of the answer."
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

    def _requests(self, work: Sequence[Work]) -> Iterator[Request]:
        """The questions of one context. Earlier turns come first, as later ones go on from them."""
        first, needed = work[0].sample, sorted({x for item in work for x in item.needed})
        prompts = self._prompts(first)
        said: list[tuple[str, str]] | None = None
        contexts: dict[int, PlannedContext] = {}
        sizings: dict[int, Sizing] = {}
        for item in sorted(work, key=lambda item: len(item.sample.history)):
            history = list(item.sample.history)
            try:
                if said is None or history[: len(said)] != said:
                    (contexts, sizings), said = self._planned(prompts, needed), []
                for question, reply in history[len(said) :]:
                    turn = prompts.turn(question, reply, is_first=not said)
                    contexts = {
                        press: replace(past, prompt=turn, past=past, chunk_size=None, review=None)
                        for press, past in contexts.items()
                    }
                    said.append((question, reply))
                tokens, decoding = prompts.question(item.sample), self._decoding(item.sample)
                prompts.check_length(item.sample, contexts[needed[0]].length, tokens)
                asked = _Question(item, tokens, prompts.end(item.sample), contexts, sizings)
            except Exception as error:
                self._refused += [
                    Result(item.sample, x, None, Failure.of(error)) for x in item.presses
                ]
                continue
            seed = self._seed(item.sample.id)
            for press in item.needed:
                if (refusal := self._refusal(press)) is None:
                    yield Request(contexts[press], tokens, decoding, seed=seed, tag=(asked, press))
                elif press in item.presses:
                    self._refused.append(Result(item.sample, press, None, refusal))

    def _prompts(self, first: Sample) -> SamplePrompts:
        return SamplePrompts(self._parts, self._encoder, self._processor, first, self._setting)

    def _planned(
        self, prompts: SamplePrompts, needed: Sequence[int]
    ) -> tuple[dict[int, PlannedContext], dict[int, Sizing]]:
        """A context whose byte fraction is known to be out of reach has failed already."""
        tokens, contexts = len(prompts.context.tokens), {}
        sized = [x for x in needed if self._specs[x].size_options and not self._refusal(x)]
        models = self._prober.models(sized, tokens)
        sizings = {x: Sizing(self._specs[x], tokens, self._prober.presses[x]) for x in needed}
        failures = {press: sizings[press].find_size(model) for press, model in models.items()}
        for press, sizing in sizings.items():
            contexts[press] = PlannedContext(
                prompts.context,
                sizing.press,
                sizing.spec.bits,
                self._setting.prefill_chunk_size,
                prompts.template,
                self._seed(prompts.text),
                in_16_bits=sizing.spec.in_16_bits,
                review=sizing.review,
            )
            contexts[press].outcome = failures.get(press)
        return contexts, sizings

    def _refusal(self, number: int) -> Failure | None:
        """Why a press cannot run in this setting, if it cannot."""
        press, setting = self._presses[number], self._setting
        try:
            if setting.prefill_chunk_size is not None:
                check_repeatable(press, "prefill_chunk_size")
            if press and not setting.query_aware and (needy := press.having("needs_question")):
                name = type(needy).__name__
                raise ValueError(f"{name} needs to see the question. Set query_aware=true.")
        except ValueError as error:
            return Failure.of(error)
        return None

    def _decoding(self, sample: Sample) -> Decoding:
        key = digest([sample.max_new_tokens, dict(sample.generation)])
        if key not in self._decodings:
            self._decodings[key] = Decoding(
                self._parts, self._encoder.tokenizer, sample.max_new_tokens, sample.generation
            )
        return self._decodings[key]

    def _seed(self, name: str) -> int:
        return int(digest([self._setting.seed, name]), 16)

    # From answers to results, and to the requests that follow from them.

    def _on_answer(
        self, question: _Question, press: int, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        work, results, following = question.work, [], []
        if press in work.presses and isinstance(answer, Failure):
            results = [Result(work.sample, press, None, answer)]
        elif press in work.presses and isinstance(answer, Answer):
            columns = self._columns(question, answer) | question.sizings[press].columns()
            if question.sizings[press].falls_short:
                self._fallen_short.add(press)
            question.results[press] = Result(work.sample, press, columns)
            results = [question.results[press], *_with_fidelity(question, press)]
        if work.fidelity and press == BASELINE:
            if isinstance(answer, Failure):
                results += _without_baseline(question, answer)
            else:  # the last logits are those of the end token, if the answer came to one
                ids = answer.ids[: max(work.sample.max_new_tokens - 1, 0)]
                following = [self._along(question, BASELINE, ids)]
        return results, following

    def _on_logits(
        self, question: _Question, press: int, request: Request, answer: Answer | Failure
    ) -> tuple[list[Result], list[Request]]:
        if isinstance(answer, Failure):
            if press == BASELINE:
                return _without_baseline(question, answer), []
            question.fidelities[press] = answer
            return _with_fidelity(question, press), []
        baseline = answer.logits if press == BASELINE else question.baseline_logits
        assert baseline is not None and answer.logits is not None
        try:
            question.fidelities[press] = fidelity(baseline, answer.logits)
        except ValueError as error:
            return self._on_logits(question, press, request, Failure.of(error))
        following = []
        if press == BASELINE:
            question.baseline_logits = baseline
            others = [x for x in question.work.presses if x != BASELINE and not self._refusal(x)]
            following = [self._along(question, x, request.given_answer) for x in others]
        return _with_fidelity(question, press), following

    def _along(self, question: _Question, press: int, ids: Sequence[int] | None) -> Request:
        seed, context = self._seed(question.work.sample.id), question.contexts[press]
        return Request(context, question.tokens, given_answer=ids, seed=seed, tag=(question, press))

    def _columns(self, question: _Question, answer: Answer) -> dict[str, Any]:
        context, stops = answer.context, self._decoding(question.work.sample).stop_strings
        stop_strings = () if stops is None else stops.stop_strings
        reply = self._reader.read(answer.ids, question.prompt_end, stop_strings)
        self._unfinished += reply.ended_in_reasoning
        self._marked += reply.has_unknown_marks
        return {
            "prediction": reply.final_answer,
            **({} if reply.whole == reply.final_answer else {"reply": reply.whole}),
            "generated_tokens": len(answer.ids),
            "stop_reason": answer.stop_reason,
            "context_tokens": context.length,
            "kept_fraction": context.kept_fraction,
            "cache_bytes": context.cache_bytes,
            "peak_cache_bytes": answer.peak_cache_bytes,
            "mean_cache_bytes": answer.mean_cache_bytes,
            "evicts_while_decoding": context.decoding_press is not None,
        }


def _with_fidelity(question: _Question, press: int) -> list[Result]:
    """The cell's result again, once both its answer and its fidelity are known."""
    result, measured = question.results.get(press), question.fidelities.get(press)
    if result is None or measured is None:
        return []
    if isinstance(measured, Failure):
        return [replace(result, failure=measured)]
    return [replace(result, fidelity=measured)]


def _without_baseline(question: _Question, failure: Failure) -> list[Result]:
    question.fidelities = dict.fromkeys(question.work.presses, failure)
    return [x for press in question.work.presses for x in _with_fidelity(question, press)]

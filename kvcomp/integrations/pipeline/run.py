"""One call of the pipeline: its inputs go to the engine as requests, and come back in order."""

import logging
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any
from weakref import WeakValueDictionary

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import lock_of
from kvcomp.engine.sampling import Decoding
from kvcomp.integrations.adapter.attachment import backend_in_force, check_no_press_is_on
from kvcomp.integrations.pipeline import selectors, stock_generate
from kvcomp.integrations.pipeline.inputs import GivenContext, Item, given_selector, read_context
from kvcomp.integrations.pipeline.options import Options
from kvcomp.integrations.pipeline.stock_generate import Completion, Completions
from kvcomp.model import generation
from kvcomp.prompt.builder import PromptBuilder
from kvcomp.prompt.questions import Question

log = logging.getLogger(__name__)

_CALLERS_OWN = ("logits_processor", "stopping_criteria")


@dataclass(eq=False)
class Answered:
    item: Item
    completions: list[Completions] = field(default_factory=list)  # for each question
    context: Context | None = None
    missing: int = 0  # requests that have not ended


class Run:
    def __init__(self, builder: PromptBuilder, options: Options) -> None:
        self.builder, self.options, parts = builder, options, builder.parts
        self.lock = lock_of(parts)
        with self.lock:  # another thread's step hides the model's own back end
            check_no_press_is_on(parts)
            backend = options.backend or backend_in_force(parts)
            self.engine = Engine(parts, backend, cuda_graphs=options.cuda_graphs)
        self._generation = {k: x for k, x in options.generation.items() if k != "streamer"}
        if options._only_as_given:
            self._generation = generation.only_as_given(parts.root, self._generation)
        self._sequences = generation.sequences_per_question(parts.root, self._generation)
        self._has_callers_own = any(self._generation.get(name) for name in _CALLERS_OWN)
        self._under_selector = WeakValueDictionary[Context, Context]()  # while a request needs it
        self._stock_mode: str | None = None  # both are set by `prepare_decoding`
        self._decoding: Decoding | None = None

    def read(self, given: Any, asking: bool, number: int | None) -> GivenContext:
        """Hold the `lock` until its questions are tokenised: a tokenizer serves one thread."""
        self.options.check_not_cancelled()
        identity = self.engine.runtime.model_identity
        return read_context(given, self.builder, self.options, identity, asking, number)

    def prepare_decoding(self) -> None:
        """Work out how answers are written, unless that has been done. It waits for the `lock`.

        Before Python 3.12, a `cached_property` has a lock of its own, and the two would deadlock.
        """
        if self._stock_mode or self._decoding:
            return
        parts, template = self.builder.parts, self.builder.template
        with self.lock:
            settings = generation.settings_for(parts.root, template, self._generation)
            self._stock_mode = generation.needs_stock_loop(parts.root, settings)
            count = self.options.max_new_tokens
            if self._stock_mode is None or not count:
                options = self._generation if count else {}
                self._decoding = Decoding(
                    parts, template.tokenizer, count, options, template.processor
                )

    def answers_of(self, item: Item) -> int:
        return len(item.questions) * self._sequences

    def answer(
        self, items: Iterable[Item], batch_size: int | None, keep_contexts: bool = False
    ) -> Iterator[Answered]:
        """`batch_size` counts items. Contexts are freed once answered, unless they are kept."""
        if self._has_callers_own:  # it may keep a state, and follow one sequence at a time
            if batch_size not in (None, 1):
                warnings.warn(
                    "`batch_size` has no effect with a logits_processor or stopping_criteria of "
                    "your own: contexts are answered one after another.",
                    stacklevel=1,
                )
            batch_size = 1
        if batch_size == 1:
            for item in items:
                yield from self._together([item], None, keep_contexts)
            return
        max_rows = None
        if batch_size is not None:
            stream = iter(items)  # whose first item stands for the others
            known = list(stream if isinstance(items, Sequence) else islice(stream, 1))
            items = chain(known, stream)
            max_rows = batch_size * max([1, *map(self.answers_of, known)])
        yield from self._together(items, max_rows, keep_contexts)

    def score(self, items: Sequence[Item], batch_size: int | None) -> list[list[float]]:
        """For each item, the log-likelihood of each of its continuations."""
        found = [[0.0] * len(item.questions) for item in items]
        max_rows = None if batch_size is None else batch_size * max([1, *map(len, found)])
        asking = partial(Request.of, cancel=self.options.cancel)
        requests = (
            asking(context, question, decoding_press=item.decoding_press, tag=(own, index))
            for item, own in zip(items, found, strict=True)
            for context, questions in self._contexts(item)
            for index, question in enumerate(questions)
        )
        for request, answer in self.engine.generate_shared(requests, max_rows):
            assert answer.likelihood is not None
            own, index = request.tag
            own[index] = answer.likelihood.total
            del request, answer  # they hold a context
        return found

    def _together(
        self, items: Iterable[Item], max_rows: int | None, keep_contexts: bool
    ) -> Iterator[Answered]:
        open_items = deque[Answered]()

        def requests() -> Iterator[Request]:
            for item in items:
                own = self._requests(answered := Answered(item))
                answered.missing = len(own)
                open_items.append(answered)
                own.reverse()
                while own:  # so that a context lives no longer than its requests
                    yield own.pop()

        # In a shared batch, the caller's own functions might see a step twice, if another's fails.
        generate = self.engine.generate if self._has_callers_own else self.engine.generate_shared
        for request, answer in generate(requests(), max_rows):
            assert isinstance(answer, Answer)
            answered, number, asked = request.tag
            if request.decoding is not None:
                question, sequence = divmod(number, self._sequences)
                answered.completions[question][sequence] = Completion(
                    answer.ids, answer.stop_reason
                )
            elif asked:
                with self.lock:
                    answered.completions[number : number + len(asked)] = stock_generate.answer(
                        self.builder.parts, self.builder.template, answer.context, asked,
                        self.options,
                    )  # fmt: skip
            answered.context = answer.context if keep_contexts else None
            answered.missing -= 1
            del request, answer
            while open_items and not open_items[0].missing:
                yield open_items.popleft()

    def _requests(self, answered: Answered) -> list[Request]:
        """A request's tag has its item, its place there, and any questions for `generate`."""
        item, options, requests = answered.item, self.options, []
        unanswered = Completion([], "max_new_tokens")
        answered.completions = [[unanswered] * self._sequences for _ in item.questions]
        by_stock_loop, first = self._needs_stock_loop(item), 0
        compressing = partial(Request, cancel=options.cancel)
        for context, questions in self._contexts(item):
            if by_stock_loop and questions and self._stock_mode == generation.ASSISTED:
                numbered = enumerate(questions, first)  # that loop takes one row at a time
                requests += [compressing(context, tag=(answered, i, [x.lead])) for i, x in numbered]
            elif by_stock_loop or not questions:
                leads = [question.lead for question in questions]
                requests.append(compressing(context, tag=(answered, first, leads)))
            else:
                assert self._decoding is not None
                repeated = [question for question in questions for _ in range(self._sequences)]
                requests += [
                    Request.of(
                        context,
                        question,
                        self._decoding,
                        decoding_press=item.decoding_press,
                        seed=self._decoding.new_seed(),
                        streamer=options.generation.get("streamer"),
                        tag=(answered, number, None),
                        cancel=options.cancel,
                    )
                    for number, question in enumerate(repeated, first * self._sequences)
                ]
            first += len(questions)
        return requests

    def _contexts(self, item: Item) -> Iterator[tuple[Context | PlannedContext, list[Question]]]:
        """A compressed context is indexed only now, when the engine has room for its requests."""
        for context, questions in item.contexts():
            if isinstance(context, Context) and (press := given_selector(context, item.options)):
                if (own := self._under_selector.get(context)) is None:
                    runtime, halved = self.engine.runtime, item.options._in_16_bits
                    with runtime.using_model():
                        runtime.prepare(press)
                        own = selectors.asked_under(context, press, runtime.parts, halved)
                context = self._under_selector.setdefault(context, own)
            yield context, questions

    def _needs_stock_loop(self, item: Item) -> bool:
        if not item.questions:
            return False
        self.prepare_decoding()
        reason = self._stock_mode
        if reason is None and self._has_callers_own and self.answers_of(item) > 1:
            reason = "a logits processor or stopping criterion that expects a fixed batch"
        if reason is None or self.options.max_new_tokens == 0:
            return False
        log.info(f"The stock `generate` answers one context at a time, for {reason}.")
        return True

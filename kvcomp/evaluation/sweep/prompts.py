"""The tokens of a benchmark's contexts, of their questions and of their earlier turns."""

import copy
import logging
import warnings
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import PROMPT_DATE, Sample
from kvcomp.evaluation.sweep.job_store import PendingSample, seen_question
from kvcomp.evaluation.sweep.spec import Setting
from kvcomp.model.adapters import adds_virtual_tokens, peft_wrappers
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.questions import (
    Continuation,
    check_question,
    split_off_continuation,
    with_last_space_pending,
    with_last_token_held_back,
    with_question,
    with_question_seen,
)

# ---- The tokens of a benchmark's contexts, of their questions and of their earlier turns.

log = logging.getLogger(__name__)

_CONTEXTS_AHEAD = 32  # the engine reads several at once. 32 of 128k tokens take 38 MB


@dataclass(frozen=True, eq=False)
class TokenizedSample:
    """How one sample is put to the model. A streamed text has only the prompt."""

    prompt: Prompt  # what is compressed. Samples that share a prefill have the same object
    question: Tokens | None = None  # if the model writes an answer
    prompt_end: str = ""  # the template's text and the answer prefix, which a reply goes on from
    continuations: tuple[Continuation, ...] = ()  # if texts are scored instead

    def lengths(self, sample: Sample) -> list[tuple[int, int]]:
        """For each request: the tokens of its question, and the most that follow them."""
        if self.question is not None:
            return [(len(self.question), sample.max_new_tokens)]
        return [(len(x.lead), len(x.ids) - 1) for x in self.continuations] or [(0, 0)]

    def attending(self, sample: Sample) -> Tokens:
        """The tokens whose attention is diagnosed: the question, or the text of a perplexity."""
        if self.question is not None:
            return self.question
        first = self.continuations[0]
        return first.lead if sample.choices else first.lead + Tokens.of(first.ids[:-1], Span.TEXT)


class SamplePrompts:
    """For the samples that share a prefill with `first`."""

    def __init__(
        self,
        parts: ModelParts,
        encoder: TextEncoder,
        processor: Any,
        first: Sample,
        setting: Setting,
    ) -> None:
        framing = prompt_arguments(first, setting)
        self.template = ChatTemplate(
            encoder.tokenizer,
            processor,
            framing["enable_thinking"],
            framing["use_chat_template"],
            now=PROMPT_DATE,
            variables=setting.model.chat_template_kwargs,
        )
        self.template.check_variables()
        if self.template.enable_thinking and not self.template.can_think:
            warnings.warn(
                "model.enable_thinking has no effect without a chat template that has this switch.",
                stacklevel=1,
            )
        self._builder = PromptBuilder(parts, self.template, encoder, escape=True)
        self.text, self._seen = first.context, seen_question(first, setting.query_aware)
        self._first = first
        self._scored_after: list[Prompt] = []  # such as the context without its last token

    @property
    def context(self) -> Prompt:
        return self._split[0]

    @cached_property
    def _unasked(self) -> Prompt:
        context, tools = prompt_context(self._first), self._first.tools
        return self._builder.context(context, None, "The context", None, tools)

    @cached_property
    def _split(self) -> tuple[Prompt, Tokens]:
        """What the press sees, and any end of a question that it sees that is left to feed."""
        prompt = self._unasked
        if self._seen is None:
            return prompt, Tokens.of([], Span.TEXT)
        asked = self._builder.question(self._seen, "", prompt, "The question")
        prompt, rest = with_question(prompt, asked)
        return prompt, rest.cut(0, int((rest.spans == Span.QUESTION).sum()))

    def asking(self, sample: Sample) -> TokenizedSample:
        self._check_leaves_room_to_reason(sample)
        if sample.streamed_chunk_size is not None:
            if len(self.context.tokens) < 2:
                raise ValueError("A streamed text needs two tokens: the first is not scored.")
            return TokenizedSample(self.context)
        if sample.continuation is not None:
            return self._scoring(sample, [sample.continuation])
        if sample.choices:
            end = self.template.before_answer() + sample.answer_prefix
            follows_template = end and not sample.answer_prefix
            before = "" if follows_template else (self.text[-1:] + sample.question + end)[-1:]
            return self._scoring(sample, [_spaced(before, x) for x in sample.choices])
        question = self.question(sample)
        end = self._builder.encoder.tokenizer.decode(question.after_users_text())
        return TokenizedSample(self.context, question, end)

    def _check_leaves_room_to_reason(self, sample: Sample) -> None:
        """Or the rows of a model that never reasoned would be labelled as those of one that did."""
        template, prefix = self.template, sample.answer_prefix
        if not (template.enable_thinking and template.can_think):
            return
        if sample.choices or (prefix and not template.reasoning.is_written_in(prefix)):
            given = "choices are scored" if sample.choices else f"the answer begins with {prefix!r}"
            raise ValueError(
                f"model.enable_thinking is on, but {given}, which leaves no place for reasoning. "
                "Turn it off, or ask questions that have no answer prefix and no choices."
            )

    def question(self, sample: Sample) -> Tokens:
        return self._asking(sample.question, sample.answer_prefix, is_first=not sample.history)

    def _scoring(self, sample: Sample, texts: list[str]) -> TokenizedSample:
        question = sample.question, sample.answer_prefix
        if sample.history:
            prompt = self.context
            whole = [self._asking(*question, False, x) for x in texts]
        else:  # a question is tokenised with each text, even if the press is to see it
            prompt = self._unasked
            if not any(question):
                prompt = with_last_space_pending(prompt, self._builder.encoder)
            whole = [self._builder.question(*question, prompt, "The question", x) for x in texts]
        own = [split_off_continuation(tokens, "The text") for tokens in whole]
        if sample.history:
            if not all(len(x.lead) for x in own):
                raise ValueError("After earlier turns, a text to score needs a question before it.")
        elif self._seen is not None:
            prompt, own = with_question_seen(prompt, own)
        prompt, own = with_last_token_held_back(prompt, own)
        return TokenizedSample(self._shared(prompt), continuations=tuple(own))

    def _shared(self, prompt: Prompt) -> Prompt:
        """The same object for the same tokens, so that their samples share a prefill."""
        for known in (self.context, *self._scored_after):
            if known.tokens.ids.equal(prompt.tokens.ids):
                return known
        self._scored_after.append(prompt)
        return prompt

    def turn(self, question: str, reply: str, is_first: bool) -> Prompt:
        closing = self._builder.next_turn(self.context)
        return replace(closing, tokens=self._asking(question, reply, is_first) + closing.tokens)

    def _asking(
        self, question: str, answer_prefix: str, is_first: bool, continuation: str = ""
    ) -> Tokens:
        context, left = self._split
        after = context if is_first else self._builder.next_turn(context)
        rest = answer_prefix, after, "The question", continuation
        if is_first and self._seen is not None:
            tokens = left + self._builder.question("", *rest)
        else:
            tokens = self._builder.question(question, *rest)
        check_question(tokens, "The question")
        return tokens


class Tokenised(NamedTuple):
    """A pending question. Nothing in it needs the tokenizer that made it."""

    work: PendingSample
    asking: TokenizedSample | Failure
    turns: list[Prompt]  # one for each of its sample's earlier turns


def tokenised(
    pending: Sequence[Sequence[PendingSample]],
    parts: ModelParts,
    encoder: TextEncoder,
    processor: Any,
    setting: Setting,
) -> Generator[tuple[ChatTemplate, list[Tokenised]], None, None]:
    """Each context's template and questions, in order. Close it to stop the work on later ones.

    Another thread tokenises the next contexts while the caller works on this one.
    """
    own_encoder = _for_another_thread(encoder, parts) if len(pending) > 1 else None

    def tokenise(work: Sequence[PendingSample]) -> tuple[ChatTemplate, list[Tokenised]]:
        prompts = SamplePrompts(parts, own_encoder or encoder, processor, work[0].sample, setting)
        # Presses encode text through the template, on the caller's thread.
        return replace(prompts.template, tokenizer=encoder.tokenizer), _questions(prompts, work)

    if own_encoder is None:
        yield from map(tokenise, pending)
        return
    worker = ThreadPoolExecutor(1, "kvcomp-tokenise")
    ahead = deque[Future[tuple[ChatTemplate, list[Tokenised]]]]()
    try:
        for work in pending:
            ahead.append(worker.submit(tokenise, work))
            if len(ahead) > _CONTEXTS_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)


def _for_another_thread(encoder: TextEncoder, parts: ModelParts) -> TextEncoder | None:
    """With a copy of the tokenizer, as each call of one sets its options for all its users."""
    if any(map(adds_virtual_tokens, peft_wrappers(parts))):
        log.info("The model waits while contexts are tokenised, as it makes their virtual tokens.")
        return None
    try:
        return TextEncoder(copy.deepcopy(encoder.tokenizer))
    except Exception as error:  # such as one with a part that is written in Python
        log.warning(
            f"The model waits while contexts are tokenised: the tokenizer cannot be copied. {error}"
        )
        return None


def _questions(prompts: SamplePrompts, work: Sequence[PendingSample]) -> list[Tokenised]:
    """Earlier turns come first, as later ones go on from them."""
    turn, found = cache(prompts.turn), []
    for item in sorted(work, key=lambda item: len(item.sample.history)):
        try:
            asking, history = prompts.asking(item.sample), enumerate(item.sample.history)
            turns = [turn(question, reply, is_first=i == 0) for i, (question, reply) in history]
            found.append(Tokenised(item, asking, turns))
        except Exception as error:
            found.append(Tokenised(item, Failure.of(error), []))
    return found


def _spaced(before: str, choice: str) -> str:
    """A choice follows "Answer:" after a space, and a chat template's own token directly."""
    is_apart = not before or before.isspace() or choice[0].isspace()
    return choice if is_apart else f" {choice}"


# ---- The questions that a job has yet to ask, and which of them share a prefill.


def prompt_context(sample: Sample) -> Any:
    """As the pipeline takes it: a text, or chat messages."""
    if not sample.messages:
        return sample.context
    last = [{"role": "user", "content": sample.context}] if sample.context else []
    return [*sample.messages, *last]


def prompt_arguments(sample: Sample, setting: Setting) -> dict[str, Any]:
    """The pipeline's arguments that every call about this sample takes."""
    return {
        "use_chat_template": sample.use_chat_template and setting.model.use_chat_template,
        "enable_thinking": setting.model.enable_thinking,
        "backend": setting.model.backend,
        "cuda_graphs": setting.model.cuda_graphs,
    }

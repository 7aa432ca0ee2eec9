"""Which of a benchmark's samples share a prefill, and the tokens of each."""

import copy
import logging
import warnings
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import PROMPT_DATE, Sample
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.keys import digest
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import adds_virtual_tokens, peft_wrappers
from kvcomp.model.tokens import Role, Tokens
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.questions import Question, tokenize_question
from kvcomp.prompt.turns import cut_into_turns

log = logging.getLogger(__name__)

_CONTEXTS_AHEAD = 32  # the engine reads several at once. 32 of 128k tokens take 38 MB


@dataclass(frozen=True, eq=False)
class TokenizedSample:
    """How one sample is put to the model. Nothing in it needs the tokenizer that made it."""

    prompt: Prompt  # what is compressed. Samples that share a prefill have the same object
    turns: list[Prompt]  # one for each of its earlier turns
    questions: list[Question]  # one to answer, or one for each text to score; none if it streams
    prompt_end: str = ""  # the template's text and the answer prefix, which a reply goes on from
    parts: Sequence[Prompt] = ()  # of the prompt, if a press is to run after each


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
        self.template = ChatTemplate(
            encoder.tokenizer,
            processor,
            setting.model.enable_thinking,
            first.use_chat_template and setting.model.use_chat_template,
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
        self._first, self._query_aware = first, setting.query_aware
        self._turn_by_turn = setting.turn_by_turn
        self._cuts: dict[Prompt, tuple[Prompt, list[Prompt], Tokens]] = {}
        self._prompts: list[Prompt] = []  # the context, and such as it without its last token
        self._turns: dict[tuple[str, str, bool], tuple[Prompt, Prompt]] = {}

    def tokenize(self, sample: Sample) -> TokenizedSample:
        self._check_leaves_room_to_reason(sample)
        if sample.streamed_chunk_size is not None:
            if len(self._context.tokens) < 2:
                raise ValueError("A streamed text needs two tokens: the first is not scored.")
            return TokenizedSample(self._context, [], [])
        texts, is_first = self._texts_to_score(sample), not sample.history
        prompt, questions = self.ask(sample.question, sample.answer_prefix, texts, is_first)
        earlier = [self._turn(*said, is_first=i == 0) for i, said in enumerate(sample.history)]
        if earlier:
            prompt, _ = earlier[0]
        ids = [] if texts else questions[0].lead.after_users_text()
        prompt_end = self._builder.encoder.tokenizer.decode(ids)
        tokens = TokenizedSample(prompt, [turn for _, turn in earlier], questions, prompt_end)
        return self._in_turns(tokens) if self._turn_by_turn and sample.messages else tokens

    def _in_turns(self, tokens: TokenizedSample) -> TokenizedSample:
        """As in a chat, what follows the last reply is read with the question, and whole."""
        if tokens.prompt not in self._cuts:
            self._cuts[tokens.prompt] = _cut_after_last_reply(self._builder, tokens.prompt)
        prompt, parts, rest = self._cuts[tokens.prompt]
        if tokens.turns:
            first, *later = tokens.turns
            tokens = replace(tokens, turns=[replace(first, tokens=rest + first.tokens), *later])
        else:
            asked = [replace(x, lead=rest + x.lead) for x in tokens.questions]
            tokens = replace(tokens, questions=asked)
        return replace(tokens, prompt=prompt, parts=parts)

    def ask(
        self,
        question: str,
        answer_prefix: str = "",
        continuations: Sequence[str] | None = None,
        is_first: bool = True,
    ) -> tuple[Prompt, list[Question]]:
        """As `tokenize_question`. Only the first question of a conversation is ever compressed."""
        builder, asked = self._builder, (question, answer_prefix, continuations)
        if not is_first:
            after, name = builder.next_turn(self._context), "A context with earlier turns"
            return tokenize_question(builder, after, *asked, is_compressed=True, context_name=name)
        is_joined = question and answer_prefix and not self.template.before_reply()
        if self._query_aware and is_joined and continuations is None:
            # No template parts the two, and the prefix must not change what the press sees.
            prompt, [rest] = self.ask(question)
            prefix = builder.question("", answer_prefix, prompt, "The question")
            return prompt, [Question(rest.lead + prefix)]
        prompt, questions = tokenize_question(
            builder, self._context, *asked, query_aware=self._query_aware
        )
        return self._shared(prompt), questions

    @cached_property
    def _context(self) -> Prompt:
        context, tools = prompt_context(self._first), self._first.tools
        return self._builder.context(context, None, "The context", None, tools)

    def _shared(self, prompt: Prompt) -> Prompt:
        """The same object for the same tokens, so that their samples share a prefill."""
        for known in self._prompts:
            if known is prompt or known.tokens.ids.equal(prompt.tokens.ids):
                return known
        self._prompts.append(prompt)
        return prompt

    def _turn(self, question: str, reply: str, is_first: bool) -> tuple[Prompt, Prompt]:
        """The prompt that a turn follows, and that turn up to where the next question starts."""
        if (key := (question, reply, is_first)) not in self._turns:
            prompt, [said] = self.ask(question, reply, is_first=is_first)
            closing = self._builder.next_turn(self._context)
            self._turns[key] = prompt, replace(closing, tokens=said.lead + closing.tokens)
        return self._turns[key]

    def _texts_to_score(self, sample: Sample) -> list[str] | None:
        if not sample.choices:
            return None if sample.continuation is None else [sample.continuation]
        end = self.template.before_answer() + sample.answer_prefix
        follows_template = end and not sample.answer_prefix
        text = self._first.context[-1:] + sample.question + end
        return [_spaced("" if follows_template else text[-1:], x) for x in sample.choices]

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


def _cut_after_last_reply(
    builder: PromptBuilder, prompt: Prompt
) -> tuple[Prompt, list[Prompt], Tokens]:
    """The prompt through its last reply, its parts, and the rest, such as a tool's result."""
    tokens, parts = prompt.tokens, cut_into_turns(builder, prompt)
    last = parts[-1].tokens
    if len(parts) == 1 or (last.roles == Role.ASSISTANT).any():
        return prompt, parts, tokens.cut(0, 0)
    return replace(prompt, tokens=tokens.cut(0, len(tokens) - len(last))), parts[:-1], last


def _spaced(before: str, choice: str) -> str:
    """A choice follows "Answer:" after a space, and a chat template's own token directly."""
    is_apart = not before or before.isspace() or choice[0].isspace()
    return choice if is_apart else f" {choice}"


# A context's template, and for each of its samples the tokens, or why it has none.
TokenizedContext = tuple[ChatTemplate, list[TokenizedSample | Failure]]


def tokenize_ahead(
    contexts: Sequence[Sequence[Sample]],
    parts: ModelParts,
    encoder: TextEncoder,
    processor: Any,
    setting: Setting,
) -> Generator[TokenizedContext, None, None]:
    """Another thread tokenises the next contexts while the caller works on this one.

    Close the generator to stop that work.
    """
    own_encoder = _for_another_thread(encoder, parts) if len(contexts) > 1 else None

    def tokenize(samples: Sequence[Sample]) -> TokenizedContext:
        prompts = SamplePrompts(parts, own_encoder or encoder, processor, samples[0], setting)
        found: list[TokenizedSample | Failure] = []
        for sample in samples:
            try:
                found.append(prompts.tokenize(sample))
            except Exception as error:
                found.append(Failure.of(error))
        # Presses encode text through the template, on the caller's thread.
        return replace(prompts.template, tokenizer=encoder.tokenizer), found

    if own_encoder is None:
        yield from map(tokenize, contexts)
        return
    worker, ahead = ThreadPoolExecutor(1, "kvcomp-tokenise"), deque[Future[TokenizedContext]]()
    try:
        for samples in contexts:
            ahead.append(worker.submit(tokenize, samples))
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


# What is known of a sample's prompt before it is tokenised.


def by_prefill(samples: Sequence[Sample], query_aware: bool) -> list[list[Sample]]:
    """The samples, in groups that share a prefill."""
    groups = defaultdict(list)
    for x in samples:
        framing = x.use_chat_template, digest([x.messages, x.tools]), x.streamed_chunk_size
        groups[context_id(x), framing, first_question(x) if query_aware else None].append(x)
    return list(groups.values())


def context_id(sample: Sample) -> str:
    """Questions with a blank context, such as maths problems, have nothing in common."""
    said = [x for x in sample.messages if x["role"] != "system"]  # which many samples may share
    if said:
        return digest([sample.context, said])
    return digest([sample.context, "" if sample.context.strip() else first_question(sample)])


def first_question(sample: Sample) -> str:
    return sample.history[0][0] if sample.history else sample.question


def prompt_context(sample: Sample) -> Any:
    """As the pipeline takes it: a text, or chat messages."""
    if not sample.messages:
        return sample.context
    last = [{"role": "user", "content": sample.context}] if sample.context else []
    return [*sample.messages, *last]

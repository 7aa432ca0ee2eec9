"""The tokens of one context of a benchmark, of its questions and of its earlier turns."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

from kvcomp.evaluation.benchmark import PROMPT_DATE, Sample
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.evaluation.sweep.work import prompt_arguments, seen_question
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.limits import check_length
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt, PromptBuilder, check_question, with_question
from kvcomp.prompt.encoder import TextEncoder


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
        )
        if self.template.enable_thinking and not self.template.can_think:
            warnings.warn(
                "model.enable_thinking has no effect without a chat template that has this switch.",
                stacklevel=1,
            )
        self._builder = PromptBuilder(parts, self.template, encoder, escape=True)
        self.text, self._seen = first.context, seen_question(first, setting.query_aware)

    @property
    def context(self) -> Prompt:
        return self._split[0]

    @cached_property
    def _split(self) -> tuple[Prompt, Tokens]:
        """What the press sees, and any end of a question that it sees that is left to feed."""
        prompt = self._builder.context(self.text, None, "The context")
        if self._seen is None:
            return prompt, Tokens.of([], Span.TEXT)
        asked = self._builder.question(self._seen, "", prompt, "The question")
        prompt, rest = with_question(prompt, asked)
        return prompt, rest.cut(0, int((rest.spans == Span.QUESTION).sum()))

    def question(self, sample: Sample) -> Tokens:
        return self._asking(sample.question, sample.answer_prefix, is_first=not sample.history)

    def end(self, sample: Sample) -> str:
        """The text between the question and the reply."""
        return self.template.before_answer() + sample.answer_prefix

    def turn(self, question: str, reply: str, is_first: bool) -> Prompt:
        closing = self._builder.next_turn(self.context)
        return replace(closing, tokens=self._asking(question, reply, is_first) + closing.tokens)

    def check_length(self, sample: Sample, context: int, question: Tokens) -> None:
        """Before the prefill, which a question that cannot be asked should not cost."""
        check_length(
            self._builder.parts, "The context", context, len(question), sample.max_new_tokens
        )

    def _asking(self, question: str, answer_prefix: str, is_first: bool) -> Tokens:
        context, left = self._split
        after = context if is_first else self._builder.next_turn(context)
        if is_first and self._seen is not None:
            tokens = left + self._builder.question("", answer_prefix, after, "The question")
        else:
            tokens = self._builder.question(question, answer_prefix, after, "The question")
        check_question(tokens, "The question")
        return tokens

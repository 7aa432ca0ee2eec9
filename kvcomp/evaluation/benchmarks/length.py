"""How many positions a sample takes in a model."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from kvcomp.evaluation.benchmark import PROMPT_DATE, Sample
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.text_limit import check_characters
from kvcomp.model.tokenizer import in_standard_form
from kvcomp.prompt.messages import checked_messages, with_printable_calls

_SEAMS = 4  # pieces are counted apart, and may take a token more each once joined


@dataclass(frozen=True)
class Meter:
    tokenizer: Any
    _chats: dict[str, int] = field(default_factory=dict, compare=False)  # `preceding`, once each

    def count(self, text: str) -> int:
        return len(self._encode(text)["input_ids"])

    def starts(self, text: str) -> list[int]:
        """The character at which each token starts."""
        return [start for start, _ in self.spans(text)]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The first and the last-plus-one character of each token."""
        return list(self._encode(text, return_offsets_mapping=True)["offset_mapping"])

    def preceding(self, sample: Sample) -> int:
        """The tokens that messages and tools add to the prompt, with their part of the template."""
        if not (sample.messages or sample.tools):
            return 0
        chat = chat_json(sample)
        if chat not in self._chats:
            check_characters(f"The conversation of sample {sample.id}", len(chat))
            # In a user's text, a special token's spelling is plain text, and takes several tokens.
            added = in_standard_form(self.tokenizer).added_tokens_decoder.values()
            spelled = [x.content for x in added if x.special and x.content in chat]
            extra = sum(chat.count(text) * (self.count(text) + 1) for text in spelled)
            whole = max(self._template(self._rendered(sample, x)) for x in (False, True))
            self._chats[chat] = max(whole + extra + _SEAMS - self._templates[True][0], 0)
        return self._chats[chat]

    def asked(self, sample: Sample) -> int:
        """The tokens of text that follow the context."""
        turns = [text for turn in sample.history for text in turn]
        return sum(map(self.count, [*turns, sample.question, sample.answer_prefix]))

    def reserved(self, sample: Sample) -> int:
        """The tokens of the template, and of the answer, the longest choice or the continuation."""
        first, later = self._templates[sample.use_chat_template]
        scored = [*sample.choices, *(f" {x}" for x in sample.choices), sample.continuation]
        answer = max([sample.max_new_tokens, *map(self.count, filter(None, scored))])
        return first + later * len(sample.history) + answer

    def total(self, sample: Sample) -> int:
        prompt = self.preceding(sample) + self.count(sample.context) + self.asked(sample)
        return prompt + self.reserved(sample)

    def largest(self, build: Callable[[int], Sample], length: int) -> Sample:
        """`build(size)` at the largest size that fits in `length` positions."""
        best = build(0)
        least = self.total(best)
        if least > length:
            raise ValueError(
                f"The task {best.task} needs at least {least} tokens for its prompt and its "
                f"answer, but its length is {length}. Raise benchmark.lengths."
            )
        low, high, size = 0, None, 16  # `low` fits and `high` does not
        while high is None or high - low > 1:
            total = self.total(sample := build(size))
            if total <= length:
                low, best = size, sample
            else:
                high = size
            # Tokens grow in step with the size, so aiming takes fewer tries than halving.
            aim = size * (length - least) // max(total - least, 1)
            size = max(low + 1, min(aim, 64 * size if high is None else high - 1))
        return best

    def _rendered(self, sample: Sample, thinks: bool) -> str:
        """The sample's messages and tools, with a user's turn for its context and question."""
        template = ChatTemplate(self.tokenizer, None, thinks, now=PROMPT_DATE)
        if not template.exists:
            raise ValueError(
                f"Sample {sample.id} has messages, a system prompt or tools. They need a chat "
                "template, and the tokenizer has none."
            )
        name = f"Sample {sample.id}"
        messages = checked_messages(sample.messages, name)
        if sample.context or not messages or messages[-1]["role"] != "user":
            messages.append({"role": "user", "content": "?"})
        shown = with_printable_calls(template, messages, sample.tools, name)
        try:
            return template.render(shown, list(sample.tools))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{name}: the chat template refuses it. {error}") from None

    def _encode(self, text: str, **options: Any) -> Any:
        return in_standard_form(self.tokenizer)(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False, **options
        )

    @cached_property
    def _templates(self) -> dict[bool, tuple[int, int]]:
        """With and without the chat template: its tokens in the first turn and in a later one."""
        sizes = {}
        for wanted in (True, False):
            # Some templates grow when thinking is on, and some when it is off.
            modes = [
                ChatTemplate(self.tokenizer, None, thinks, wanted, now=PROMPT_DATE)
                for thinks in (False, True)
            ]
            opening = max(self._template(*x.around_context([False])) for x in modes)
            closing = max(self._template(x.before_answer()) for x in modes)
            between = max(self._template(x.after_answer()) for x in modes)
            sizes[wanted] = (opening + closing + _SEAMS, between + closing + _SEAMS)
        return sizes

    def _template(self, *pieces: str | int) -> int:
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        tokenizer = in_standard_form(self.tokenizer)
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def chat_json(sample: Sample) -> str:
    """Equal for samples whose contexts follow the same messages and tools."""
    return json.dumps([sample.messages, sample.tools, bool(sample.context)], ensure_ascii=False)


def check_lengths(lengths: list[int], max_length: int | None) -> None:
    if max_length is not None and max(lengths) > max_length:
        raise ValueError(
            f"benchmark.lengths asks for {max(lengths)} tokens, but the model's limit is "
            f"{max_length}. Choose lengths up to that."
        )

"""Measuring samples in tokens, and cutting them so that their questions and answers fit."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from kvcomp.evaluation.benchmarks.base import PROMPT_DATE, Sample
from kvcomp.model.chat import ChatTemplate, check_characters, in_standard_form
from kvcomp.prompt.messages import checked_messages, with_printable_calls

_SEAMS = 4  # pieces are counted apart, and may take a token more each once joined

# (sample, where its context's tokens start, tokens to keep, tokens that follow) -> context
Rule = Callable[[Sample, list[int], int, int], str]


@dataclass(frozen=True)
class Meter:
    """Counts the positions that a sample takes in a model."""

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
        chat = _chat_json(sample)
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

    def turn(self, question: str, reply: str) -> int:
        """The tokens of one more turn of a conversation, with its part of the chat template."""
        return self.count(question) + self.count(reply) + self._templates[True][1]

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


def cut_middle(sample: Sample, starts: list[int], keep: int, asked: int) -> str:
    """Keep equal halves of the whole prompt. A question longer than a half takes from the first."""
    half = (keep + asked) // 2
    head, tail = min(half, keep), max(half - asked, 0)
    return sample.context[: starts[head]] + (sample.context[starts[-tail] :] if tail else "")


def cut_end(sample: Sample, starts: list[int], keep: int, asked: int) -> str:
    """Keep the start, and mark the cut if the data has words for that."""
    return sample.context[: starts[keep]] + str(sample.details.get("separator", ""))


def fitted(
    chosen: Sequence[Sample],
    siblings: Sequence[Sample],
    meter: Meter,
    max_length: int | None,
    max_prompt_tokens: int | None,
    rule: Rule | str,
) -> list[Sample]:
    """`rule` cuts a context that is too long; or it is the advice with which to refuse one.

    `siblings` are all samples, whatever the limit. Those with one context get one cut, made for
    their longest question, so that they still share a prefill. `max_prompt_tokens` does not count
    the chat template.
    """
    if max_length is None and max_prompt_tokens is None:
        return list(chosen)

    def room(sample: Sample) -> tuple[int, int]:
        """The tokens left for the context, and those of the text after it."""
        answer, asked = meter.reserved(sample), meter.asked(sample)
        limits = [max_prompt_tokens, None if max_length is None else max_length - answer]
        left = min(limit for limit in limits if limit is not None) - asked
        least, chat = int(bool(sample.context)), meter.preceding(sample)
        if left >= least > left - chat:
            raise ValueError(
                f"The messages and tools of sample {sample.id} take {chat} tokens, but only "
                f"{left - least} fit beside its question and its answer. Leave some of them out: "
                "benchmark.truncation shortens only a last message that is the user's."
            )
        if left < least:
            raise ValueError(
                f"Sample {sample.id} leaves no room for its context: the question takes {asked} "
                f"tokens, and the template and the answer {answer}. The model's limit is "
                f"{max_length}, and benchmark.max_prompt_tokens is {max_prompt_tokens}. "
                "Lower benchmark.max_new_tokens, or raise the limit."
            )
        return left - chat, asked

    def prefill(sample: Sample) -> tuple[str, str, str]:
        return sample.task, sample.context, _chat_json(sample)

    families: dict[tuple[str, str, str], list[Sample]] = {}
    for sample in siblings:
        if sample.context:  # otherwise there is no cut to agree on
            families.setdefault(prefill(sample), []).append(sample)
    cuts: dict[str, tuple[str, int]] = {}
    for sample in chosen:
        if sample.id not in cuts:
            family = families.get(prefill(sample), [sample])
            cut = _cut(sample, meter, *min(map(room, family)), rule)
            cuts.update((member.id, cut) for member in family)
    return [
        replace(x, context=cuts[x.id][0], details={**x.details, "truncated_tokens": cuts[x.id][1]})
        for x in chosen
    ]


def with_cue(sample: Sample, meter: Meter) -> Sample:
    """Where a press sees the question and no template follows, leave the model a token to read."""
    if sample.use_chat_template or sample.answer_prefix or not sample.question:
        return sample
    last = meter.starts(sample.question)[-1]
    return replace(sample, question=sample.question[:last], answer_prefix=sample.question[last:])


def _cut(sample: Sample, meter: Meter, room: int, asked: int, rule: Rule | str) -> tuple[str, int]:
    check_characters(f"The context of sample {sample.id}", len(sample.context))
    if len(sample.context.encode()) < room:  # a token is at least a byte
        return sample.context, 0
    starts = meter.starts(sample.context)
    if len(starts) <= room:
        return sample.context, 0
    if isinstance(rule, str):
        raise ValueError(
            f"The context of sample {sample.id} has {len(starts)} tokens, but only {room} fit "
            f"beside its question and its answer. {rule}"
        )
    keep = room
    while keep >= 0:
        context = rule(sample, starts, keep, asked)
        count = meter.count(context)
        if count <= room:
            return context, len(starts) - count
        keep -= count - room  # a separator, or a cut that splits into more tokens
    raise ValueError(f"Sample {sample.id} leaves {room} tokens for its context, which is too few.")


def _chat_json(sample: Sample) -> str:
    """Equal for samples whose contexts follow the same messages and tools."""
    return json.dumps([sample.messages, sample.tools, bool(sample.context)], ensure_ascii=False)

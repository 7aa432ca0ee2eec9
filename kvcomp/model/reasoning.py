"""The marks with which a model sets its reasoning apart from its answer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

Marks = tuple[str, str]  # what opens a part of a reply, and what closes it

# gpt-oss writes in channels, and only the final one is its answer.
_CHANNELS = ("<|channel|>", "<|channel|>final<|message|>")
KNOWN_MARKS: tuple[Marks, ...] = (
    ("<think>", "</think>"),  # Qwen3, DeepSeek-R1, GLM, SmolLM3, Phi-4, OLMo 3, Granite
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),  # EXAONE Deep
    ("<Thought>", "</Thought>"),  # Marco-o1
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Magistral, Ministral
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    _CHANNELS,
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
)
# What some of these families put around the answer itself.
ANSWER_MARKS: tuple[Marks, ...] = (
    ("<answer>", "</answer>"),
    ("<Output>", "</Output>"),
    ("<response>", "</response>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
)
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_FIELDS = ("thinking", "reasoning", "reasoning_content")  # of a message that has reasoning


class Reasoning:
    """The marks of one model: those of the known families, and any that its tokenizer shows."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = str(tokenizer.chat_template)

    @cached_property
    def marks(self) -> list[Marks]:
        shown = [*self._declared(), *self._rendered(), *self._named()]
        return list(dict.fromkeys([*KNOWN_MARKS, *shown]))

    @cached_property
    def own_closings(self) -> set[str]:
        """Any other mark is ordinary text to this model, which it may quote from its context."""
        added = [x for x in self._tokenizer.get_added_vocab() if x.strip()]
        return {
            closing
            for opening, closing in (*self.marks, *ANSWER_MARKS)
            if (opening, closing) not in (*KNOWN_MARKS, *ANSWER_MARKS)
            or closing in self._template
            or any(token in closing for token in added)
        }

    def left_open(self, text: str) -> Marks | None:
        """The marks of the reasoning that `text` ends within, if it does."""
        return next((x for x in self.marks if x[0] in text.rpartition(x[1])[2]), None)

    def opened_by(self, reply: str) -> Marks | None:
        """The marks of the reasoning that a reply begins with, if it does."""
        return next((x for x in self.marks if reply.lstrip().startswith(x[0])), None)

    def closing_after(self, text: str) -> str:
        """What takes the model from the end of this text of a template straight to its answer."""
        if (marks := self.left_open(text)) is not None and marks != _CHANNELS:
            return f"\n{marks[1]}\n\n" if text.endswith("\n") else marks[1]
        has_channels = _CHANNELS[1] in self._template and _CHANNELS[1] not in text
        return _CHANNELS[1] if has_channels else ""

    def is_written_in(self, text: str) -> bool:
        """Whether a given start of a reply has its own reasoning, which it opens or closes."""
        return bool(self.opened_by(text)) or any(closing in text for _, closing in self.marks)

    def _declared(self) -> Iterator[Marks]:
        """Those that a checkpoint names in its tokenizer's `response_template`."""
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for name in _FIELDS:
            opening, closing = (fields.get(name, {}).get(end) for end in ("open", "close"))
            if isinstance(opening, str) and isinstance(closing, str):
                yield opening, closing

    def _named(self) -> Iterator[Marks]:
        """Pairs of added tokens, such as `<|think_start|>` and `<|think_end|>`."""
        ends: dict[tuple[str, bool], str] = {}
        for token in sorted(filter(_OF_REASONING.search, self._tokenizer.get_added_vocab())):
            name = re.sub("start|begin|end|[^a-z]", "", token.lower())
            ends[name, "/" in token or "end" in token.lower()] = token
        for (name, closes), token in ends.items():
            if closes and (name, False) in ends:
                yield ends[name, False], token

    def _rendered(self) -> Iterator[Marks]:
        """The tags that the chat template puts around the reasoning of a finished reply."""
        if not any(name in self._template for name in _FIELDS):
            return
        thought, text = "kvcompthought", ""
        reply = {"role": "assistant", "content": "."} | dict.fromkeys(_FIELDS, thought)
        with suppress(Exception):  # a template may raise anything on a message that it dislikes
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": "?"}, reply], tokenize=False
            )
        before, found, after = text.partition(thought)
        if found and not any(closing in after for _, closing in KNOWN_MARKS):
            opening, closing = TAG.findall(before)[-1:], TAG.match(after.lstrip())
            if opening and closing and before.rstrip().endswith(opening[0]):
                yield opening[0], closing[0]

"""The part of a model's reply that is graded: after its reasoning, and before any stop string."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# What opens and what closes the reasoning.
_REASONING = (
    ("<think>", "</think>"),  # Qwen3, DeepSeek-R1, GLM, SmolLM3, Phi-4, OLMo 3, Granite
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),  # EXAONE Deep
    ("<Thought>", "</Thought>"),  # Marco-o1
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Magistral, Ministral
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>", "<|channel|>final<|message|>"),  # gpt-oss, whose other channels are no answer
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
)
# What some of these families put around the answer itself.
_ANSWER = (
    ("<answer>", "</answer>"),
    ("<Output>", "</Output>"),
    ("<response>", "</response>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
)


@dataclass(frozen=True)
class Reply:
    whole: str  # with any special tokens that stand before or within its text
    final_answer: str
    ended_in_reasoning: bool = False  # or right after it, before the answer began
    has_unknown_marks: bool = False  # special tokens, which may set off reasoning


class ReplyReader:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        declared = list(_declared_marks(tokenizer))
        self._marks = [*_REASONING, *declared]
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = [token.content for token in added if token.special]
        # Any other mark is ordinary text to this model, which it may be quoting from its context.
        template, tokens = str(tokenizer.chat_template), [token.content for token in added]
        self._own = {closing for _, closing in declared} | {
            closing
            for _, closing in (*_REASONING, *_ANSWER)
            if closing in template or any(token.strip() and token in closing for token in tokens)
        }

    def read(self, ids: Sequence[int], prompt_end: str, stop_strings: Sequence[str] = ()) -> Reply:
        """`prompt_end` is the text that the reply goes on from, which may open the reasoning."""
        raw = self._tokenizer.decode(ids, skip_special_tokens=False)
        for opening, closing in self._marks:
            is_open = opening in prompt_end.rpartition(closing)[2]
            starts = is_open or raw.lstrip().startswith(opening)
            if starts or (closing in self._own and (opening in raw or closing in raw)):
                _, closed, after = raw.rpartition(closing)
                if starts and not closed:
                    return Reply(raw, "", ended_in_reasoning=True)
                answer = self._answer(after.partition(opening)[0], stop_strings)
                return Reply(raw, answer, ended_in_reasoning=not answer)
        if any(closing in self._own and raw.lstrip().startswith(x) for x, closing in _ANSWER):
            return Reply(raw, self._answer(raw, stop_strings))
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        marked = not raw.lstrip().startswith(text.strip())
        answer = _before_stop(text, stop_strings, prompt_end)
        return Reply(raw if marked else text, answer, has_unknown_marks=marked)

    def _answer(self, text: str, stop_strings: Sequence[str]) -> str:
        for opening, closing in _ANSWER:
            if text.lstrip().startswith(opening):
                text = text.partition(opening)[2].partition(closing)[0]
        if self._special:
            text = re.sub("|".join(map(re.escape, self._special)), "", text)
        return _before_stop(text.lstrip(), stop_strings).rstrip()


def holds_reasoning(text: str) -> bool:
    return any(closing in text for _, closing in _REASONING)


def _declared_marks(tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Those that a checkpoint names in its tokenizer's `response_template`."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in ("thinking", "reasoning", "reasoning_content"):
        opening, closing = (fields.get(name, {}).get(end) for end in ("open", "close"))
        if isinstance(opening, str) and isinstance(closing, str):
            yield opening, closing


def _before_stop(text: str, stop_strings: Sequence[str], prompt_end: str = "") -> str:
    """As for the engine, a stop string may begin in the prompt."""
    whole, start = prompt_end + text, len(prompt_end)
    places = [whole.find(stop, max(start - len(stop) + 1, 0)) for stop in stop_strings]
    return whole[start : min((place for place in places if place >= 0), default=len(whole))]

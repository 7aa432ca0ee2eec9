"""The part of a model's reply that is graded: after its reasoning, and before any stop string."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcomp.model.chat import ANSWER_MARKS, KNOWN_MARKS, Reasoning


@dataclass(frozen=True)
class Reply:
    whole: str  # with any special tokens that stand before or within its text
    final_answer: str
    ended_in_reasoning: bool = False  # or right after it, before the answer began
    has_unknown_marks: bool = False  # special tokens, which may set off reasoning


class ReplyReader:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.reasoning = Reasoning(tokenizer)
        self._own = self.reasoning.own_closings
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = [token.content for token in added if token.special]

    def read(self, ids: Sequence[int], prompt_end: str, stop_strings: Sequence[str] = ()) -> Reply:
        """`prompt_end` is the text that the reply goes on from, which may open the reasoning."""
        raw = self._tokenizer.decode(ids, skip_special_tokens=False)
        for opening, closing in self.reasoning.marks:
            is_open = opening in prompt_end.rpartition(closing)[2]
            starts = is_open or raw.lstrip().startswith(opening)
            if starts or (closing in self._own and (opening in raw or closing in raw)):
                _, closed, after = raw.rpartition(closing)
                if starts and not closed:
                    return Reply(raw, "", ended_in_reasoning=True)
                answer = self._answer(after.partition(opening)[0], stop_strings)
                return Reply(raw, answer, ended_in_reasoning=not answer)
        if any(closing in self._own and raw.lstrip().startswith(x) for x, closing in ANSWER_MARKS):
            return Reply(raw, self._answer(raw, stop_strings))
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        marked = not raw.lstrip().startswith(text.strip())
        answer = _before_stop(text, stop_strings, prompt_end)
        return Reply(raw if marked else text, answer, has_unknown_marks=marked)

    def _answer(self, text: str, stop_strings: Sequence[str]) -> str:
        for opening, closing in ANSWER_MARKS:
            if text.lstrip().startswith(opening):
                text = text.partition(opening)[2].partition(closing)[0]
        if self._special:
            text = re.sub("|".join(map(re.escape, self._special)), "", text)
        return _before_stop(text.lstrip(), stop_strings).rstrip()


def holds_reasoning(text: str) -> bool:
    return any(closing in text for _, closing in KNOWN_MARKS)


def _before_stop(text: str, stop_strings: Sequence[str], prompt_end: str = "") -> str:
    """As for the engine, a stop string may begin in the prompt."""
    whole, start = prompt_end + text, len(prompt_end)
    places = [whole.find(stop, max(start - len(stop) + 1, 0)) for stop in stop_strings]
    return whole[start : min((place for place in places if place >= 0), default=len(whole))]

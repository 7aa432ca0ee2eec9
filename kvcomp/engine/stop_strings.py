"""Ending an answer at a stop string, which does not count within the reasoning before it.

A step costs a row one look-up: text is decoded only after a token that holds the last character of
what the row is waiting for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvcomp.model.chat import ANSWER_MARKS, Reasoning
from kvcomp.model.tokens import Tokens

_PART_OF_A_CHARACTER = "\ufffd"


class StopStrings:
    """As for `generate`, a stop string may begin in the prompt, unless `only_in_answer` is set.

    With `reasoning_end`, every reply is reasoning until it has written that text. Without it, the
    reasoning is found by the model's marks.
    """

    def __init__(
        self,
        tokenizer: Any,
        strings: str | Sequence[str],
        only_in_answer: bool = False,
        reasoning_end: str | None = None,
    ) -> None:
        self.strings = (strings,) if isinstance(strings, str) else tuple(strings)
        if not all(isinstance(x, str) and x for x in self.strings):
            raise ValueError(f"stop_strings must be texts that are not empty; got {strings!r}.")
        self.only_in_answer, self.reasoning_end = only_in_answer, reasoning_end
        self.reasoning = Reasoning(tokenizer)
        self._tokenizer = tokenizer
        self._searches: dict[tuple[str, ...], _Search] = {}

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def search_for(self, *texts: str) -> "_Search":
        if texts not in self._searches:
            self._searches[texts] = _Search(self, texts)
        return self._searches[texts]


class _Search:
    """For any of some texts, at the end of a list of tokens."""

    def __init__(self, stops: StopStrings, texts: tuple[str, ...]) -> None:
        self._decode, self._texts = stops.text, texts
        self.window = 1 + max(len(x.encode()) for x in texts)  # a token has at least one byte
        self._last_characters = {_PART_OF_A_CHARACTER, *(x[-1] for x in texts)}
        self._can_complete: dict[int, bool] = {}

    def is_completed(self, ids: list[int], start: int = 0, strip: bool = False) -> bool:
        """Whether one ends in the last token. It lies in `ids[start:]`, stripped if need be."""
        token = ids[-1]
        if (can := self._can_complete.get(token)) is None:
            text = self._decode([token, token])  # a decoder may drop the space that comes first
            can = self._can_complete[token] = not self._last_characters.isdisjoint(text)
        if not can:
            return False
        recent = ids[max(start, len(ids) - self.window) :]
        before, text = self._decode(recent[:-1]), self._decode(recent)
        if strip and len(recent) == len(ids) - start:
            before, text = before.lstrip(), text.lstrip()
        known = len(before.rstrip(_PART_OF_A_CHARACTER))
        return any(text.find(x, max(0, known - len(x) + 1)) >= 0 for x in self._texts)


class StopWatcher:
    """Follows one reply: its first tokens, any reasoning, the gap after that, and its answer."""

    def __init__(self, stops: StopStrings, context: Tokens, question: Tokens) -> None:
        self._stops, self._search = stops, stops.search_for(*stops.strings)
        prompt = torch.cat([context.ids[-self._search.window :], question.ids])
        self._ids: list[int] = [] if stops.only_in_answer else prompt[prompt >= 0].tolist()
        self._start = len(self._ids)  # of the part that the reply is in
        self._stopped = False  # by what was written before the reply's first part was known
        self._advance: Callable[[], bool] = self._at_first_tokens
        self._prompt_end = stops.text(question.after_users_text())
        if stops.reasoning_end is not None:
            self._enter_reasoning(stops.reasoning_end)
        elif (marks := stops.reasoning.left_open(self._prompt_end)) is not None:
            self._enter_reasoning(marks[1])

    def ends_at(self, token: int) -> bool:
        self._ids.append(token)
        return self._advance()

    def _at_first_tokens(self) -> bool:
        text = self._stops.text(self._ids[self._start :]).lstrip().rstrip(_PART_OF_A_CHARACTER)
        reasoning = self._stops.reasoning
        self._stopped |= self._search.is_completed(self._ids)
        if (marks := reasoning.opened_by(text)) and marks[0] not in self._stops.strings:
            self._enter_reasoning(marks[1])
            return False
        possible = [] if marks else [x for x in reasoning.marks if x[0].startswith(text)]
        if not possible:
            self._advance = self._in_plain_answer
        # Some models write a line break before the opening mark, which must not stop them.
        return self._stopped and not any(
            closing in reasoning.own_closings and closing not in self._prompt_end
            for _, closing in possible
        )

    def _enter_reasoning(self, closing: str) -> None:
        self._closing, self._closing_search = closing, self._stops.search_for(closing)
        self._advance = self._in_reasoning

    def _in_reasoning(self) -> bool:
        if not self._closing_search.is_completed(self._ids, self._start):
            return False
        self._start = max(self._start, len(self._ids) - self._closing_search.window)
        self._advance = self._in_gap
        # A stop string that is the closing mark asks for the reasoning alone.
        return any(x.strip() == self._closing for x in self._stops.strings) or self._in_gap()

    def _in_gap(self) -> bool:
        """White space and marks after the reasoning are no part of the answer."""
        text = self._stops.text(self._ids[self._start :]).rpartition(self._closing)[2].lstrip()
        for opening, _ in ANSWER_MARKS:
            text = "" if opening.startswith(text) else text.removeprefix(opening).lstrip()
        if not text:
            return False
        self._start, self._advance = len(self._ids) - 1, self._in_answer
        return any(x in text for x in self._stops.strings)

    def _in_answer(self) -> bool:
        return self._search.is_completed(self._ids, self._start, strip=True)

    def _in_plain_answer(self) -> bool:
        return self._search.is_completed(self._ids)

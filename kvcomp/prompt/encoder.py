"""Tokenising template text and users' text together, so that the users' stays text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import check_characters, in_standard_form
from kvcomp.model.tokens import Role, Span, Tokens

_Token = tuple[int, int, int]  # its id, and its first and last-plus-one character
_Run = TypeVar("_Run", str, list[int])


class Text(NamedTuple):
    """A piece of a prompt."""

    text: str
    span: Span
    role: Role = Role.UNKNOWN


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer = in_standard_form(tokenizer)
        if not getattr(tokenizer, "is_fast", False):
            raise UnsupportedError(
                f"kvcomp needs a tokenizer that reports character offsets, and got "
                f"{type(tokenizer).__name__}. Load one with AutoTokenizer."
            )
        self.tokenizer = tokenizer

    def encode(self, pieces: Sequence[Text], at_start: bool, escape: bool) -> Tokens:
        """The tokens of the joined text.

        With `escape`, a special token counts as one only where template text spells it.
        """
        own = sum(len(x.text) for x in pieces if x.span != Span.TEMPLATE)
        check_characters("The text", own)
        # Some tokenizers put a space before a text, but not before what follows a special token.
        anchor = "" if at_start else self._anchor
        pieces = [Text(anchor, Span.TEMPLATE), *pieces]
        text = "".join(x.text for x in pieces)
        ends = list(accumulate(len(x.text) for x in pieces))

        def piece_at(character: int) -> Text:
            return pieces[min(bisect_right(ends, character), len(pieces) - 1)]

        def is_template(token: _Token) -> bool:
            spelled = text[token[1] : token[2]]  # with any white space that the token swallows
            first = token[1] + len(spelled) - len(spelled.lstrip())
            last = token[1] + len(spelled.rstrip()) - 1
            return piece_at(first).span == piece_at(last).span == Span.TEMPLATE

        tokens = self._split(text, 0, len(text), literal=False)
        special = [token for token in tokens if token[0] in self.special_tokens]
        if escape and not all(map(is_template, special)):
            tokens, done = [], 0
            for token in filter(is_template, special):
                tokens += [*self._split(text, done, token[1], literal=True), token]
                done = token[2]
            tokens += self._split(text, done, len(text), literal=True)
        tokens = tokens[bool(anchor) :]
        owners = [piece_at(max(first, stop - 1)) for _, first, stop in tokens]
        return Tokens(
            torch.tensor([token[0] for token in tokens], dtype=torch.long),
            torch.tensor([x.span for x in owners], dtype=torch.uint8),
            roles=torch.tensor([x.role for x in owners], dtype=torch.uint8),
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def offsets(self, text: str) -> list[_Token]:
        return self._split(text, 0, len(text), literal=False)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches a special token, as its one group."""
        spellings = sorted((x.content for x in self.special_tokens.values()), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def _split(self, text: str, start: int, stop: int, literal: bool) -> list[_Token]:
        encoded = self.tokenizer(
            text[start:stop],
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=literal,
            verbose=False,
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [(token, start + first, start + last) for token, (first, last) in pairs]

    @cached_property
    def special_tokens(self) -> dict[int, Any]:
        added = self.tokenizer.added_tokens_decoder
        return {index: token for index, token in added.items() if token.special}

    @cached_property
    def _anchor(self) -> str:
        plain = (
            x
            for x in self.special_tokens.values()
            if not (x.rstrip or x.single_word or x.normalized)
        )
        return next((token.content for token in plain), "")


def shared_start(*runs: _Run) -> _Run:
    """What several texts, or lists of tokens, all begin with."""
    first, last = min(runs), max(runs)  # all that sort between these begin as they do
    differences = (i for i, (x, y) in enumerate(zip(first, last, strict=False)) if x != y)
    return first[: next(differences, len(first))]

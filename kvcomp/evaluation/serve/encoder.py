"""Tokenising for many clients at once, so that one long prompt holds up no other."""

import copy
from typing import Any

from kvcomp.prompt.encoder import TextEncoder

_SLICE = 2**14  # characters
_TOKENS_OF_A_CUT = 32  # far more than cutting a text in two adds to its tokens


class SharedEncoder(TextEncoder):
    """Any thread may use it, and its `tokenizer`, with no lock.

    A tokenizer changes its state when told to read special tokens as text. So there is one copy
    that always does, and one that never does.
    """

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(copy.deepcopy(tokenizer))
        self.tokenizer.split_special_tokens = False
        self._literal = TextEncoder(copy.deepcopy(tokenizer))
        for literal in (False, True):  # the first call sets that state
            self._split("a", 0, 1, literal)

    def _split(self, text: str, start: int, stop: int, literal: bool) -> list[tuple[int, int, int]]:
        split = self._literal._split if literal else super()._split
        return split(text, start, stop, literal)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """It reads no further than it must, and lets other threads run meanwhile."""
        for start in range(0, len(text), _SLICE):
            [encoded] = self.tokenizer.backend_tokenizer.encode_batch_fast(
                [text[start : start + _SLICE]], add_special_tokens=False
            )
            if (tokens := tokens - len(encoded) + _TOKENS_OF_A_CUT) < 0:
                return True
        return False

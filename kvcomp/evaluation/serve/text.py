"""An answer's text while it is written. The pieces join to what the whole answer would give."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


def decoded(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool) -> str:
    """With no clean-up of spaces, which would change text that has been sent."""
    return str(tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens))


class Detokenizer:
    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self._backend, self._waiting = tokenizer.backend_tokenizer, list[int]()
        self._stream = DecodeStream([], skip_special_tokens)

    def add(self, token: int) -> str:
        """The text that it completes. A character may take several tokens."""
        self._waiting.append(token)
        # SentencePiece decodes a run of bytes as one, so a bad last byte spoils all before it.
        if (self._backend.id_to_token(token) or "").startswith("<0x"):
            return ""
        ids, self._waiting = self._waiting, []
        return self._stream.step(self._backend, ids) or ""


class Continuing:
    """Decodes tokens that follow others. A tokenizer may drop the space that a text begins with."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        letter = tokenizer.backend_tokenizer.token_to_id("a")
        self._before = [] if letter is None else [letter]

    def decoded(self, ids: Sequence[int]) -> str:
        return decoded(self._tokenizer, [*self._before, *ids], self._skips)[len(self._before) :]

    def detokenizer(self) -> Detokenizer:
        detokenizer = Detokenizer(self._tokenizer, self._skips)
        for token in self._before:
            detokenizer.add(token)
        return detokenizer


def before_stop(text: str, stops: Sequence[str]) -> str:
    """As OpenAI does, leave out the first stop string and all that follows it."""
    return text[: min((i for x in stops if (i := text.find(x)) >= 0), default=len(text))]


class StreamedText:
    """One text of a stream, which holds back what may be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = (), strips_start: bool = False) -> None:
        self._stops, self._sent, self._held = stops, list[str](), ""
        self._strips = strips_start  # until something has been sent

    def add(self, text: str) -> str:
        """What can be sent now."""
        text = self._held + text
        end = len(before_stop(text, self._stops))
        end = next((i for i in range(end) if self._may_begin_stop(text[i:])), end)
        piece, self._held = text[:end].lstrip() if self._strips else text[:end], text[end:]
        self._strips &= not piece
        self._sent.append(piece)
        return piece

    def rest_of(self, whole: str) -> str:
        """What is left to send, once the answer has ended and is known to be `whole`."""
        if not whole.startswith(sent := "".join(self._sent)):
            raise RuntimeError("The streamed text is not how the whole reply begins.")
        return whole[len(sent) :]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

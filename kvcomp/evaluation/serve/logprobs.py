"""Tokens with their log-probabilities, in the two forms that OpenAI's endpoints give them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvcomp.engine.request import Answer
from kvcomp.engine.sampling import Likelihood
from kvcomp.evaluation.serve.text import Continuing

MOST_TOP_TOKENS = 20  # docs/server.md states this
_LOWEST = -9999.0  # OpenAI's number for an impossible token, as JSON has no infinity
_PART_OF_A_CHARACTER = "\ufffd"


class ScoredToken(NamedTuple):
    id: int
    log_probability: float | None = None  # None if it was not measured
    top: Sequence[tuple[int, float]] = ()  # the likeliest in its place, from the first down


def scored(ids: Sequence[int], likelihood: Likelihood | None) -> list[ScoredToken]:
    """The `likelihood` is that of the last ids."""
    known = likelihood or Likelihood()
    start = len(ids) - len(known.log_probabilities)
    measured = zip(ids[start:], known.log_probabilities, known.top, strict=True)
    return [*map(ScoredToken, ids[:start]), *map(ScoredToken._make, measured)]


def written(answer: Answer) -> list[ScoredToken]:
    """With any end token and stop string, as clients count on an entry for each token."""
    ends = [] if answer.end_token is None else [answer.end_token]
    return scored(answer.ids + ends, answer.likelihood)


class Spelling:
    """For one reply."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend, self._continuing = tokenizer.backend_tokenizer, Continuing(tokenizer, False)
        self._known: dict[int, str] = {}

    def _text_of(self, token: int) -> str:
        """One that is no whole text goes by the vocabulary's name, so that no two look alike."""
        if token not in self._known:
            text = self._continuing.decoded([token])
            if not text or _PART_OF_A_CHARACTER in text:
                text = self._backend.id_to_token(token) or f"token_id:{token}"
            self._known[token] = text
        return self._known[token]

    def for_completions(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        """All but `text_offset`."""

        def by_text(pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
            found: dict[str, float] = {}
            for token, score in pairs:
                found.setdefault(self._text_of(token), max(score, _LOWEST))
            return found

        tops = [None if own is None else by_text([*top, (x, own)]) for x, own, top in tokens]
        return {
            "tokens": [self._text_of(token.id) for token in tokens],
            "token_logprobs": [None if x is None else max(x, _LOWEST) for _, x, _ in tokens],
            "top_logprobs": tops,
        }

    def for_chat(self, tokens: Sequence[ScoredToken]) -> list[dict[str, Any]]:
        def entry(token: int, score: float | None) -> dict[str, Any]:
            assert score is not None
            text = self._text_of(token)
            own = list(text.encode()) if text == self._continuing.decoded([token]) else None
            return {"token": text, "logprob": max(score, _LOWEST), "bytes": own}

        return [
            entry(token, own) | {"top_logprobs": [entry(*pair) for pair in top]}
            for token, own, top in tokens
        ]
